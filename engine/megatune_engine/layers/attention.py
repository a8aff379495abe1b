"""Causal attention over packed rows, registered with transformers. It takes a `RowMask`, never a dense one."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface

from megatune_engine.layers.kernels import fused_attention
from megatune_engine.layers.masks import RowMask, describe_mask

# The names of two attention implementations. The plain one is only matrix products and a softmax.
FUSED, PLAIN = "megatune", "megatune_plain"

_SCORES_IN_A_TILE = 2**27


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
    *,
    fused: bool,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes (batch, heads, tokens, width) and returns (batch, tokens, heads, width), as transformers wants."""
    # Reading `others` while compiling would make a graph for each of their values, such as each window.
    if not torch.compiler.is_compiling():
        refuse_tensors(others)
    mask, scale, batch_size = attention_mask, scaling or query.shape[-1] ** -0.5, query.shape[0]
    query, key, value = (part.transpose(1, 2).flatten(0, 1) for part in (query, key, value))
    if fused and not dropout and fused_attention.supports(query, value):
        output = fused_attention.attend(
            query,
            key,
            value,
            boundaries=mask.boundaries,
            layout=mask.layout,
            scale=scale,
            softcap=softcap,
            sinks=s_aux,
            results=mask.results,
        )
    elif fused and softcap is None and s_aux is None and mask.equal_rows:
        query, key, value = (
            part.unflatten(0, (mask.equal_rows, -1)).transpose(1, 2) for part in (query, key, value)
        )
        output = _causal(query, key, value, scale, dropout).transpose(1, 2).flatten(0, 1)
    else:
        output = _row_by_row(query, key, value, mask, _Scoring(scale, dropout, softcap, fused), s_aux)
    return output.unflatten(0, (batch_size, -1)), None


def refuse_tensors(arguments: dict[str, Any]) -> None:
    known = {"row_positions"}  # for linear attention, in a layer that has both kinds
    if unknown := [
        name for name, each in arguments.items() if isinstance(each, Tensor) and name not in known
    ]:
        raise NotImplementedError(f"its attention also takes {', '.join(unknown)}")


def _causal(query: Tensor, key: Tensor, value: Tensor, scale: float, dropout: float) -> Tensor:
    """PyTorch's own choice of kernel: on a CPU, in fp32, or with dropout."""
    if query.is_cuda:
        # The one kernel that takes any shape without being quadratic in memory does not take grouped heads.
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
    fused: bool


@torch.compiler.disable
def _row_by_row(
    query: Tensor, key: Tensor, value: Tensor, mask: RowMask, scoring: _Scoring, sinks: Tensor | None
) -> Tensor:
    outputs = []
    for row in zip(*(part.split(mask.lengths) for part in (query, key, value)), strict=True):
        q, k, v = (part.transpose(0, 1) for part in row)
        heads, length, _ = q.shape
        if scoring.fused and scoring.softcap is None and sinks is None and length <= (mask.window or length):
            outputs.append(_causal(q[None], k[None], v[None], scoring.scale, scoring.dropout)[0])
            continue
        tile = max(1, min(1024, _SCORES_IN_A_TILE // (heads * length)))
        for start in range(0, length, tile):
            seen = slice(max(0, start + 1 - (mask.window or length)), start + tile)
            parts = q[:, start : start + tile], k[:, seen], v[:, seen]
            outputs.append(checkpoint(_attend_tile, *parts, scoring, mask.window, sinks, use_reentrant=False))
    return torch.cat([output.transpose(0, 1) for output in outputs])


def _attend_tile(
    query: Tensor, key: Tensor, value: Tensor, scoring: _Scoring, window: int | None, sinks: Tensor | None
) -> Tensor:
    """Attention as matrix products and a softmax. The queries are those of the last positions among the keys."""
    (heads, queries, _), (groups, keys, _) = query.shape, key.shape
    products = query.reshape(groups, -1, query.shape[-1]) @ key.mT
    scores = products.view(heads, queries, keys).float() * scoring.scale
    if scoring.softcap is not None:
        scores = torch.tanh(scores / scoring.softcap) * scoring.softcap
    positions = torch.arange(keys, device=query.device)
    distance = positions[keys - queries :, None] - positions
    scores = scores.masked_fill((distance < 0) | (distance >= (window or keys)), -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.float().view(heads, 1, 1).expand(heads, queries, 1)], dim=-1)
    shares = F.dropout(scores.softmax(-1)[..., :keys], scoring.dropout).to(value.dtype)
    return (shares.reshape(groups, -1, keys) @ value).view(heads, queries, -1)


for _name in (FUSED, PLAIN):
    AttentionInterface.register(_name, functools.partial(_attend, fused=_name == FUSED))
    AttentionMaskInterface.register(_name, describe_mask)
