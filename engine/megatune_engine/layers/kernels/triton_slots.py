"""The two kernels of decoding, in Triton: one token's attention, and one token's step of the gated delta rule.

Both are limited by memory, and read a row's cache once. A row's result does not depend on the other rows.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_KEYS_A_PROGRAM = 1024  # longer rows are split, so that a few of them still fill the GPU
_BYTES_A_BLOCK = 2**14  # of keys, read at once
_STATE_COLUMNS = 32


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    counts: Tensor,
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """As `slot_attention.attend_plainly`. A program takes all the query heads that share a head of keys."""
    query, key, value = (_dense_last(part.to(value.dtype)) for part in (query, key, value))
    (rows, heads, key_width), (_, groups, length, value_width) = query.shape, value.shape
    splits = triton.cdiv(length, _KEYS_A_PROGRAM)
    dtype = torch.float32 if splits > 1 else value.dtype
    output = query.new_empty((rows, heads, splits, value_width), dtype=dtype)
    normalizers = query.new_empty((rows, heads, splits), dtype=torch.float32)
    widest = _padded(max(key_width, value_width))
    _attend[rows, groups, splits](
        query,
        key,
        value,
        counts,
        sinks,
        output,
        normalizers,
        *query.stride()[:2],
        *key.stride()[:3],
        *value.stride()[:3],
        length=length,
        scale=scale,
        softcap=softcap or 0.0,
        sharing=heads // groups,
        key_width=key_width,
        value_width=value_width,
        padded_sharing=_padded(heads // groups),
        padded_key_width=_padded(key_width),
        padded_value_width=_padded(value_width),
        span=_KEYS_A_PROGRAM,
        block=min(64, _padded(_BYTES_A_BLOCK // (widest * value.itemsize))),
        num_stages=2,
    )
    if splits == 1:
        return output[:, :, 0]
    return (output * normalizers.softmax(-1)[..., None]).sum(2).to(value.dtype)


def delta_rule_step(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor, normalize: bool
) -> Tensor:
    """Takes and returns (rows, heads, width). It overwrites `state`, of (rows, heads, key width, value width)."""
    query, key, value = map(_dense_last, (query, key, value))
    (rows, heads, value_width), (_, groups, key_width) = value.shape, key.shape
    output = value.new_empty(value.shape)
    _delta_rule_step[rows, heads, triton.cdiv(value_width, _STATE_COLUMNS)](
        query,
        key,
        value,
        log_decay.contiguous(),
        beta.contiguous(),
        state,
        output,
        *query.stride()[:2],
        *key.stride()[:2],
        *value.stride()[:2],
        *state.stride(),
        scale=key_width**-0.5,
        normalize=normalize,
        sharing=heads // groups,
        key_width=key_width,
        value_width=value_width,
        padded_key_width=_padded(key_width),
        block=_STATE_COLUMNS,
    )
    return output


def _dense_last(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def _padded(size: int) -> int:
    """To a size that Triton's matrix product takes."""
    return max(16, triton.next_power_of_2(size))


