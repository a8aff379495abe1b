"""An engine on random weights, and a stopwatch for its steps."""

import dataclasses
import functools
import math
import re
import resource
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedConfig

from benchmarks.record import Figures
from megatune_engine.data.examples import Row
from megatune_engine.methods.supervised import CrossEntropy
from megatune_engine.models.base_precision import with_packing
from megatune_engine.models.packing import PackedParts, Packing, byte_values
from megatune_engine.models.skeleton import Skeleton, build_skeleton
from megatune_engine.planning.plan import Plan
from megatune_engine.planning.planner import Planner
from megatune_engine.planning.workload import Workload
from megatune_engine.reports import Message, Progress, Report
from megatune_engine.spec import Lora, StateLayout
from megatune_engine.store.host_store import HostStore
from megatune_engine.streaming.engine import Engine
from megatune_engine.system import host_memory
from megatune_engine.system.compiler import warming_up_compiler
from megatune_engine.system.machine import Machine
from megatune_engine.system.streams import compute_dtype, open_streams, use_expandable_segments
from testkit.shapes import training_flops

use_expandable_segments()  # as `train` does

# Counting GPUs does not start CUDA, so a process that has imported this module can still fork.
DEVICE = torch.device("cuda:0" if torch.cuda.device_count() else "cpu")
ROW = 2048


