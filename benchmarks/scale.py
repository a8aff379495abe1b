"""Depth, long rows, very large layers and the disk tier: `python -m benchmarks.scale TABLE`.

`--tiny` tries a table on a CPU.
"""

import argparse
import dataclasses
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from transformers import PreTrainedConfig

from benchmarks.disk import disk_bandwidth
from benchmarks.record import Figures, Results, in_fresh_process
from benchmarks.rig import DEVICE, ROW, Rig, even_rows
from benchmarks.speed import LARGE_STEP, SMALL_STEP
from benchmarks.timeline import profile_step
from megatune_engine.models.skeleton import build_skeleton
from megatune_engine.planning.plan import Plan
from megatune_engine.planning.planner import Planner
from megatune_engine.planning.training_memory import TrainingMemory
from megatune_engine.planning.workload import Workload
from megatune_engine.system.machine import Machine
from testkit.shapes import shape, training_flops

_SMALL_CARD = 14 * 10**9  # or else the planner would fill a larger one with cached layers
_LARGE_MACHINE = Machine("H200", gpu_bytes=141 * 10**9, host_bytes=1500 * 10**9, disk_bytes=10**13, cores=16)
_TRIED_DEPTHS = (2, 4)
_in_fresh_process = partial(in_fresh_process, preload=["benchmarks.rig"])


@dataclasses.dataclass(frozen=True)
class Size:
    tiny: bool

    def shape(self, name: str, layers: int | None = None) -> PreTrainedConfig:
        return shape("tiny" if self.tiny else name, layers)

    def tokens(self, count: int) -> int:
        return count // 512 if self.tiny else count


def depth(results: Results, size: Size) -> None:
    for layers in (28, 180):
        results.add(f"{layers} layers", _in_fresh_process(_at_depth, size, layers))


def _at_depth(size: Size, layers: int) -> Figures:
    rig = Rig(size.shape("1.5b", layers), "compact")
    return rig.measure_even(size.tokens(LARGE_STEP), timed=2, gpu_bytes=_SMALL_CARD)


def long_row(results: Results, size: Size) -> None:
    """The timed step has the profiler on, which costs little when kernels are so long, and saves a step."""
    rig, length = Rig(size.shape("7b"), "compact"), size.tokens(2**17)
    rig.prepare(length, longest_row=length)
    first, last = (even_rows(rig.config, length, length, seed) for seed in range(2))
    rig.step(first)
    figures: Figures = {}

    def timed_step() -> None:
        figures.update(rig.measure([last], warm_up=0))

    if DEVICE.type == "cuda":
        figures["profile"] = profile_step(timed_step)[0]
    else:
        timed_step()
    results.add(f"one row of {length:,} tokens", figures)


def longest_row(results: Results, size: Size) -> None:
    """One cold step, since it takes minutes. The state goes to disk if spilled activations leave it no room."""
    config, length = size.shape("7b"), size.tokens(2**19)
    workload = Workload(tokens_per_step=length, longest_row=length, steps=10**6, resumable=False)
    planner = Planner(build_skeleton(config, torch.bfloat16), workload, Machine.detect())
    on_disk = bool(planner.shortfalls(planner.plan_for("compact", on_disk=False)))
    with tempfile.TemporaryDirectory(dir=".") as name:
        rig = Rig(config, "compact", state_folder=Path(name) if on_disk else None)
        rig.prepare(length, longest_row=length)
        figures = rig.measure([even_rows(config, length, length)], warm_up=0)
    results.add(f"one row of {length:,} tokens", figures | {"state_on_disk": on_disk, "loss": rig.losses[0]})


def large_layers(results: Results, size: Size, name: str) -> None:
    """A step's time is linear in depth, so two depths under the whole model's plan give a projection."""
    config, tokens = size.shape(name), size.tokens(LARGE_STEP)
    skeleton = build_skeleton(config, torch.bfloat16)
    workload = Workload(tokens_per_step=tokens, longest_row=ROW, steps=10**6)
    plan = Planner(skeleton, workload, _LARGE_MACHINE).plan()
    seconds = []
    for layers in _TRIED_DEPTHS:
        results.add(f"{layers} layers", figures := _in_fresh_process(_under_plan, size, name, layers, plan))
        seconds.append(statistics.mean(figures["step_seconds"]))
    line = statistics.linear_regression(_TRIED_DEPTHS, seconds)
    whole = line.intercept + line.slope * config.num_hidden_layers
    projection = {
        "parameters": skeleton.parameters,
        "optimizer_state": plan.layout,
        "step_seconds": round(whole, 1),
        "tflops": round(training_flops(skeleton, even_rows(config, tokens)) / whole / 1e12, 1),
        "planned_gpu_gb": round(sum(plan.gpu.values()) / 1e9, 1),
        "planned_host_gb": round(sum(plan.host.values()) / 1e9, 1),
    }
    results.add(f"{config.num_hidden_layers} layers, projected", projection)


def _under_plan(size: Size, name: str, layers: int, plan: Plan) -> Figures:
    """Nothing is cached or kept, which only a few of the whole model's layers could be."""
    rig = Rig(size.shape(name, layers), plan.layout)
    step = dataclasses.replace(plan.step, cached_units=0, layers_keeping_projections=0, activation_bytes=0)
    rig.replan(dataclasses.replace(plan, step=step))
    return rig.measure([even_rows(rig.config, size.tokens(LARGE_STEP), seed=n) for n in range(4)])


def disk_tier(results: Results, size: Size) -> None:
    """Each step reads and writes all of the state once. The disk is that of the current folder."""
    with tempfile.TemporaryDirectory(dir=".") as name:
        disk = disk_bandwidth(Path(name))
        rig = Rig(size.shape("3b"), state_folder=Path(name), compiled=False)
        figures = rig.measure_even(size.tokens(SMALL_STEP), timed=1, cache=False)
    state = TrainingMemory(rig.skeleton).store_bytes("full")["optimizer state"]
    figures |= {
        "state_gb": round(state / 1e9, 1),
        "disk_gb_a_second": {way: round(rate / 1e9, 2) for way, rate in disk._asdict().items()},
        "share_of_disk": round(sum(state / rate for rate in disk) / figures["step_seconds"][0], 2),
    }
    results.add("state on disk", figures)


TABLES: dict[str, Callable[[Results, Size], None]] = {
    "depth": depth,
    "131k": long_row,
    "524k": longest_row,
    "72b": partial(large_layers, name="72b"),
    "120b": partial(large_layers, name="120b"),
    "disk": disk_tier,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=TABLES)
    parser.add_argument("--tiny", action="store_true")
    arguments = parser.parse_args()
    TABLES[arguments.table](Results(arguments.table + "-tiny" * arguments.tiny), Size(arguments.tiny))