@triton.jit(do_not_specialize=["length"])
def _attend(
    query,
    key,
    value,
    counts,
    sinks,
    output,
    normalizers,
    query_row,
    query_head,
    key_row,
    key_head,
    key_place,
    value_row,
    value_head,
    value_place,
    length,
    scale,
    softcap: tl.constexpr,
    sharing: tl.constexpr,
    key_width: tl.constexpr,
    value_width: tl.constexpr,
    padded_sharing: tl.constexpr,
    padded_key_width: tl.constexpr,
    padded_value_width: tl.constexpr,
    span: tl.constexpr,
    block: tl.constexpr,
):
    row, group, split = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64), tl.program_id(2)
    members = tl.arange(0, padded_sharing)
    heads, is_head = group * sharing + members, members < sharing
    in_key, in_value = tl.arange(0, padded_key_width)[None, :], tl.arange(0, padded_value_width)[None, :]
    query += row * query_row + heads[:, None] * query_head + in_key
    key += row * key_row + group * key_head + in_key
    value += row * value_row + group * value_head + in_value
    queries = tl.load(query, is_head[:, None] & (in_key < key_width), 0.0)

    # The softmax runs along the keys: its highest score so far, its denominator and its weighted values.
    highest = tl.full([padded_sharing], -float("inf"), tl.float32)
    total = tl.zeros([padded_sharing], tl.float32)
    weighted = tl.zeros([padded_sharing, padded_value_width], tl.float32)
    if sinks is not None:  # a sink is a first score with no value
        highest = tl.where(split == 0, tl.load(sinks + heads, is_head, 0.0).to(tl.float32), highest)
        total = tl.where(split == 0, total + 1.0, total)
    end = tl.minimum(tl.minimum(tl.load(counts + row).to(tl.int32), length), (split + 1) * span)
    for start in range(split * span, end, block):
        places = start + tl.arange(0, block)
        is_seen = places < end
        keys = tl.load(key + places[:, None] * key_place, is_seen[:, None] & (in_key < key_width), 0.0)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
        if softcap > 0:
            scores = softcap * (2 * tl.sigmoid(2 * scores / softcap) - 1)  # which is tanh
        scores = tl.where(is_seen[None, :], scores, -float("inf"))
        higher = tl.maximum(highest, tl.max(scores, 1))
        shares, kept = tl.exp(scores - higher[:, None]), tl.exp(highest - higher)
        values = tl.load(
            value + places[:, None] * value_place, is_seen[:, None] & (in_value < value_width), 0.0
        )
        weighted = weighted * kept[:, None] + tl.dot(shares.to(values.dtype), values, input_precision="ieee")
        total, highest = total * kept + tl.sum(shares, 1), higher

    total = tl.maximum(total, 1.0)  # it is less only in a split with no keys, which is 0 and has no weight
    results = (row * tl.num_programs(1) * sharing + heads) * tl.num_programs(2) + split
    output += results[:, None] * value_width + in_value
    tl.store(output, weighted / total[:, None], is_head[:, None] & (in_value < value_width))
    tl.store(normalizers + results, highest + tl.log(total), is_head)


@triton.jit
def _delta_rule_step(
    query,
    key,
    value,
    log_decay,
    beta,
    state,
    output,
    query_row,
    query_head,
    key_row,
    key_head,
    value_row,
    value_head,
    state_row,
    state_head,
    state_key,
    state_value,
    scale,
    normalize: tl.constexpr,
    sharing: tl.constexpr,
    key_width: tl.constexpr,
    value_width: tl.constexpr,
    padded_key_width: tl.constexpr,
    block: tl.constexpr,
):
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    in_key, in_value = tl.arange(0, padded_key_width), tl.program_id(2) * block + tl.arange(0, block)
    is_key, is_value = in_key < key_width, in_value < value_width
    q = tl.load(query + row * query_row + head // sharing * query_head + in_key, is_key, 0.0).to(tl.float32)
    k = tl.load(key + row * key_row + head // sharing * key_head + in_key, is_key, 0.0).to(tl.float32)
    v = tl.load(value + row * value_row + head * value_head + in_value, is_value, 0.0).to(tl.float32)
    if normalize:
        q, k = q * tl.rsqrt(tl.sum(q * q) + 1e-6), k * tl.rsqrt(tl.sum(k * k) + 1e-6)

    own = row * tl.num_programs(1) + head
    state += (
        row * state_row + head * state_head + in_key[:, None] * state_key + in_value[None, :] * state_value
    )
    is_state = is_key[:, None] & is_value[None, :]
    memory = tl.load(state, is_state, 0.0).to(tl.float32) * tl.exp(tl.load(log_decay + own).to(tl.float32))
    surprise = (v - tl.sum(memory * k[:, None], 0)) * tl.load(beta + own).to(tl.float32)
    memory += k[:, None] * surprise[None, :]
    tl.store(state, memory, is_state)
    tl.store(output + own * value_width + in_value, tl.sum(memory * q[:, None], 0) * scale, is_value)
