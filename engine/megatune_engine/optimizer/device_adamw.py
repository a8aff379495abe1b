"""AdamW on the GPU, with the bits of `host_adamw`: in a fused kernel, or in plain torch where that fails."""

import torch
from torch import Tensor

from megatune_engine.optimizer.adamw import (
    BETA1,
    BETA2,
    EPSILON,
    HASH_MULTIPLIERS,
    AdamWConstants,
    Kernel,
    as_int32,
)
from megatune_engine.reports import Message, Reporter
from megatune_engine.store.host_store import Arrays, HostStore
from megatune_engine.system.failures import first_line

_PLAIN_WINDOW = 2**22  # elements, whose intermediate values take about 300 MB
_CHECKED_ELEMENTS = 2**12


def choose_kernel(store: HostStore, device: torch.device, report: Reporter) -> Kernel:
    """The fused kernel, if it gives the plain one's bits on each kind of block that the store has."""
    if device.type != "cuda":
        return update_plainly
    try:
        from megatune_engine.optimizer.triton_adamw import update_fused  # only a GPU build has Triton

        kinds = {(block.dtype, layout): block for block, layout in store.layouts.items() if block.trainable}
        for (_, layout), block in kinds.items():
            _require_same_bits(update_fused, store.arrays[block], device, round_weights=layout == "compact")
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:
        text = "The fused AdamW kernel failed its check, so the GPU updates weights with a slower one"
        report(Message(f"{text}: {first_line(failure)}.", "warn"))
        return update_plainly
    return update_fused


def update_plainly(arrays: Arrays, update: AdamWConstants, *, round_weights: bool, noise_key: int) -> None:
    for start in range(0, len(arrays.weight), _PLAIN_WINDOW):
        _update_window(
            arrays[start : start + _PLAIN_WINDOW].present, update, round_weights, noise_key + start
        )


def _require_same_bits(kernel: Kernel, like: Arrays, device: torch.device, *, round_weights: bool) -> None:
    generator = torch.Generator(device).manual_seed(0)
    start = {}
    for part, array in like.present.items():
        values = torch.rand(_CHECKED_ELEMENTS, device=device, generator=generator)
        start[part] = (values * 2**15 if part == "residual" else values).to(array.dtype)
    update = AdamWConstants.at(step=3, learning_rate=1e-3, weight_decay=0.1, gradient_scale=0.7)
    found, expected = ({part: array.clone() for part, array in start.items()} for _ in range(2))
    kernel(Arrays(**found), update, round_weights=round_weights, noise_key=2**32 - 100)
    update_plainly(Arrays(**expected), update, round_weights=round_weights, noise_key=2**32 - 100)
    for part in start:
        if not torch.equal(found[part], expected[part]):
            raise ArithmeticError(f"its {part} differs from plain PyTorch's")


def _update_window(parts: dict[str, Tensor], update: AdamWConstants, round_weights: bool, key: int) -> None:
    weight, residual = parts["weight"], parts.get("residual")
    mean, variance = parts["mean"], parts["variance"]
    gradient_scale, decay, step_size, variance_correction = map(float, update)

    g = parts["gradient"].float() * gradient_scale
    m = BETA1 * mean.float() + (1 - BETA1) * g
    v = BETA2 * variance.float() + (1 - BETA2) * g * g
    w = weight.float()
    if residual is not None:
        w = (w.view(torch.int32) + residual).view(torch.float32)
    root = v.double().sqrt().float()  # on a CPU, torch's root in fp32 can be off in its last bit
    w = w * decay - step_size * m / (root * variance_correction + EPSILON)

    if mean.dtype == torch.bfloat16:
        noise = _hash(torch.arange(len(weight), dtype=torch.int32, device=weight.device) + as_int32(key))
        m, v = _round(m, noise), _round(v, noise >> 16)
        if round_weights:
            w = _round(w, _hash(noise))
    if residual is not None:
        upper = (w.view(torch.int32) + 0x8000) & ~0xFFFF
        residual.copy_(w.view(torch.int32) - upper)
        w = upper.view(torch.float32)
    mean.copy_(m)
    variance.copy_(v)
    weight.copy_(w)


def _hash(x: Tensor) -> Tensor:
    x = (x ^ ((x >> 16) & 0xFFFF)) * as_int32(HASH_MULTIPLIERS[0])
    x = (x ^ ((x >> 15) & 0x1FFFF)) * as_int32(HASH_MULTIPLIERS[1])
    return x ^ ((x >> 16) & 0xFFFF)


def _round(value: Tensor, noise: Tensor) -> Tensor:
    return ((value.view(torch.int32) + (noise & 0xFFFF)) & ~0xFFFF).view(torch.float32)
