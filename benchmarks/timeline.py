"""Where one step's time goes on the GPU, and whether the three streams overlap, from a profiler trace."""

import json
import re
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from torch.profiler import ProfilerActivity, profile

Spans = list[tuple[float, float]]  # in milliseconds

_KINDS = {
    "attention": r"flash|cudnn|fmha|sdpa|^_attend|^_query_gradient|^_key_value_gradients|^_scan|^_invert",
    "matrix products": r"nvjet|gemm|cutlass|cublas",
    "compiled kernels": r"triton|^_add$",
}
_SHORTEST_TRANSFER = 2**20  # bytes; smaller copies are token ids and scalars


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
