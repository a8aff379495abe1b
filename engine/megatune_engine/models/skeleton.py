"""A model without its weights: transformers' own modules, with every parameter on the meta device."""

import copy
from dataclasses import dataclass

import torch
from accelerate import init_empty_weights
from torch import nn
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from megatune_engine.errors import ModelError


@dataclass(frozen=True)
class TensorSpec:
    shape: torch.Size
    dtype: torch.dtype  # the one that it computes in
    trainable: bool


@dataclass(frozen=True)
class Skeleton:
    model: PreTrainedModel
    layers_path: str  # of the ModuleList of decoder layers
    head_path: str  # of the module that turns the last hidden state into logits or a score
    tensors: dict[str, TensorSpec]  # every parameter and persistent buffer that text goes through, once
    aliases: dict[str, str]  # the other names of tied tensors, each to its name in `tensors`


def build_skeleton(config: PreTrainedConfig, dtype: torch.dtype) -> Skeleton:
    """Buffers that checkpoints do not hold, such as rotary frequencies, are real and on the CPU."""
    with init_empty_weights(include_buffers=False):
        model = AutoModelForCausalLM.from_config(copy.deepcopy(config), dtype=dtype)
    model.tie_weights()

    tensors: dict[str, TensorSpec] = {}
    aliases: dict[str, str] = {}
    first_names: dict[int, str] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if (first := first_names.setdefault(id(tensor), name)) == name:
            tensors[name] = TensorSpec(tensor.shape, tensor.dtype, tensor.requires_grad)
        else:
            aliases[name] = first
    head = model.get_output_embeddings()
    head_path = next(path for path, module in model.named_modules() if module is head)
    return Skeleton(model, _find_layers(model), head_path, tensors, aliases)


def _find_layers(model: PreTrainedModel) -> str:
    depth = model.config.get_text_config().num_hidden_layers
    sizes = {
        path: sum(parameter.numel() for parameter in module.parameters())
        for path, module in model.named_modules()
        if isinstance(module, nn.ModuleList) and len(module) == depth
    }
    if not sizes:
        raise ModelError(f"{type(model).__name__} has no list of {depth} layers to stream.", param="model")
    return max(sizes, key=sizes.__getitem__)
