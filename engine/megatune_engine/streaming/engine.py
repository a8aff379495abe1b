"""The engine: a host store, the streams that feed the GPU from it, and the optimizer that updates it."""

import gc
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self, TypeVar

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from megatune_engine.data.examples import Row
from megatune_engine.layers.batches import make_micro_batches, rotary_divide
from megatune_engine.models.skeleton import Skeleton
from megatune_engine.optimizer.overlapped import Optimizer
from megatune_engine.reports import Phase, Progress, Reporter
from megatune_engine.store.device_cache import DeviceCache
from megatune_engine.store.host_store import FrozenWeights, HostStore
from megatune_engine.streaming.activations import Activations
from megatune_engine.streaming.gradient_drain import GradientDrain
from megatune_engine.streaming.objectives import Objective
from megatune_engine.streaming.plan import StepPlan
from megatune_engine.streaming.self_check import check_streaming
from megatune_engine.streaming.step import Step
from megatune_engine.streaming.weight_feed import WeightFeed
from megatune_engine.system.compiler import Compiler
from megatune_engine.system.streams import Streams

Result = TypeVar("Result")

_FASTEST_FIRST = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]


@dataclass(frozen=True)
class StepResult:
    loss: float  # before the update, and without the routers' loss
    scores: Tensor
    grad_norm: float  # before clipping
    router_loss: float | None

    @property
    def applied(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.grad_norm)


class Engine:
    """`shrink` gives the plan to go on with after the GPU runs out of memory, or raises."""

    def __init__(
        self,
        skeleton: Skeleton,
        store: HostStore,
        streams: Streams,
        plan: StepPlan,
        *,
        seed: int = 0,
        report: Reporter = lambda report: None,
        shrink: Callable[[StepPlan], StepPlan] | None = None,
    ) -> None:
        self.store, self.streams, self.plan, self.device = store, streams, plan, streams.device
        self.optimizer = Optimizer(store, self.device, seed)
        self._report, self._shrink = report, shrink
        self._compiler = Compiler(plan.compiled, report)
        self._kept = Activations(streams, plan.activation_bytes)
        self._cache: DeviceCache | None = None
        for arrays in store.arrays.values():
            streams.pin(arrays.weight)
            if arrays.gradient is not None:
                streams.pin(arrays.gradient)
        widened = WeightFeed(store, DeviceCache(store, 0, streams), self.optimizer, streams, widen=True)
        self._verdict = check_streaming(skeleton, widened, report)

    def step(
        self,
        rows: Sequence[Row],
        objective: Objective,
        *,
        learning_rate: float,
        weight_decay: float = 0.0,
        max_grad_norm: float = 0.0,
        dropout_seed: int | None = None,
    ) -> StepResult:
        """One update, unless the loss or a gradient is not finite. It returns while the host is still updating."""

        def find_gradients() -> StepResult:
            drain = GradientDrain(self.store, self._filled_cache(), self.streams, self._compiler)
            outcome = self._begin(rows, "training", objective.temperature, dropout_seed).train(
                objective, drain
            )
            norm = drain.take_norm()
            self.streams.drain()
            router_loss = None if outcome.router_loss is None else outcome.router_loss.item()
            return StepResult(outcome.loss.item(), outcome.scores.cpu(), norm.item(), router_loss)

        result = self._within_memory(find_gradients)
        if result.applied:
            scale = min(1.0, max_grad_norm / (result.grad_norm + 1e-6)) if max_grad_norm else 1.0
            self.optimizer.step(self._filled_cache(), self._compiler, learning_rate, weight_decay, scale)
        return result

    def score(
        self, rows: Sequence[Row], *, temperature: float = 1.0, snapshot: FrozenWeights | None = None
    ) -> Tensor:
        """The rows' scores on the CPU, under today's weights or under those of a `snapshot`."""
        return self._within_memory(
            lambda: self._begin(rows, "validating", temperature, None, snapshot).score().cpu()
        )

    def snapshot(self) -> FrozenWeights:
        self.settle()
        snapshot = self.store.snapshot()
        for weights in snapshot.values():
            self.streams.pin(weights)
        return snapshot

    def settle(self) -> None:
        """The one barrier: afterwards the store is whole and up to date, and may be read."""
        self.optimizer.wait()
        if self._cache:
            self._cache.write_back()

    def release(self) -> None:
        """Settle, and leave the GPU to others. The store may be written too, until the next step."""
        self.settle()
        self._cache = None
        if self.device.type == "cuda":
            gc.collect()
            torch.cuda.empty_cache()

    def follow(self, plan: StepPlan) -> None:
        self.release()
        self._compiler.enabled &= plan.compiled
        self.plan, self._kept.budget = plan, plan.activation_bytes

    def close(self) -> None:
        """The store is left as of the last `settle`, or later."""
        self.optimizer.close()
        self.streams.close()
        self._cache = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _begin(
        self,
        rows: Sequence[Row],
        phase: Phase,
        temperature: float,
        dropout_seed: int | None,
        snapshot: FrozenWeights | None = None,
    ) -> Step:
        head, plan, visits = self._verdict.head, self.plan, itertools.count(1)
        batches = make_micro_batches(
            rows,
            capacity=plan.micro_batch_tokens,
            packing=self._verdict.packing,
            last_token_only=head.kind == "scalar",
            device=self.device,
            divide=rotary_divide(head.skeleton.model.config),
        )
        feed = WeightFeed(self.store, self._filled_cache(), self.optimizer, self.streams, snapshot or {})
        return Step(
            *(batches, head, feed, self._kept, self._compiler, plan, temperature, dropout_seed),
            on_layer=lambda: self._report(Progress(phase, next(visits), unit="layers")),
        )

    def _filled_cache(self) -> DeviceCache:
        if self._cache is None:
            self.optimizer.wait()
            self._cache = DeviceCache(self.store, self.plan.cached_units, self.streams)
        return self._cache

    def _within_memory(self, work: Callable[[], Result]) -> Result:
        """`work` changes no weight, so it can simply be done again."""
        while True:
            compiling = self._compiler.enabled
            try:
                with sdpa_kernel(_FASTEST_FIRST, set_priority=True):
                    result = work()
                if self._compiler.enabled == compiling:
                    return result
                continue  # giving up on the compiler halfway through a layer has shifted its dropout
            except torch.OutOfMemoryError:
                if self._shrink is None:
                    raise
            finally:
                self.streams.drain()
                self._kept.clear()
            self.follow(self._shrink(self.plan))
