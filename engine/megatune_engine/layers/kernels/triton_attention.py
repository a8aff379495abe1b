"""Flash attention in Triton. It has what PyTorch's kernels lack, soft caps and wide heads, and is faster on Hopper.

Tensors are contiguous (tokens, heads, width), and the width is a power of two. A program works on one block of one
head of one row. No gradient is summed with atomics, so the results are the same every time.
"""

import functools
import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

_LOG2_E = tl.constexpr(math.log2(math.e))


class _Blocks(NamedTuple):
    own: int  # the tokens that a program writes
    other: int  # the tokens that it reads at once
    warps: int
    stages: int


class _Tuning(NamedTuple):
    forward: _Blocks
    query_gradient: _Blocks
    key_value_gradients: _Blocks


# By the heads' width. These were the fastest on an H100, on ragged rows of about 1,000 tokens.
_FOR_HOPPER = {
    64: _Tuning(_Blocks(64, 64, 4, 3), _Blocks(64, 64, 4, 3), _Blocks(128, 32, 4, 3)),
    128: _Tuning(_Blocks(64, 64, 4, 3), _Blocks(64, 64, 4, 2), _Blocks(64, 64, 4, 2)),
    256: _Tuning(_Blocks(128, 64, 8, 2), _Blocks(128, 32, 8, 3), _Blocks(64, 64, 8, 2)),
    512: _Tuning(_Blocks(64, 64, 8, 1), _Blocks(64, 32, 8, 1), _Blocks(16, 32, 4, 2)),
}
# These fit the 99 kB of shared memory that the smallest Ampere card gives a program.
_FOR_ANY_CARD = {
    128: _Tuning(_Blocks(64, 64, 4, 2), _Blocks(64, 32, 4, 2), _Blocks(64, 32, 4, 2)),
    256: _Tuning(_Blocks(64, 32, 4, 2), _Blocks(32, 32, 4, 1), _Blocks(32, 32, 4, 1)),
    512: _Tuning(_Blocks(32, 32, 4, 1), _Blocks(16, 16, 4, 2), _Blocks(16, 16, 4, 2)),
}


def is_tuned_for(query: Tensor) -> bool:
    """Where it is, it beats PyTorch's flash kernel, which does not use Hopper's matrix instructions."""
    return _is_hopper(query.device) and query.shape[-1] in _FOR_HOPPER


def forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    boundaries: Tensor,
    longest: int,
    window: int,
    scale: float,
    softcap: float,
) -> tuple[Tensor, Tensor]:
    tokens, heads, _ = query.shape
    output, normalizer = torch.empty_like(query), query.new_empty((heads, tokens), dtype=torch.float32)
    blocks = _tuning(query).forward
    grid = triton.cdiv(longest, blocks.own), heads, len(boundaries) - 1
    settings = _settings(query, key, window or longest, scale, softcap, blocks)
    _attend[grid](query, key, value, output, normalizer, boundaries, **settings)
    return output, normalizer


def backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    normalizer: Tensor,
    boundaries: Tensor,
    longest: int,
    window: int,
    scale: float,
    softcap: float,
) -> tuple[Tensor, Tensor, Tensor]:
    of_query, of_key, of_value = (torch.empty_like(part) for part in (query, key, value))
    mean = torch.empty_like(normalizer)  # of the gradient of a query's shares, weighted by those shares
    tuning, rows = _tuning(query), len(boundaries) - 1
    settings = functools.partial(_settings, query, key, window or longest, scale, softcap)
    blocks = tuning.query_gradient
    _query_gradient[triton.cdiv(longest, blocks.own), query.shape[1], rows](
        query, key, value, output, gradient, normalizer, mean, of_query, boundaries, **settings(blocks)
    )
    blocks = tuning.key_value_gradients
    _key_value_gradients[triton.cdiv(longest, blocks.own), key.shape[1], rows](
        query, key, value, gradient, normalizer, mean, of_key, of_value, boundaries, **settings(blocks)
    )
    return of_query, of_key, of_value


@functools.cache
def _is_hopper(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device)[0] == 9


