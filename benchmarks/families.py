"""Ragged rows: on recent models, from a cold start and from the compiler's cache, and on 7B in steps of three sizes."""

import os
import tempfile
import time
from dataclasses import dataclass
from typing import Any
from unittest import mock

import numpy as np
import torch

from benchmarks.record import Figures, Results, in_fresh_process
from benchmarks.rig import Rig
from benchmarks.timeline import profile_step
from megatune_engine.data.examples import Row
from megatune_engine.spec import Lora
from megatune_engine.streaming.checks import kernel_check
from testkit.shapes import RECENT_MODELS, recent_shape, shape

_WITH_LORA = ("qwen3-235b", "gpt-oss-120b")
_STEPS, _WARM_UP = 12, 2
_SPREAD = 0.6
_CARD_BYTES = 80 * 10**9


@dataclass(frozen=True)
class RaggedSteps:
    """Lengths are log-normal, and the last two thirds of each row carry loss."""

    rows: int
    mean_length: int
    tokens: int | None = None  # if given, each step's lengths are scaled to add up to it

    @property
    def longest(self) -> int:
        return 8 * self.mean_length

    @property
    def planned_tokens(self) -> int:
        """A heavy step, as a job plans for."""
        return self.tokens or round(1.1 * (self.rows - 1) * self.mean_length) + self.longest

    def draw(self, vocabulary: int) -> list[list[Row]]:
        random = np.random.default_rng(0)
        return [
            [
                Row(random.integers(0, vocabulary, length, np.int32), np.arange(length) >= length // 3)
                for length in self._lengths(random)
            ]
            for _ in range(_STEPS)
        ]

    def _lengths(self, random: np.random.Generator) -> np.ndarray:
        lengths = self.mean_length * random.lognormal(-(_SPREAD**2) / 2, _SPREAD, self.rows)
        if self.tokens:
            lengths *= self.tokens / lengths.sum()
        return lengths.clip(8, self.longest).astype(int)


_RECENT_STEPS = RaggedSteps(32, 1000)
_SEVEN_B_STEPS = {
    "7b-chat": RaggedSteps(8, 400),
    "7b-16384": RaggedSteps(16, 1000, tokens=16_384),
    "7b-65536": RaggedSteps(64, 1000, tokens=65_536),
}


def families(results: Results, layers: int | None) -> None:
    for name in filter(results.wants, RECENT_MODELS):
        with tempfile.TemporaryDirectory() as cache:
            cold = in_fresh_process(_from_cold, name, layers, cache, preload=[__name__])
            results.add(name, cold | in_fresh_process(_from_cache, name, layers, cache))
    if names := list(filter(results.wants, _SEVEN_B_STEPS)):
        rig = Rig(shape("7b", layers))
        for name in names:
            results.add(name, _within_80_gb(rig, _SEVEN_B_STEPS[name]))


def _within_80_gb(rig: Rig, ragged: RaggedSteps) -> Figures:
    rig.prepare(ragged.planned_tokens, ragged.longest, mean_row=ragged.mean_length, gpu_bytes=_CARD_BYTES)
    steps = ragged.draw(rig.config.vocab_size)
    return rig.measure(steps, _WARM_UP) | {"profile": profile_step(lambda: rig.step(steps[-1]))[0]}


def _from_cold(name: str, layers: int | None, cache: str) -> Figures:
    rig, steps, seconds = _start(name, layers, cache)
    in_compiler, graphs = _seconds_in_compiler(), _compiled_graphs()
    figures = rig.measure(steps, warm_up=0)
    return figures | {
        "start_seconds": seconds,
        "start_seconds_in": in_compiler,
        "graphs": graphs,
        "graphs_compiled_after_the_start": _compiled_graphs() - graphs,
        "profile": profile_step(lambda: rig.step(steps[-1]))[0],
    }


def _from_cache(name: str, layers: int | None, cache: str) -> Figures:
    """It goes on uncompiled, to show what compiling gains, and what the kernel check takes apart from compiling."""
    rig, steps, seconds = _start(name, layers, cache)
    figures: Figures = {"cached_start_seconds": seconds, "cached_start_seconds_in": _seconds_in_compiler()}
    find_mismatch = kernel_check.find_mismatch

    def timed(*arguments: Any, **options: Any) -> str | None:
        began = time.perf_counter()
        mismatch = find_mismatch(*arguments, **options)
        figures["kernel_check_seconds"] = round(time.perf_counter() - began, 1)
        return mismatch

    rig.compiled = False
    rig.prepare(_RECENT_STEPS.planned_tokens, _RECENT_STEPS.longest)
    with mock.patch.object(kernel_check, "find_mismatch", timed):
        figures["uncompiled"] = rig.measure(steps[:4], warm_up=1)
    return figures


def _start(name: str, layers: int | None, cache: str) -> tuple[Rig, list[list[Row]], float]:
    """The rig after two steps, the steps that are left, and the seconds since its weights were loaded."""
    os.environ.update(TORCHINDUCTOR_CACHE_DIR=cache, TRITON_CACHE_DIR=f"{cache}/triton")
    config = recent_shape(name, layers)
    rig = Rig(config, "compact", lora=Lora(rank=16) if name in _WITH_LORA else None)
    steps = _RECENT_STEPS.draw(config.vocab_size)
    began = time.perf_counter()
    rig.prepare(_RECENT_STEPS.planned_tokens, _RECENT_STEPS.longest)
    for rows in steps[:_WARM_UP]:
        rig.step(rows)
    return rig, steps[_WARM_UP:], round(time.perf_counter() - began, 1)


def _compiled_graphs() -> int:
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def _seconds_in_compiler() -> dict[str, float]:
    """Dynamo traces the Python at every start. The backend builds the kernels, or loads them from its cache."""
    timers = torch._dynamo.utils.compilation_time_metrics
    whole, backend = (
        sum(timers[name]) for name in ("_compile.compile_inner", "OutputGraph.call_user_compiler")
    )
    return {"tracing": round(whole - backend, 1), "backend": round(backend, 1)}
