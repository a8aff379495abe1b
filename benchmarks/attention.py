"""Our Triton attention beside PyTorch's flash kernel, on ragged rows: `python -m benchmarks.attention`."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from triton.testing import do_bench

from benchmarks.families import RaggedSteps
from benchmarks.record import Figures, Results
from megatune_engine.layers.kernels.fused_attention import RowLayout

# Query heads, key heads and width, as in gpt-oss, Qwen2.5 7B and Qwen3.5 27B.
_HEADS = (64, 8, 64), (28, 4, 128), (24, 4, 256)


def compare(heads: int, groups: int, width: int) -> Figures:
    lengths = [len(row) for row in RaggedSteps(16, 1000, tokens=16_384).draw(vocabulary=2)[0]]
    boundaries = torch.tensor(np.cumsum([0, *lengths]), dtype=torch.int32, device="cuda")
    layout = torch.tensor(RowLayout(max(lengths), window=0, equal_rows=0))
    gradient, query, key, value = (
        torch.randn(sum(lengths), count, width, dtype=torch.bfloat16, device="cuda")
        for count in (heads, heads, groups, groups)
    )
    figures = {}
    for kernel, compiled in (("flash", False), ("triton", True)):
        settings = boundaries, layout, width**-0.5, 0.0, compiled
        forward = partial(torch.ops.megatune.attention, query, key, value, *settings)
        backward = partial(
            torch.ops.megatune.attention_backward, gradient, query, key, value, *forward(), *settings
        )
        figures[kernel] = {"forward_ms": _milliseconds(forward), "backward_ms": _milliseconds(backward)}
    return figures


def _milliseconds(call: Callable[[], object]) -> float:
    return round(do_bench(call, return_mode="median"), 2)


if __name__ == "__main__":
    results = Results("attention", ("torch", "triton"))
    for heads, groups, width in _HEADS:
        results.add(f"{heads} heads of {width}", compare(heads, groups, width))
