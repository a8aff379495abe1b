"""Causal attention over packed rows, registered with transformers. It never builds a dense mask.

The model asks for its masks as usual and is handed an `AttentionSpan`, which `RowMask.of` completes for a micro-batch.
"""

import inspect
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig

from megatune_engine.layers.batches import MicroBatch

IMPLEMENTATION = "megatune"

_SCORES_IN_A_TILE = 2**27
# torch 2.11 takes grouped heads without being told.
_GROUPED_HEADS: dict[str, Any] = (
    {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
)


@dataclass(frozen=True)
class AttentionSpan:
    """How far back a token sees within its row."""

    window: int | None = None
    chunk: int | None = None

    def __getitem__(self, index: tuple[object, ...]) -> Self:
        """Some models cut their masks down to the tokens that need logits, which here is all of them."""
        if any(part not in (..., slice(None), slice(0, None)) for part in index):
            raise NotImplementedError("it cuts its attention mask")
        return self


@dataclass(frozen=True)
class RowMask:
    lengths: tuple[int, ...]  # of the runs of tokens that attend among themselves
    # Their running sum, or None if each fills one row of the batch and has no window.
    boundaries: Tensor | None
    longest: int
    window: int | None

    @classmethod
    def of(cls, batch: MicroBatch, span: AttentionSpan) -> Self:
        lengths = batch.lengths
        if chunk := span.chunk:
            lengths = tuple(
                min(chunk, length - start) for length in lengths for start in range(0, length, chunk)
            )
        if not batch.packed and lengths == batch.lengths and lengths[0] <= (span.window or lengths[0]):
            return cls(lengths, None, lengths[0], None)
        boundaries = torch.tensor([0, *lengths]).cumsum(0, dtype=torch.int32)
        # The kernel only needs an upper bound, and one that seldom changes is seldom compiled for.
        longest = max(2048, 1 << (max(lengths) - 1).bit_length())
        return cls(lengths, boundaries.to(batch.tokens.device, non_blocking=True), longest, span.window)


def _describe_mask(
    *, config: PreTrainedConfig, local_size: int | None = None, use_vmap: bool = False, **_: Any
) -> AttentionSpan:
    if use_vmap:
        raise NotImplementedError("it lays a pattern of its own over the causal mask")
    if local_size is not None and local_size == getattr(config, "attention_chunk_size", None):
        return AttentionSpan(chunk=local_size)
    return AttentionSpan(window=local_size)


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: RowMask,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_ids: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes (batch, heads, tokens, width) and returns (batch, tokens, heads, width), as transformers wants."""
    if unknown := [name for name, other in others.items() if isinstance(other, Tensor)]:
        raise NotImplementedError(f"its attention also takes {', '.join(unknown)}")
    mask, scale = attention_mask, scaling or query.shape[-1] ** -0.5
    plain = softcap is None and s_aux is None
    if plain and mask.boundaries is None:
        return _causal(query, key, value, scale, dropout).transpose(1, 2), None

    batch_size = query.shape[0]
    query, key, value = (part.transpose(1, 2).flatten(0, 1) for part in (query, key, value))
    if plain and not dropout and _fits_flash(query, value):
        assert mask.boundaries is not None
        output: Any = varlen_attn(
            *(query, key, value, mask.boundaries, mask.boundaries, mask.longest, mask.longest),
            scale=scale,
            window_size=(mask.window - 1 if mask.window else -1, 0),
            **_GROUPED_HEADS,
        )
    else:
        output = _row_by_row(query, key, value, mask, _Scoring(scale, dropout, softcap, mask.window), s_aux)
    return output.unflatten(0, (batch_size, -1)), None


def _fits_flash(query: Tensor, value: Tensor) -> bool:
    width = query.shape[-1]
    return (
        query.is_cuda and query.dtype == torch.bfloat16 and width == value.shape[-1] <= 256 and width % 8 == 0
    )


def _causal(query: Tensor, key: Tensor, value: Tensor, scale: float, dropout: float) -> Tensor:
    if query.is_cuda and not _fits_flash(query, value):
        # The one kernel left that is not quadratic in memory does not take grouped heads.
        key, value = (part.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for part in (key, value))
    grouped = key.shape[1] != query.shape[1]
    return F.scaled_dot_product_attention(
        query, key, value, dropout_p=dropout, is_causal=True, scale=scale, enable_gqa=grouped
    )


@dataclass(frozen=True)
class _Scoring:
    scale: float
    dropout: float
    softcap: float | None
    window: int | None


@torch.compiler.disable
def _row_by_row(
    query: Tensor, key: Tensor, value: Tensor, mask: RowMask, scoring: _Scoring, sinks: Tensor | None
) -> Tensor:
    outputs = []
    for row in zip(*(part.split(mask.lengths) for part in (query, key, value)), strict=True):
        q, k, v = (part.transpose(0, 1) for part in row)
        heads, length, _ = q.shape
        if scoring.softcap is None and sinks is None and length <= (scoring.window or length):
            outputs.append(_causal(q[None], k[None], v[None], scoring.scale, scoring.dropout)[0])
            continue
        tile = max(1, min(1024, _SCORES_IN_A_TILE // (heads * length)))
        for start in range(0, length, tile):
            seen = slice(max(0, start + 1 - (scoring.window or length)), start + tile)
            parts = q[:, start : start + tile], k[:, seen], v[:, seen]
            outputs.append(checkpoint(_attend_tile, *parts, scoring, sinks, use_reentrant=False))
    return torch.cat([output.transpose(0, 1) for output in outputs])


def _attend_tile(
    query: Tensor, key: Tensor, value: Tensor, scoring: _Scoring, sinks: Tensor | None
) -> Tensor:
    """The definition, for queries that are the last of the keys. No fused kernel has soft caps or sinks."""
    (heads, queries, _), (groups, keys, _) = query.shape, key.shape
    products = query.reshape(groups, -1, query.shape[-1]) @ key.mT
    scores = products.view(heads, queries, keys).float() * scoring.scale
    if scoring.softcap is not None:
        scores = torch.tanh(scores / scoring.softcap) * scoring.softcap
    positions = torch.arange(keys, device=query.device)
    distance = positions[keys - queries :, None] - positions
    scores = scores.masked_fill((distance < 0) | (distance >= (scoring.window or keys)), -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.float().view(heads, 1, 1).expand(heads, queries, 1)], dim=-1)
    shares = F.dropout(scores.softmax(-1)[..., :keys], scoring.dropout).to(value.dtype)
    return (shares.reshape(groups, -1, keys) @ value).view(heads, queries, -1)


AttentionInterface.register(IMPLEMENTATION, _attend)
AttentionMaskInterface.register(IMPLEMENTATION, _describe_mask)
