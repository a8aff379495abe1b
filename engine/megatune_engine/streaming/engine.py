"""The engine: a host store, the streams that feed the GPU from it, and the optimizer that updates it."""

import contextlib
import dataclasses
import gc
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from megatune_engine.checkpoints.export import Export
from megatune_engine.checkpoints.saving import save_checkpoint
from megatune_engine.checkpoints.state import ResumableState
from megatune_engine.data.examples import Row
from megatune_engine.errors import ModelError
from megatune_engine.layers.batches import make_micro_batches, rope_switch_length
from megatune_engine.models.skeleton import Skeleton
from megatune_engine.optimizer.overlapped import Optimizer
from megatune_engine.reports import Message, Phase, Progress, Reporter, SavedFile
from megatune_engine.store.decoding import WeightDecoder
from megatune_engine.store.device_cache import DeviceCache
from megatune_engine.store.host_store import FrozenWeights, HostStore
from megatune_engine.store.units import Block
from megatune_engine.streaming.activations import Activations
from megatune_engine.streaming.checks import kernel_check
from megatune_engine.streaming.checks.self_check import StreamingMode, check_streaming
from megatune_engine.streaming.gradient_drain import GradientDrain
from megatune_engine.streaming.objectives import Objective, Shortlist, TopK
from megatune_engine.streaming.plan import StepPlan
from megatune_engine.streaming.step import Predictions, Step, StepResult
from megatune_engine.streaming.weight_feed import Fp32Feed, WeightFeed
from megatune_engine.system.compiler import Compiler
from megatune_engine.system.streams import Streams

Result = TypeVar("Result")

_FASTEST_FIRST = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]