def _tuning(query: Tensor) -> _Tuning:
    table = _FOR_HOPPER if _is_hopper(query.device) else _FOR_ANY_CARD
    return table[max(min(table), query.shape[-1])]


def _settings(
    query: Tensor, key: Tensor, window: int, scale: float, softcap: float, blocks: _Blocks
) -> dict[str, float]:
    return {
        "tokens": len(query),
        "window": window,
        "scale": scale,
        "softcap": softcap,
        "heads": query.shape[1],
        "groups": key.shape[1],
        "width": query.shape[2],
        "own": blocks.own,
        "other": blocks.other,
        "num_warps": blocks.warps,
        "num_stages": blocks.stages,
    }


@triton.jit
def _row(boundaries):
    start = tl.load(boundaries + tl.program_id(2))
    return start.to(tl.int64), tl.load(boundaries + tl.program_id(2) + 1) - start


@triton.jit
def _places(start, positions, head, heads: tl.constexpr, width: tl.constexpr):
    return ((start + positions) * heads + head)[:, None] * width + tl.arange(0, width)[None, :]


@triton.jit
def _load(tensor, start, positions, length, head, heads: tl.constexpr, width: tl.constexpr):
    return tl.load(tensor + _places(start, positions, head, heads, width), (positions < length)[:, None], 0.0)


@triton.jit
def _store(tensor, block, start, positions, length, head, heads: tl.constexpr, width: tl.constexpr):
    tl.store(tensor + _places(start, positions, head, heads, width), block, (positions < length)[:, None])


@triton.jit
def _scores(left, right, scale, softcap: tl.constexpr):
    """The scores in base 2, and their derivative in base e with respect to the products."""
    products = tl.dot(left, tl.trans(right))
    if softcap > 0:
        squashed = 2 * tl.sigmoid(products * (2 * scale / softcap)) - 1  # tanh
        scores, slope = squashed * (softcap * _LOG2_E), scale * (1 - squashed * squashed)
    else:
        scores, slope = products * (scale * _LOG2_E), scale
    return scores, slope


@triton.jit
def _masked(scores, distance, nearest, window):
    """`nearest` is the least distance in the block. Most blocks lie wholly within sight."""
    if (nearest < 0) | (nearest + scores.shape[0] + scores.shape[1] > window):
        scores = tl.where((distance >= 0) & (distance < window), scores, float("-inf"))
    return scores


@triton.jit(do_not_specialize=["tokens", "window"])
def _attend(
    query,
    key,
    value,
    output,
    normalizer,
    boundaries,
    tokens,
    window,
    scale,
    softcap: tl.constexpr,
    heads: tl.constexpr,
    groups: tl.constexpr,
    width: tl.constexpr,
    own: tl.constexpr,
    other: tl.constexpr,
):
    start, length = _row(boundaries)
    first, head = tl.program_id(0) * own, tl.program_id(1)
    if first >= length:
        return
    group, queries = head // (heads // groups), first + tl.arange(0, own)
    q = _load(query, start, queries, length, head, heads, width)
    highest = tl.full([own], -1e30, tl.float32)  # finite, since a query may see no key of a block
    denominator = tl.zeros([own], tl.float32)
    total = tl.zeros([own, width], tl.float32)
    for first_key in range(tl.maximum(first + 1 - window, 0), tl.minimum(first + own, length), other):
        keys = first_key + tl.arange(0, other)
        k = _load(key, start, keys, length, group, groups, width)
        scores, _ = _scores(q, k, scale, softcap)
        scores = _masked(scores, queries[:, None] - keys[None, :], first - first_key - other + 1, window)
        higher = tl.maximum(highest, tl.max(scores, 1))
        shares, fading = tl.exp2(scores - higher[:, None]), tl.exp2(highest - higher)
        v = _load(value, start, keys, length, group, groups, width)
        total = tl.dot(shares.to(v.dtype), v, total * fading[:, None])
        denominator = denominator * fading + tl.sum(shares, 1)
        highest = higher
    _store(output, total / denominator[:, None], start, queries, length, head, heads, width)
    normalizers = highest / _LOG2_E + tl.log(denominator)
    tl.store(normalizer + head * tokens + start + queries, normalizers, queries < length)


