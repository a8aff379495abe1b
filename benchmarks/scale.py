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

from benchmarks.disk import disk_bandwidth, faster
from benchmarks.record import Figures, Results, in_fresh_process
from benchmarks.rig import DEVICE, ROW, Rig, even_rows
from benchmarks.speed import LARGE_STEP, SMALL_STEP
from benchmarks.timeline import LayerClock, profile_step
from megatune_engine.data.examples import Row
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
_LONGEST_ROW = 2**19
_in_fresh_process = partial(in_fresh_process, preload=["benchmarks.rig"])

Steps = list[list[Row]]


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
    """The planner fills the card with activations, so a last step spills them all to show what the depth needs."""
    rig, tokens = Rig(size.shape("1.5b", layers), "compact"), size.tokens(LARGE_STEP)
    figures = rig.measure_even(tokens, timed=2, gpu_bytes=_SMALL_CARD)
    rows = even_rows(rig.config, tokens)
    if DEVICE.type == "cuda":
        figures["profile"] = profile_step(lambda: rig.step(rows))[0]
    rig.replan(_keeping_nothing(rig.plan))
    return figures | {"gpu_gb_with_every_activation_spilled": rig.measure([rows], warm_up=0)["gpu_gb"]}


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
    """A shorter row warms up the compiler, and leaves an update for the timed step to wait for.

    The timed step still pins the memory that its activations spill to.
    """
    config, length = size.shape("7b"), size.tokens(_LONGEST_ROW)
    on_disk = _plan_for_one_row(config, length).state_on_disk
    with tempfile.TemporaryDirectory(dir=".") as name:
        rig = Rig(config, "compact", state_folder=Path(name) if on_disk else None)
        rig.prepare(length, longest_row=length)
        rig.step(even_rows(config, length // 16, length))
        rig.on_layer = (clock := LayerClock()).mark
        figures = rig.measure([even_rows(config, length, length)], warm_up=0) | clock.seconds()
    results.add(f"one row of {length:,} tokens", figures | {"state_on_disk": on_disk})


def longest_row_projected(results: Results, size: Size) -> None:
    """A shorter row warms up the compiler. The timed step still pins the memory that its activations spill to."""
    config, length = size.shape("7b"), size.tokens(_LONGEST_ROW)
    steps = [even_rows(config, tokens, tokens) for tokens in (length // 16, length)]
    plan = _in_fresh_process(_plan_for_one_row, config, length)  # which leaves no CUDA context here
    _project(results, size, "7b", plan, steps, warm_up=1)


def _plan_for_one_row(config: PreTrainedConfig, length: int) -> Plan:
    """The state goes to disk if spilled activations leave it no room in RAM."""
    workload = Workload(
        tokens_per_step=length, longest_row=length, steps=10**6, layout="compact", resumable=False
    )
    return Planner(build_skeleton(config, torch.bfloat16), workload, Machine.detect()).plan()


def large_layers(results: Results, size: Size, name: str) -> None:
    config, tokens = size.shape(name), size.tokens(LARGE_STEP)
    workload = Workload(tokens_per_step=tokens, longest_row=ROW, steps=10**6)
    plan = Planner(build_skeleton(config, torch.bfloat16), workload, _LARGE_MACHINE).plan()
    _project(results, size, name, plan, [even_rows(config, tokens, seed=n) for n in range(4)], warm_up=2)


def _project(results: Results, size: Size, name: str, plan: Plan, steps: Steps, warm_up: int) -> None:
    """A step's time is linear in depth, so two depths under the whole model's plan give a projection."""
    config, seconds = size.shape(name), []
    for layers in _TRIED_DEPTHS:
        figures = _in_fresh_process(_under_plan, size.shape(name, layers), plan, steps, warm_up)
        results.add(f"{layers} layers", figures)
        seconds.append(statistics.mean(figures["step_seconds"]))
    line = statistics.linear_regression(_TRIED_DEPTHS, seconds)
    whole = line.intercept + line.slope * config.num_hidden_layers
    skeleton = build_skeleton(config, torch.bfloat16)
    projection = {
        "parameters": skeleton.parameters,
        "optimizer_state": plan.layout,
        "step_seconds": round(whole, 1),
        "tflops": round(training_flops(skeleton, steps[-1]) / whole / 1e12, 1),
        "planned_gpu_gb": round(sum(plan.gpu.values()) / 1e9, 1),
        "planned_host_gb": round(sum(plan.host.values()) / 1e9, 1),
    }
    results.add(f"{config.num_hidden_layers} layers, projected", projection)


def _under_plan(config: PreTrainedConfig, plan: Plan, steps: Steps, warm_up: int) -> Figures:
    """Nothing is cached or kept, which only a few of the whole model's layers could be."""
    rig = Rig(config, plan.layout)
    rig.replan(_keeping_nothing(plan))
    return rig.measure(steps, warm_up)


def _keeping_nothing(plan: Plan) -> Plan:
    step = dataclasses.replace(
        plan.step, cached_units=0, layers_keeping_projections=0, activation_bytes=0, attention_bytes=0
    )
    return dataclasses.replace(plan, step=step)


def disk_tier(results: Results, size: Size) -> None:
    """Each step reads and writes all of the state once. The disk is that of the current folder."""
    with tempfile.TemporaryDirectory(dir=".") as name:
        probes = [disk_bandwidth(Path(name))]
        rig = Rig(size.shape("3b"), state_folder=Path(name), compiled=False)
        figures = rig.measure_even(size.tokens(SMALL_STEP), timed=1, cache=False)
        rig.engine.close()  # or else the last update would slow the probe
        probes.append(disk_bandwidth(Path(name)))
    state = TrainingMemory(rig.skeleton).store_bytes("full")["optimizer state"]
    figures |= {
        "state_gb": round(state / 1e9, 1),
        "disk_gb_a_second": [probe.in_gb for probe in probes],
        "share_of_disk": round(sum(state / rate for rate in faster(*probes)) / figures["step_seconds"][0], 2),
    }
    results.add("state on disk", figures)


TABLES: dict[str, Callable[[Results, Size], None]] = {
    "depth": depth,
    "131k": long_row,
    "524k": longest_row,
    "524k-projected": longest_row_projected,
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