def even_rows(config: PreTrainedConfig, tokens: int, length: int = ROW, seed: int = 0) -> list[Row]:
    """Random tokens, all of them trained."""
    draw = np.random.default_rng(seed).integers
    length = min(length, tokens)
    return [
        Row(draw(0, config.vocab_size, length, np.int32), np.arange(length) > 0)
        for _ in range(tokens // length)
    ]


def fill_at_random(skeleton: Skeleton, store: HostStore, *, is_new_adapter: bool = False) -> None:
    """A GPU multiplies zeros faster, so only a new adapter's `lora_B` matrices are left as zeros."""
    torch.manual_seed(0)
    for arrays in store.arrays.values():
        host_memory.touch(arrays.weight)
    for name, tensor in skeleton.tensors.items():
        if tensor.packing:
            _fill_packed(tensor.packing, store.packed_parts(name))
        elif not (is_new_adapter and "lora_B" in name):
            value = torch.randn(tensor.shape, dtype=tensor.dtype, device=DEVICE) * 0.02
            store.write(name, value + 1 if "norm" in name else value)


def _fill_packed(packing: Packing, parts: PackedParts) -> None:
    """Random codes, under scales that make the weights about as large as the others."""
    values = byte_values(packing.codes, DEVICE)
    usable = values.isfinite().all(1).nonzero()[:, 0].byte()
    scale = 0.02 / values[usable.long()].square().mean().sqrt().item()
    parts.scales.fill_(127 + round(math.log2(scale)) if packing.byte_scales else scale)
    for codes in parts.codes.split(16) if parts.codes.ndim > 2 else [parts.codes]:
        codes.copy_(usable[torch.randint(len(usable), codes.shape, dtype=torch.int32, device=DEVICE)])


class Rig:
    """One model in memory, to be measured under any number of plans. The planner makes each."""

    def __init__(
        self,
        config: PreTrainedConfig,
        layout: StateLayout = "full",
        *,
        lora: Lora | None = None,
        state_folder: Path | None = None,
        compiled: bool = True,
        is_new_adapter: bool = False,
    ) -> None:
        self.config, self.layout, self.machine = config, layout, Machine.detect()
        self.skeleton = with_packing(
            build_skeleton(config, compute_dtype(on_gpu=self.machine.has_gpu), lora=lora)
        )
        self.warnings: list[str] = []
        self.on_layer: Callable[[], None] = lambda: None  # as a step queues a layer's work on a micro-batch
        self.learning_rate, self.losses = 1e-5, list[float]()
        self._on_disk = state_folder is not None
        self.compiled = compiled
        self._store = HostStore(self.skeleton, layout, state_folder)
        with warming_up_compiler(compiled):
            fill_at_random(self.skeleton, self._store, is_new_adapter=is_new_adapter)
        self.plan = self._planner(ROW, ROW, None).plan_for(layout, self._on_disk)

    @functools.cached_property
    def engine(self) -> Engine:
        """It starts under the first plan that is used, as a job's does."""
        streams = open_streams(str(DEVICE), self._note)
        return Engine(self.skeleton, self._store, streams, self.plan.step, report=self._note)

    def prepare(
        self,
        tokens: int,
        longest_row: int = ROW,
        *,
        mean_row: int | None = None,
        gpu_bytes: int | None = None,
        cache: bool = True,
    ) -> None:
        """Plan for steps of this size. `gpu_bytes` makes a smaller card of this one."""
        if "engine" in vars(self):
            self.engine.replan(self.plan.step)  # which empties the GPU
        planner = self._planner(tokens, longest_row, self.hold_to(gpu_bytes), cache, mean_row)
        self.replan(planner.plan_for(self.layout, self._on_disk))

    def hold_to(self, gpu_bytes: int | None) -> int:
        """Cap the GPU's memory at this size, CUDA's context included. Returns the bytes that are free under the cap."""
        if DEVICE.type != "cuda":
            return 0
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info()
        gpu_bytes = gpu_bytes and gpu_bytes - (total - free - torch.cuda.memory_reserved())
        torch.cuda.set_per_process_memory_fraction((gpu_bytes or total) / total)
        return gpu_bytes or self.machine.gpu_bytes

    def replan(self, plan: Plan) -> None:
        self.plan = plan
        if self.engine.plan != plan.step:  # or else it has just started under this one
            self.engine.replan(plan.step)

    def step(self, rows: Sequence[Row]) -> None:
        result = self.engine.step(
            rows, CrossEntropy(rows), learning_rate=self.learning_rate, max_grad_norm=1.0
        )
        self.losses.append(result.loss)
        if not result.applied:
            raise RuntimeError("a step was not finite, and so skipped its update")

    def measure(self, steps: Sequence[Sequence[Row]], warm_up: int = 2) -> Figures:
        measured = time_steps(self.step, self.skeleton, steps, warm_up)
        return measured | {
            "layers": self.config.num_hidden_layers,
            "parameters": self.skeleton.parameters,
            "optimizer_state": self.layout,
            "plan": dataclasses.asdict(self.plan.step),
            "planned_gpu_gb": round(sum(self.plan.gpu.values()) / 1e9, 1),
            "planned_host_gb": round(sum(self.plan.host.values()) / 1e9, 1),
            "warnings": list(self.warnings),
        }

    def measure_even(self, tokens: int, *, timed: int = 3, warm_up: int = 2, **plan: Any) -> Figures:
        self.prepare(tokens, **plan)
        return self.measure([even_rows(self.config, tokens, seed=n) for n in range(warm_up + timed)], warm_up)

    def _planner(
        self,
        tokens: int,
        longest_row: int,
        gpu_bytes: int | None,
        cache: bool = True,
        mean_row: int | None = None,
    ) -> Planner:
        workload = Workload(
            tokens_per_step=tokens,
            longest_row=longest_row,
            mean_row=mean_row,
            steps=10**6,  # enough to repay compiling
            can_compile=self.compiled,
            gpu_between_steps=0 if cache else 1,
        )
        machine = dataclasses.replace(self.machine, gpu_bytes=gpu_bytes or self.machine.gpu_bytes)
        return Planner(self.skeleton, workload, machine)

    def _note(self, report: Report) -> None:
        if isinstance(report, Message) and report.level == "warn":
            self.warnings.append(report.text)
        elif isinstance(report, Progress) and report.unit == "layers":
            self.on_layer()


def wait_for_gpu() -> None:
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    began = time.perf_counter()
    result = work()
    wait_for_gpu()
    return result, time.perf_counter() - began


def host_figures() -> Figures:
    """What tells apart two machines with the same GPU. The copy is on every core, and counts bytes read and written."""
    source, target = torch.ones(2**29), torch.ones(2**29)
    seconds = [timed(lambda: target.copy_(source))[1] for _ in range(9)]
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return {
        "cpu": model and model[1],
        "copy_gb_a_second": round(2 * source.nbytes / statistics.median(seconds) / 1e9),
    }


def time_steps(
    step: Callable[[Sequence[Row]], None], skeleton: Skeleton, steps: Sequence[Sequence[Row]], warm_up: int
) -> Figures:
    """Whole steps back to back, so that each one's time includes any wait for the last one's update."""
    seconds = []
    for number, rows in enumerate(steps):
        if number == warm_up and DEVICE.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
        began = time.perf_counter()
        step(rows)
        seconds.append(time.perf_counter() - began)
        print(f"step {number + 1} of {len(steps)}: {seconds[-1]:.2f} s", file=sys.stderr)
    timed, total = steps[warm_up:], sum(seconds[warm_up:])
    tokens = [sum(map(len, rows)) for rows in timed]
    return {
        "tokens_per_step": round(statistics.mean(tokens)),
        "tflops": round(sum(training_flops(skeleton, rows) for rows in timed) / total / 1e12, 1),
        "tokens_per_second": round(sum(tokens) / total),
        "step_seconds": [round(each, 3) for each in seconds[warm_up:]],
        "warm_up_seconds": [round(each, 1) for each in seconds[:warm_up]],
        "gpu_gb": round(torch.cuda.max_memory_allocated() / 1e9, 1),
        "peak_host_gb": round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9, 1),
    }
