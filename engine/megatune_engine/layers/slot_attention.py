"""Attention for decoding, registered with transformers: one query a row, over a cache in which rows differ in length.

The model asks for its masks as usual, and is handed the number of keys in each row.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from megatune_engine.layers.attention import refuse_tensors
from megatune_engine.layers.masks import describe_mask

_NAME = "megatune_slots"


@dataclass(frozen=True)
class SlotMask:
    counts: Tensor  # each row sees this many of its first keys
    fits_cache: bool  # the two have the same window


@contextlib.contextmanager
def attending_to_slots(model: PreTrainedModel) -> Iterator[None]:
    """Inside, the model's cache must be a `SlotCache`."""
    config = model.config.get_text_config()
    own, config._attn_implementation = config._attn_implementation, _NAME
    try:
        yield
    finally:
        config._attn_implementation = own


def attend_plainly(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    counts: Tensor,
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """Attention as matrix products and a softmax, which the Triton kernel is tested against.

    The queries and the result are (rows, heads, width). The keys and values are (rows, groups, keys, width).
    """
    (rows, heads, _), groups, longest = query.shape, key.shape[1], int(counts.max())
    key, value = key[:, :, :longest], value[:, :, :longest]
    scores = (query.unflatten(1, (groups, -1)) @ key.mT).flatten(1, 2).float() * scale
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    scores = scores.masked_fill(torch.arange(longest, device=key.device) >= counts[:, None, None], -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.float().view(1, heads, 1).expand(rows, heads, 1)], dim=-1)
    shares = scores.softmax(-1)[..., :longest].to(value.dtype)
    return (shares.unflatten(1, (groups, -1)) @ value).flatten(1, 2)


def _count_keys(*, q_offset: Tensor, kv_length: int, **others: Any) -> SlotMask:
    span = describe_mask(**others)
    if span.chunk:
        raise NotImplementedError("it attends in chunks")
    counts = (q_offset + 1).clamp(max=span.window) if span.window else q_offset + 1
    return SlotMask(counts, fits_cache=kv_length == (span.window or 0))


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: SlotMask,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_ids: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes (rows, heads, tokens, width) and returns (rows, 1, heads, width), as transformers wants."""
    refuse_tensors(others)
    if not attention_mask.fits_cache:
        raise NotImplementedError("its cache and its mask have different windows")
    attend = attend_plainly
    if query.is_cuda:
        from megatune_engine.layers.kernels import triton_slots  # only a CUDA build of PyTorch has Triton

        attend = triton_slots.attend
    scale = scaling or query.shape[-1] ** -0.5
    return attend(query.squeeze(2), key, value, attention_mask.counts, scale, softcap, s_aux)[:, None], None


AttentionInterface.register(_NAME, _attend)
AttentionMaskInterface.register(_NAME, _count_keys)
