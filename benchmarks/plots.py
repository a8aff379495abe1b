"""Draws the plots in docs/benchmarks.md from the recorded results: `python -m benchmarks.plots`."""

import json
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.record import RESULTS, read_runs

DOCS = Path(__file__).parents[1] / "docs"
_BARS = {
    "7B, 65,536 tokens a step": ("7b", "65,536 tokens"),
    "7B, 16,384 tokens a step": ("7b", "16,384 tokens"),
    "7B, ragged chat rows": ("7b", "65,536 tokens, ragged"),
    "7B within 24 GB": ("7b", "65,536 tokens in 24 GB"),
    "7B, DPO": ("rlhf-7b", "dpo"),
    "32B, LoRA": ("lora", "65,536 tokens"),
    "30B-A3B, 23 layers": ("experts", "65,536 tokens"),
}
_LANES = {"down": "Down", "compute": "Compute", "up": "Up"}


def draw_speed(axes: Axes) -> None:
    speeds = [read_runs(table)[run]["tflops"] for table, run in _BARS.values()]
    axes.bar_label(axes.barh(list(_BARS), speeds, height=0.6), fmt="%.0f", padding=4)
    axes.invert_yaxis()
    axes.set(xlabel="Useful TFLOP/s on one H200")


def draw_timeline(axes: Axes) -> None:
    spans = json.loads((RESULTS / "7b-timeline.json").read_text())
    for row, lane in enumerate(_LANES):
        bars = [(start / 1e3, (stop - start) / 1e3) for start, stop in spans[lane]]
        axes.broken_barh(bars, (row - 0.35, 0.7), color=f"C{(row + 2) % 3}", linewidth=0)
    axes.set_yticks(range(len(_LANES)), _LANES.values())
    axes.set(xlabel="Seconds into one step of the 7B shape, within 24 GB")


if __name__ == "__main__":
    for name, draw, height in (("speed", draw_speed, 2.9), ("timeline", draw_timeline, 1.9)):
        figure = Figure(figsize=(9, height), layout="constrained")
        draw(axes := figure.subplots())
        axes.spines[["top", "right"]].set_visible(False)
        figure.savefig(DOCS / f"{name}.png", dpi=110)
