"""AdamW as one Triton kernel, with the bits of `host_adamw`: every operation rounds once, and in the same order.

As there, a bf16 array appears as its bits.
"""

import torch
import triton
import triton.language as tl

from megatune_engine.optimizer.adamw import BETA1, BETA2, EPSILON, HASH_MULTIPLIERS, AdamWConstants, as_int32
from megatune_engine.store.host_store import Arrays

_BLOCK = 1024
_BETA1, _BETA2, _EPSILON = map(tl.constexpr, (BETA1, BETA2, EPSILON))
_FIRST_MULTIPLIER, _SECOND_MULTIPLIER = map(tl.constexpr, HASH_MULTIPLIERS)


def update_fused(arrays: Arrays, update: AdamWConstants, *, round_weights: bool, noise_key: int) -> None:
    parts = {
        part: array.view(torch.int16) if array.dtype == torch.bfloat16 else array
        for part, array in arrays.present.items()
    }
    count = len(arrays.weight)
    _adamw[(triton.cdiv(count, _BLOCK),)](
        **{"residual": None} | parts,
        **{name: float(value) for name, value in update._asdict().items()},
        count=count,
        key=as_int32(noise_key),
        round_weights=round_weights,
        block=_BLOCK,
        enable_fp_fusion=False,
    )


@triton.jit(do_not_specialize=["key"])
def _adamw(
    weight,
    gradient,
    mean,
    variance,
    residual,
    gradient_scale,
    decay,
    step_size,
    variance_correction,
    count,
    key,
    round_weights: tl.constexpr,
    block: tl.constexpr,
):
    index = tl.program_id(0) * block + tl.arange(0, block)
    inside = index < count
    noise = _hash(index.to(tl.uint32) + key.to(tl.uint32))
    g = _load(gradient, None, index, inside) * gradient_scale
    m = _load(mean, None, index, inside) * _BETA1 + g * (1 - _BETA1)
    v = _load(variance, None, index, inside) * _BETA2 + g * (1 - _BETA2) * g
    w = _load(weight, residual, index, inside) * decay
    w -= tl.div_rn(m * step_size, tl.sqrt_rn(v) * variance_correction + _EPSILON)
    if round_weights:
        w = _round(w, _hash(noise))
    _store(mean, None, index, inside, m, noise)
    _store(variance, None, index, inside, v, noise >> 16)
    _store(weight, residual, index, inside, w, tl.zeros_like(noise))


@triton.jit
def _hash(x):
    x = (x ^ (x >> 16)) * _FIRST_MULTIPLIER
    x = (x ^ (x >> 15)) * _SECOND_MULTIPLIER
    return x ^ (x >> 16)


@triton.jit
def _round(value, noise):
    return ((value.to(tl.uint32, bitcast=True) + (noise & 0xFFFF)) & 0xFFFF0000).to(tl.float32, bitcast=True)


@triton.jit
def _load(array, residual, index, inside):
    value = tl.load(array + index, inside)
    if value.dtype != tl.float32:
        pattern = value.to(tl.int32) << 16
        if residual is not None:
            pattern += tl.load(residual + index, inside)
        value = pattern.to(tl.float32, bitcast=True)
    return value


@triton.jit
def _store(array, residual, index, inside, value, noise):
    if array.dtype.element_ty == tl.float32:
        tl.store(array + index, value, inside)
    elif residual is None:
        tl.store(array + index, (_round(value, noise).to(tl.int32, bitcast=True) >> 16).to(tl.int16), inside)
    else:
        pattern = value.to(tl.int32, bitcast=True)
        tl.store(array + index, ((pattern + 0x8000) >> 16).to(tl.int16), inside)
        tl.store(residual + index, pattern.to(tl.int16), inside)