class Engine:
    """Between calls, the host may still be updating `store`, and the GPU may hold newer weights than it does.

    Each method waits for what it needs, so read the weights only through `lend_weights` or `save`.

    - `shrink` gives the plan to go on with after the GPU runs out of memory, or raises if there is none.
    - `without_compiler` gives the plan to go on with after compiling fails.
    - `dropout` says whether steps will have a dropout seed, so that the kernel check compiles the same graphs.
    - `cores` is the most that the host's update may use.
    """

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
        without_compiler: Callable[[StepPlan], StepPlan] = lambda plan: dataclasses.replace(
            plan, compiled=False
        ),
        dropout: bool = False,
        cores: int | None = None,
    ) -> None:
        self.store, self.plan, self.device = store, plan, streams.device
        self._streams, self._report, self._shrink = streams, report, shrink
        self._skeleton, self._without_compiler, self._dropout = skeleton, without_compiler, dropout
        self._fused = True
        self._checked_plan: StepPlan | None = None
        self._optimizer = Optimizer(store, streams, seed, report, cores)
        self._compiler = Compiler(plan.compiled, report)
        self._activations = Activations(streams, plan.activation_bytes)
        self._cache: DeviceCache | None = None
        self._feed = WeightFeed(store, streams, decoder=WeightDecoder(report))
        try:
            self._mode = self._choose_mode()
            self._within_memory(lambda: None)  # which checks the kernels
        except BaseException:
            self.close()
            raise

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

        def find_gradients() -> tuple[StepResult, dict[Block, Tensor]]:
            drain = GradientDrain(
                self.store, self._filled_cache(), self._optimizer, self._streams, self._compiler
            )
            step = self._begin(rows, "training", objective.temperature, dropout_seed)
            return step.train(objective, drain), drain.cached

        result, gradients = self._within_memory(find_gradients)
        if result.applied:
            scale = min(1.0, max_grad_norm / (result.grad_norm + 1e-6)) if max_grad_norm else 1.0
            self._optimizer.step(
                self._filled_cache(), gradients, learning_rate, weight_decay, scale, self.plan.deferred_units
            )
        return result

    def score(
        self, rows: Sequence[Row], *, temperature: float = 1.0, frozen: FrozenWeights | None = None
    ) -> Tensor:
        """The rows' scores on the CPU, under the current weights or under `frozen` ones."""
        return self.predict(rows, temperature=temperature, frozen=frozen).scores

    def predict(
        self,
        rows: Sequence[Row],
        *,
        temperature: float = 1.0,
        frozen: FrozenWeights | None = None,
        shortlist: Shortlist | TopK | None = None,
    ) -> Predictions:
        """As `score`, and also which of the tokens the model would have chosen itself, and what `shortlist` asks."""
        return self._within_memory(
            lambda: self._begin(rows, "validating", temperature, None, frozen).predict(shortlist).cpu()
        )

    def frozen_copy(self) -> FrozenWeights:
        """A copy of the current weights, which `score` can use later as a reference model."""
        self._flush()
        return self.store.frozen_copy()

    @contextlib.contextmanager
    def lend_weights(self, *, overlapped: bool = False) -> Iterator[WeightFeed]:
        """A feed of the current weights, and the whole GPU, for work between steps such as generation.

        `overlapped` does not wait for the update, unless the GPU caches units. The feed then sends each unit as soon
        as it has its new weights, and its store must not be read directly. The update keeps its buffers on the GPU.
        """
        if overlapped and not self.plan.cached_units:
            self._filled_cache()  # so that the GPU has the same room before the first step as after it
            feed = dataclasses.replace(self._feed, optimizer=self._optimizer)
        else:
            self._free_device()
            feed = self._feed
        try:
            yield feed
        finally:
            self._streams.synchronize()  # the next update must not overtake an upload

    def save(
        self, folder: Path, export: Export, progress: dict[str, Any] | None, attachments: Mapping[str, Path]
    ) -> tuple[SavedFile, ...]:
        """With the caller's `progress`, the checkpoint also holds all that `restore` needs."""
        self._flush()
        if progress is not None:
            progress = progress | {"updates": self._optimizer.steps}
        return save_checkpoint(folder, self.store, export, progress, attachments, self._report)

    def restore(self, state: ResumableState) -> dict[str, Any]:
        """Returns the `progress` that was saved."""
        self._free_device()
        state.restore(self.store, self._report)
        progress = dict(state.progress)
        self._optimizer.steps = progress.pop("updates")
        return progress

    def replan(self, plan: StepPlan) -> None:
        self._free_device()
        self._compiler.enabled &= plan.compiled
        self.plan, self._activations.budget = plan, plan.activation_bytes

    def close(self) -> None:
        """Unpins the host's memory. Updates that only the GPU holds are dropped."""
        self._optimizer.close()
        self._streams.close()
        self._cache = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _choose_mode(self) -> StreamingMode:
        feed = Fp32Feed(self.store, self._streams, decoder=self._feed.decoder)
        return check_streaming(self._skeleton, feed, self.plan, self._report, fused=self._fused)

    def _check_kernels(self) -> None:
        """Once for each plan. On a mismatch, stop compiling. If it stays, drop the fused kernels, and then fail."""
        if self._checked_plan == self.plan or not kernel_check.applies_to(self.device):
            return
        mismatch = kernel_check.find_mismatch(
            self._mode, self._feed, self.plan, self._compiler, dropout=self._dropout
        )
        if mismatch is None:
            self._checked_plan = self.plan
        elif self.plan.compiled:
            if self._compiler.enabled:  # or else it has just failed, and has said so
                self._compiler.give_up(f"{mismatch}.")
        elif self._fused:
            text = "The fused kernels failed their check, so the job goes on without them and much slower"
            self._report(Message(f"{text}: {mismatch}.", "warn"))
            self._fused = False
            self._mode = self._choose_mode()
            self._check_kernels()
        else:
            name = type(self._skeleton.model).__name__
            raise ModelError(
                f"{name} cannot be trained on this GPU, even without fused kernels: {mismatch}.",
                param="model",
            )

    def _begin(
        self,
        rows: Sequence[Row],
        phase: Phase,
        temperature: float,
        dropout_seed: int | None,
        frozen: FrozenWeights | None = None,
    ) -> Step:
        head, plan, visits = self._mode.head, self.plan, itertools.count(1)
        batches = make_micro_batches(
            rows,
            capacity=plan.micro_batch_tokens,
            packing=self._mode.packing,
            last_token_only=head.kind == "scalar",
            device=self.device,
            rope_switch=rope_switch_length(head.skeleton.model.config),
        )
        cached = {block: arrays.weight for block, arrays in self._filled_cache().arrays.items()}
        return Step(
            batches=batches,
            head=head,
            feed=dataclasses.replace(
                self._feed, optimizer=self._optimizer, resident=cached, frozen=frozen or {}
            ),
            activations=self._activations,
            compiler=self._compiler,
            plan=plan,
            temperature=temperature,
            dropout_seed=dropout_seed,
            on_layer=lambda: self._report(Progress(phase, next(visits), unit="layers")),
        )

    def _flush(self) -> None:
        """Finish the update and copy the GPU's cached weights back, so that the store may be read."""
        self._optimizer.wait()
        if self._cache:
            self._cache.write_back()

    def _free_device(self) -> None:
        """Flush, and empty the GPU. The store may then be written too, since no other copy exists."""
        self._flush()
        self._optimizer.leave_gpu()
        self._cache = None
        if self.device.type == "cuda":
            gc.collect()
            torch.cuda.empty_cache()

    def _filled_cache(self) -> DeviceCache:
        if self._cache is None:
            self._optimizer.wait()
            units = self.plan.cached(self.store.units)
            cache = DeviceCache(self.store, units, self._streams, fresh=not self._optimizer.steps)
            self._optimizer.share_with_gpu(cache, self.plan.update_window)
            self._cache = cache
        return self._cache

    def _within_memory(self, work: Callable[[], Result]) -> Result:
        """Do `work`, and do it again under a smaller plan if the GPU runs out of memory. It must change no weight."""
        while True:
            if self.plan.compiled and not self._compiler.enabled:
                self.replan(self._without_compiler(self.plan))
            try:
                with sdpa_kernel(_FASTEST_FIRST, set_priority=True):
                    self._check_kernels()
                    if self._compiler.enabled != self.plan.compiled:
                        continue
                    result = work()
                if self._compiler.enabled == self.plan.compiled:
                    return result
                continue  # giving up on the compiler halfway through a layer has shifted its dropout
            except torch.OutOfMemoryError:
                if self._shrink is None:
                    raise
            finally:
                self._streams.synchronize()
                self._activations.clear()
            self.replan(self._shrink(self.plan))