@triton.jit(do_not_specialize=["tokens", "window"])
def _query_gradient(
    query,
    key,
    value,
    output,
    gradient,
    normalizer,
    mean,
    of_query,
    boundaries,
    tokens,
    window,
    scale,
    softcap: tl.constexpr,
    heads: tl.constexpr,
    groups: tl.constexpr,
    width: tl.constexpr,
    own: tl.constexpr,
    other: tl.constexpr,
):
    """It also fills in `mean`, for `_key_value_gradients`."""
    start, length = _row(boundaries)
    first, head = tl.program_id(0) * own, tl.program_id(1)
    if first >= length:
        return
    group, queries = head // (heads // groups), first + tl.arange(0, own)
    q = _load(query, start, queries, length, head, heads, width)
    of_output = _load(gradient, start, queries, length, head, heads, width)
    means = tl.sum(of_output.to(tl.float32) * _load(output, start, queries, length, head, heads, width), 1)
    tl.store(mean + head * tokens + start + queries, means, queries < length)
    normalizers = tl.load(normalizer + head * tokens + start + queries, queries < length, float("inf"))
    total = tl.zeros([own, width], tl.float32)
    for first_key in range(tl.maximum(first + 1 - window, 0), tl.minimum(first + own, length), other):
        keys = first_key + tl.arange(0, other)
        k = _load(key, start, keys, length, group, groups, width)
        v = _load(value, start, keys, length, group, groups, width)
        scores, slope = _scores(q, k, scale, softcap)
        scores = _masked(scores, queries[:, None] - keys[None, :], first - first_key - other + 1, window)
        shares = tl.exp2(scores - normalizers[:, None] * _LOG2_E)
        of_products = shares * (tl.dot(of_output, tl.trans(v)) - means[:, None]) * slope
        total = tl.dot(of_products.to(k.dtype), k, total)
    _store(of_query, total, start, queries, length, head, heads, width)


@triton.jit(do_not_specialize=["tokens", "window"])
def _key_value_gradients(
    query,
    key,
    value,
    gradient,
    normalizer,
    mean,
    of_key,
    of_value,
    boundaries,
    tokens,
    window,
    scale,
    softcap: tl.constexpr,
    heads: tl.constexpr,
    groups: tl.constexpr,
    width: tl.constexpr,
    own: tl.constexpr,
    other: tl.constexpr,
):
    """Summed over the query heads that share these keys. Scores are (keys, queries) here."""
    start, length = _row(boundaries)
    first, group = tl.program_id(0) * own, tl.program_id(1)
    if first >= length:
        return
    keys = first + tl.arange(0, own)
    k = _load(key, start, keys, length, group, groups, width)
    v = _load(value, start, keys, length, group, groups, width)
    key_total = tl.zeros([own, width], tl.float32)
    value_total = tl.zeros([own, width], tl.float32)
    for head in range(group * (heads // groups), (group + 1) * (heads // groups)):
        for first_query in range(first, tl.minimum(first + own - 1 + window, length), other):
            queries = first_query + tl.arange(0, other)
            q = _load(query, start, queries, length, head, heads, width)
            of_output = _load(gradient, start, queries, length, head, heads, width)
            place = head * tokens + start + queries
            normalizers = tl.load(normalizer + place, queries < length, float("inf"))
            means = tl.load(mean + place, queries < length, 0.0)
            scores, slope = _scores(k, q, scale, softcap)
            scores = _masked(scores, queries[None, :] - keys[:, None], first_query - first - own + 1, window)
            shares = tl.exp2(scores - normalizers[None, :] * _LOG2_E)
            value_total = tl.dot(shares.to(v.dtype), of_output, value_total)
            of_products = shares * (tl.dot(v, tl.trans(of_output)) - means[None, :]) * slope
            key_total = tl.dot(of_products.to(q.dtype), q, key_total)
    _store(of_key, key_total, start, keys, length, group, groups, width)
    _store(of_value, value_total, start, keys, length, group, groups, width)
