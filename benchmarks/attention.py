"""Attention kernels on ragged rows, or on one long row: `python -m benchmarks.attention [--long]`."""

import argparse
import math
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from triton.testing import do_bench

from benchmarks.families import RaggedSteps
from benchmarks.record import Figures, Results
from benchmarks.rig import timed, wait_for_gpu
from megatune_engine.layers.kernels.fused_attention import RowLayout

# Query heads, key heads and width, as in gpt-oss, Qwen2.5 7B and Qwen3.5 27B.
_HEADS = (64, 8, 64), (28, 4, 128), (24, 4, 256)
_FLOPS_IN_A_TIMING = 6e14  # at least a second's worth

Call = Callable[[], object]


def compare(heads: int, groups: int, width: int) -> Figures:
    lengths = [len(row) for row in RaggedSteps(16, 1000, tokens=16_384).draw(vocabulary=2)[0]]
    tensors, figures = _random_heads(sum(lengths), heads, groups, width), {}
    for kernel in ("flash", "triton"):
        forward, backward = _passes(kernel, lengths, tensors)
        figures[kernel] = {"forward_ms": _milliseconds(forward), "backward_ms": _milliseconds(backward)}
    return figures


def compare_on_one_row(length: int) -> Figures:
    """One of the 7B shape's four key heads, with its query heads."""
    tensors, figures = _random_heads(length, 7, 1, 128), {}
    flops = 2 * 7 * 128 * length**2
    rectangles = [part[None].transpose(1, 2) for part in tensors[1:]]
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        whole = partial(F.scaled_dot_product_attention, *rectangles, is_causal=True, enable_gqa=True)
        figures["cudnn in one call"] = {"forward": _sustained(whole, flops)}
    for kernel in ("cudnn", "flash", "triton"):
        forward, backward = _passes(kernel, [length], tensors)
        figures[kernel] = {
            "forward": _sustained(forward, flops),
            "backward": _sustained(backward, 2.5 * flops),
        }
    return figures


def _random_heads(tokens: int, heads: int, groups: int, width: int) -> list[torch.Tensor]:
    """The output's gradient, the query, the key and the value."""
    counts = heads, heads, groups, groups
    return [torch.randn(tokens, count, width, dtype=torch.bfloat16, device="cuda") for count in counts]


def _passes(kernel: str, lengths: list[int], tensors: list[torch.Tensor]) -> tuple[Call, Call]:
    """The engine's operators, under the settings that make them choose this kernel."""
    gradient, query, key, value = tensors
    boundaries = torch.tensor(np.cumsum([0, *lengths]), dtype=torch.int32, device="cuda")
    layout = RowLayout(max(lengths), window=0, equal_rows=len(lengths) if kernel == "cudnn" else 0)
    settings = boundaries, torch.tensor(layout), query.shape[-1] ** -0.5, 0.0, kernel == "triton"
    forward = partial(torch.ops.megatune.attention, query, key, value, *settings)
    backward = partial(
        torch.ops.megatune.attention_backward, gradient, query, key, value, *forward(), *settings
    )
    return forward, backward


def _sustained(call: Call, flops: float) -> Figures:
    """Over a second or more, since the GPU's clock falls to what its power allows."""
    timed(call)  # which may plan or compile
    repeats = math.ceil(_FLOPS_IN_A_TIMING / flops)
    began = time.perf_counter()
    for _ in range(repeats):
        call()
    time.sleep(0.5)
    megahertz = torch.cuda.clock_rate()
    wait_for_gpu()
    seconds = (time.perf_counter() - began) / repeats
    return {"seconds": round(seconds, 3), "tflops": round(flops / seconds / 1e12), "megahertz": megahertz}


def _milliseconds(call: Call) -> float:
    return round(do_bench(call, return_mode="median"), 2)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--long", action="store_true")
    if parser.parse_args().long:
        results = Results("attention-long", ("torch", "triton"))
        for length in (2**17, 2**19):
            results.add(f"one row of {length:,} tokens", compare_on_one_row(length))
    else:
        results = Results("attention", ("torch", "triton"))
        for heads, groups, width in _HEADS:
            results.add(f"{heads} heads of {width}", compare(heads, groups, width))
