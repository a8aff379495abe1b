"""A model without its weights: transformers' own modules, with every parameter on the meta device."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from megatune_engine.errors import ModelError
from megatune_engine.models import architecture
from megatune_engine.models.adapter import Adapter
from megatune_engine.models.architecture import is_within
from megatune_engine.models.lora import inject_lora
from megatune_engine.models.packing import Packing
from megatune_engine.models.quantization import quantization_of
from megatune_engine.models.token_rows import add_token_rows
from megatune_engine.spec import Lora


@dataclass(frozen=True)
class TensorSpec:
    shape: torch.Size
    dtype: torch.dtype  # the one that it computes in
    trainable: bool
    packing: Packing | None = None  # of a frozen tensor, in host memory and on the bus

    @property
    def stored_shape(self) -> torch.Size:
        return self.packing.stored_shape(self.shape) if self.packing else self.shape

    @property
    def stored_dtype(self) -> torch.dtype:
        return torch.uint8 if self.packing else self.dtype


@dataclass(frozen=True)
class Skeleton:
    model: PreTrainedModel
    layers_path: str  # of the ModuleList of decoder layers
    head_path: str  # of the module that turns the last hidden state into logits or a score
    tensors: dict[str, TensorSpec]  # every parameter and persistent buffer that text goes through, once
    aliases: dict[str, str]  # the other names of tied tensors, each to its name in `tensors`
    stored_bytes: int = 0  # of the whole model in the dtype that its config states, which an export keeps
    scalar_head: bool = False
    router_loss_weight: float = 0.0  # of the load-balancing loss of a mixture of experts
    lora: Lora | None = None  # what was injected, with nothing left to a default
    adapter: Adapter | None = None  # goes on training as `lora`; without that, is merged as weights load
    token_ids: tuple[int, ...] = ()  # whose rows train beside `lora`, ascending
    # `fp8` or `nf4`, if `lora.base_precision` quantizes some tensors as they load.
    quantized_to: str | None = None

    @property
    def parameters(self) -> int:
        return sum(tensor.shape.numel() for tensor in self.tensors.values())


def build_skeleton(
    config: PreTrainedConfig,
    dtype: torch.dtype,
    *,
    lora: Lora | None = None,
    token_ids: Sequence[int] = (),
    adapter: Path | None = None,
    scalar_head: bool = False,
    frozen: bool = False,
    trust_remote_code: bool = False,
    max_router_loss_weight: float = math.inf,
) -> Skeleton:
    """Builds the model on the meta device, adds LoRA if asked, and lists its tensors.

    Buffers that checkpoints do not hold, such as rotary frequencies, are real and on the CPU. Nothing is packed yet:
    see `base_precision.with_packing`.
    """
    earlier = Adapter.open(adapter) if adapter else None
    if not scalar_head and (architecture.is_reward_model(config) or (earlier and earlier.has_scalar_head)):
        raise ModelError("This is a reward model: it scores text and cannot write any.", param="model")
    model = architecture.empty_model(
        config, dtype, scalar_head=scalar_head, trust_remote_code=trust_remote_code
    )
    layers_path = architecture.find_layers(model)
    earlier = earlier and earlier.fitted_to(model, layers_path)
    head_path = architecture.find_head(model, scalar_head=scalar_head)
    other_modalities = architecture.find_other_modalities(model, layers_path, head_path)
    unused = [path for path in other_modalities if not architecture.reads_tokens(model, path)]
    stored_bytes = _stored_dtype(config).itemsize * sum(each.numel() for each in model.parameters())

    if lora:
        lora = inject_lora(model, layers_path, earlier.continued_as(lora) if earlier else lora, dtype)
        if token_ids := sorted({*token_ids, *(earlier.token_ids if earlier else ())}):
            add_token_rows(model, token_ids)
    if scalar_head:
        model.get_submodule(head_path).requires_grad_(True)
    for name, parameter in model.named_parameters():
        if frozen or is_within(name, *other_modalities):
            parameter.requires_grad_(False)

    tensors, aliases = index_tensors(model, unused)
    return Skeleton(
        model=model,
        layers_path=layers_path,
        head_path=head_path,
        tensors=tensors,
        aliases=aliases,
        stored_bytes=stored_bytes,
        scalar_head=scalar_head,
        router_loss_weight=_router_loss_weight(model.config.get_text_config(), max_router_loss_weight),
        lora=lora,
        adapter=earlier,
        token_ids=tuple(token_ids),
    )


def index_tensors(
    model: PreTrainedModel, unused: Sequence[str] = ()
) -> tuple[dict[str, TensorSpec], dict[str, str]]:
    """A skeleton's `tensors` and `aliases`, less those within the `unused` paths."""
    tensors: dict[str, TensorSpec] = {}
    aliases: dict[str, str] = {}
    first_names: dict[int, str] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if is_within(name, *unused):
            continue
        if (first := first_names.setdefault(id(tensor), name)) == name:
            tensors[name] = TensorSpec(tensor.shape, tensor.dtype, tensor.requires_grad)
        else:
            aliases[name] = first
    return tensors, aliases


def _router_loss_weight(config: PreTrainedConfig, most: float) -> float:
    """transformers uses the coefficient only with `output_router_logits`. An unused one may be far too large."""
    stated = getattr(config, "router_aux_loss_coef", None) or 0.0
    return stated if getattr(config, "output_router_logits", False) else min(stated, most)


def _stored_dtype(config: PreTrainedConfig) -> torch.dtype:
    if quantization_of(config):
        return torch.bfloat16
    return config.dtype or config.get_text_config().dtype or torch.float32
