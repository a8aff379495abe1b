"""Where one step's time goes on the GPU, and whether the three streams overlap, from a profiler trace."""

import itertools
import json
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.profiler import ProfilerActivity, profile

Spans = list[tuple[float, float]]  # in milliseconds

_KINDS = {
    "attention": r"flash|cudnn|fmha|sdpa|^_attend|^_query_gradient|^_key_value_gradients|^_scan|^_invert",
    "matrix products": r"nvjet|gemm|cutlass|cublas",
    "compiled kernels": r"triton|^_add$",
}
_SHORTEST_TRANSFER = 2**20  # bytes; smaller copies are token ids and scalars


class LayerClock:
    """The GPU's time in each layer of a step of one micro-batch, for a step with too many kernels to trace."""

    def __init__(self) -> None:
        self._starts: list[torch.cuda.Event] = []

    def mark(self) -> None:
        if torch.cuda.is_available():
            self._starts.append(torch.cuda.Event(enable_timing=True))
            self._starts[-1].record()
            print(f"layer pass {len(self._starts)}", file=sys.stderr)

    def seconds(self) -> dict[str, Any]:
        """Each lasts until the next starts, waits included. So the last backward pass has no figure."""
        if not self._starts:
            return {}
        spans = [round(start.elapsed_time(end) / 1e3, 2) for start, end in itertools.pairwise(self._starts)]
        depth = len(spans) // 2
        return {
            "forward_seconds": spans[:depth],
            "head_seconds": spans[depth],
            "backward_seconds": spans[depth + 1 :],
        }


def profile_step(step: Callable[[], None]) -> tuple[dict[str, Any], dict[str, Spans]]:
    """A summary, and each stream's busy spans."""
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        step()
    with tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(trace := f"{folder}/trace.json")
        events = json.loads(Path(trace).read_text())["traceEvents"]
    return summarize(events)


def summarize(events: list[dict[str, Any]]) -> tuple[dict[str, Any], dict[str, Spans]]:
    kernels = [event for event in events if event.get("cat") == "kernel"]
    copies = [e for e in events if e.get("cat") == "gpu_memcpy" and e["args"]["bytes"] >= _SHORTEST_TRANSFER]
    lanes = {
        "up": [copy for copy in copies if "HtoD" in copy["name"]],
        "compute": kernels,
        "down": [copy for copy in copies if "DtoH" in copy["name"]],
    }
    origin = min(event["ts"] for event in kernels + copies)
    spans = {
        lane: [((event["ts"] - origin) / 1e3, (event["ts"] + event["dur"] - origin) / 1e3) for event in found]
        for lane, found in lanes.items()
    }
    end = max(stop for lane in spans.values() for _, stop in lane)
    busy = {lane: _busy(found, end) for lane, found in spans.items()}

    by_kind: Counter[str] = Counter()
    by_name: Counter[str] = Counter()
    for kernel in kernels:
        kind = next(
            (kind for kind, pattern in _KINDS.items() if re.search(pattern, kernel["name"])), "other kernels"
        )
        by_kind[kind] += kernel["dur"] / 1e3
        by_name[kernel["name"][:110]] += kernel["dur"] / 1e3
    summary = {
        "step_ms": round(end),
        "cuda_streams": {
            lane: sorted({event["args"]["stream"] for event in found}) for lane, found in lanes.items()
        },
        "busy_ms": {lane: round(ticks.mean() * end) for lane, ticks in busy.items()},
        "share_hidden_under_compute": {
            lane: round(float(busy["compute"][busy[lane]].mean()), 3)
            for lane in ("up", "down")
            if spans[lane]
        },
        "all_three_at_once_ms": round((busy["up"] & busy["compute"] & busy["down"]).mean() * end),
        "kernel_ms": {kind: round(time) for kind, time in by_kind.most_common()},
        "longest_kernels_ms": {name: round(time) for name, time in by_name.most_common(16)},
    }
    return summary, {lane: _merged(found) for lane, found in spans.items()}


def _busy(spans: Spans, end: float) -> np.ndarray:
    ticks = np.zeros(int(end * 1000) + 1, np.bool_)  # microseconds
    for start, stop in spans:
        ticks[round(start * 1000) : round(stop * 1000)] = True
    return ticks


def _merged(spans: Spans, gap: float = 0.2) -> Spans:
    merged: Spans = []
    for start, stop in sorted(spans):
        if merged and start - merged[-1][1] < gap:
            start = merged.pop()[0]
        merged.append((round(start, 1), round(stop, 1)))
    return merged
