"""Builds any decoder from its config alone, and finds its parts without knowing its family."""

import copy
import re

import torch
from torch import nn
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    PreTrainedConfig,
    PreTrainedModel,
    initialization,
)

from megatune_engine.errors import ModelError


def empty_model(
    config: PreTrainedConfig, dtype: torch.dtype, *, scalar_head: bool, trust_remote_code: bool
) -> PreTrainedModel:
    """What `from_pretrained` would build, with everything that it would then load left on the meta device."""
    config = copy.deepcopy(config)
    auto_class = auto_class_for(config, scalar_head=scalar_head)
    if scalar_head:
        config.num_labels = 1
    try:
        with torch.device("meta"), initialization.meta_device_safe_creation_ops():
            model = auto_class.from_config(config, dtype=dtype, trust_remote_code=trust_remote_code)
    except (ImportError, ValueError) as error:
        cause = " ".join(str(error).split())
        raise ModelError(f"This {config.model_type} model cannot be built: {cause}", param="model") from error
    model.tie_weights()
    _keep_in_fp32(model)
    _compute_buffers(model)
    return model


def auto_class_for(config: PreTrainedConfig, *, scalar_head: bool) -> type[AutoModelForCausalLM]:
    """The class that builds this model. Some multimodal ones, such as Mistral 3, have no causal language model."""
    if config.is_encoder_decoder:
        raise ModelError(
            f"{config.model_type} is an encoder-decoder model, and only decoders can be trained.",
            param="model",
        )
    if scalar_head:
        candidates = [AutoModelForSequenceClassification]
    else:
        candidates = [AutoModelForCausalLM, AutoModelForImageTextToText]
    for auto_class in candidates:
        is_remote_code = auto_class.__name__ in getattr(config, "auto_map", ())
        if type(config) in auto_class._model_mapping or is_remote_code:
            return auto_class
    wanted = "sequence classifier, which a reward model needs" if scalar_head else "causal language model"
    raise ModelError(f"For {config.model_type}, transformers has no {wanted}.", param="model")


def is_reward_model(config: PreTrainedConfig) -> bool:
    return any(name.endswith("ForSequenceClassification") for name in config.architectures or ())


def find_layers(model: PreTrainedModel) -> str:
    """The path of the largest list of modules outside any vision or audio tower."""
    towers = _towers(model)
    sizes = {
        path: sum(parameter.numel() for parameter in module.parameters())
        for path, module in model.named_modules()
        if isinstance(module, nn.ModuleList) and not is_within(path, *towers)
    }
    if not sizes:
        raise ModelError(f"{type(model).__name__} has no list of layers to stream.", param="model")
    return max(sizes, key=sizes.__getitem__)


def find_head(model: PreTrainedModel, *, scalar_head: bool) -> str:
    if scalar_head:
        linear = (module for module in model.children() if isinstance(module, nn.Linear))
        head = next((module for module in linear if module.out_features == 1), None)
    else:
        head = model.get_output_embeddings()
    for path, module in model.named_modules():
        if module is head:
            return path
    raise ModelError(f"{type(model).__name__} does not end in one linear head.", param="model")


def find_other_modalities(model: PreTrainedModel, layers_path: str, head_path: str) -> list[str]:
    """The paths of the modules and tensors that serve images or sound: towers and their projectors."""
    text_config = model.config.get_text_config()
    of_text = (path for path, config in _submodels(model).items() if config is text_config)
    decoders = [path for path in of_text if is_within(layers_path, path)]
    paths = _towers(model)
    if decoders and text_config is not model.config:
        beside = (name for name in model.state_dict() if not is_within(name, decoders[0], head_path))
        paths += sorted({_branch_off(name, decoders[0]) for name in beside} - set(paths))
    return paths


def reads_tokens(model: PreTrainedModel, path: str) -> bool:
    """Whether this is a projector with token embeddings of its own, which even plain text goes through."""
    module = dict(model.named_modules()).get(path)
    if module is None or path in _towers(model):
        return False
    return any(isinstance(child, nn.Embedding) for child in module.children())


def is_within(name: str, *paths: str) -> bool:
    """Whether the module or tensor `name` is one of `paths`, or lies inside one."""
    return any(f"{name}.".startswith(f"{path}.") for path in paths)


def _keep_in_fp32(model: PreTrainedModel) -> None:
    """As `from_pretrained` does for the tensors that a family lists, whatever the dtype of the rest."""
    patterns = [pattern.replace("*", ".*") for pattern in model._keep_in_fp32_modules_strict or ()]
    for name, tensor in model.state_dict(keep_vars=True).items():
        if tensor.is_floating_point() and any(re.search(pattern, name) for pattern in patterns):
            tensor.data = tensor.data.float()


def _compute_buffers(model: PreTrainedModel) -> None:
    """Buffers that checkpoints do not hold, such as rotary frequencies, become real and get their values."""
    for tensor in model.state_dict(keep_vars=True).values():
        tensor._is_hf_initialized = True
    for name, buffer in list(model.named_non_persistent_buffers()):
        path, _, attribute = name.rpartition(".")
        unset = torch.nan if buffer.is_floating_point() else 0
        setattr(model.get_submodule(path), attribute, torch.full_like(buffer, unset, device="cpu"))
    with torch.random.fork_rng(devices=[]):
        model.initialize_weights()
    for name, buffer in model.named_non_persistent_buffers():
        if buffer.isnan().any():
            raise ModelError(f"{type(model).__name__} never computes its buffer {name}.", param="model")


def _towers(model: PreTrainedModel) -> list[str]:
    """The paths of the vision and audio encoders: the submodels whose config is not the text model's."""
    config = model.config
    others = [getattr(config, key, None) for key in config.sub_configs]
    kinds = {type(other) for other in others} - {type(config.get_text_config())}
    return [path for path, its in _submodels(model).items() if type(its) in kinds]


def _submodels(model: PreTrainedModel) -> dict[str, PreTrainedConfig]:
    return {path: each.config for path, each in model.named_modules() if isinstance(each, PreTrainedModel)}


def _branch_off(name: str, decoder: str) -> str:
    """The outermost module of `name` that does not contain the `decoder`.

    With the decoder `model.language_model`, that of `model.projector.linear.weight` is `model.projector`.
    """
    parts = name.split(".")
    starts = (".".join(parts[:length]) for length in range(1, len(parts) + 1))
    return next(start for start in starts if not is_within(decoder, start))
