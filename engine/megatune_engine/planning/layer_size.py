"""The sizes of a layer that its memory and its time follow from."""

from dataclasses import dataclass
from typing import Any

from megatune_engine.models.lora import is_factor
from megatune_engine.store.units import Unit

_NAMES_OF_TOP_K = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")


@dataclass(frozen=True)
class LayerSize:
    parameters: int
    active_parameters: int  # those that one token meets
    values: int  # for one token: the mean of each matrix product's input and output widths, summed


@dataclass(frozen=True)
class AttentionSize:
    heads: int
    width: int  # of all the heads together
    window: int | None


def top_k_of(config: Any) -> int:
    stated = (getattr(config, name, None) for name in _NAMES_OF_TOP_K)
    return next((count for count in stated if isinstance(count, int) and count > 0), 1)


def measure_attention(model_config: Any, layer: int) -> AttentionSize | None:
    """None for a layer that has no softmax attention."""
    config = model_config.per_layer_config[layer]
    kind = (getattr(model_config, "layer_types", None) or {layer: ""})[layer]
    heads = getattr(config, "num_attention_heads", None)
    if not heads or "linear" in kind or "mamba" in kind:
        return None
    head_size = getattr(config, "qk_head_dim", None) or getattr(config, "head_dim", None)
    window = getattr(config, "sliding_window", None) if "sliding" in kind else None
    return AttentionSize(heads, heads * head_size if head_size else config.hidden_size, window)


def measure_layer(unit: Unit, top_k: int) -> LayerSize:
    """Of a layer, or a part of one."""
    active = values = 0
    for block in unit.blocks:
        for name, spec in block.tensors.items():
            shape, is_bias = spec.shape, block.of_experts and len(spec.shape) == 2
            if len(shape) >= 2 and not is_bias and not is_factor(name):  # what an adapter adds is short-lived
                uses = top_k if len(shape) == 3 else 1  # a stack of experts
                active += uses * shape[-2] * shape[-1]
                values += uses * (shape[-2] + shape[-1]) // 2
    return LayerSize(unit.parameters, max(1, active), values)
