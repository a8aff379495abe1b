"""Before any training: find the fastest way to stream this model that reproduces its own forward pass.

The ways are, in order: our attention on packed rows, our attention on padded rows, and the model's own
attention on padded rows. If none does, the model is refused. It all runs on the real weights, widened to fp32
so that rounding cannot hide a fault. The kernels that only run in bf16 are left to `kernel_check`.
It holds one unit at a time, and experts travel as the job's plan says.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from megatune_engine.data.examples import Row
from megatune_engine.errors import ModelError
from megatune_engine.layers import attention
from megatune_engine.layers.batches import make_micro_batches
from megatune_engine.layers.masks import AttentionSpan, RowMask
from megatune_engine.layers.outer_model import OuterModel, working_copy
from megatune_engine.layers.routers import Routing
from megatune_engine.models.skeleton import Skeleton
from megatune_engine.reports import Message, Reporter
from megatune_engine.streaming.activations import Activations
from megatune_engine.streaming.checks.reference import ReferenceOutput, run_reference
from megatune_engine.streaming.head import Head
from megatune_engine.streaming.plan import StepPlan
from megatune_engine.streaming.step import Step
from megatune_engine.streaming.weight_feed import Fp32Feed
from megatune_engine.system.compiler import UNCOMPILED
from megatune_engine.system.failures import first_line

# The two rows share a micro-batch, packed or padded, and a copy of the second makes another micro-batch.
_LENGTHS, _CAPACITY = (11, 8), 22
_TOLERANCE = 2e-3  # on a log-probability. Rounding in fp32 is far below it, and a real fault far above
_ROUNDING = 5e-5
# Rounding can tip a router's choice between two experts, so only what fails on the rows of every seed is a fault.
_SEEDS = (0, 1)


@dataclass(frozen=True)
class StreamingMode:
    head: Head
    packing: bool
    plain: OuterModel  # the same model on plain attention, and on transformers' own code for all the rest


def check_streaming(
    skeleton: Skeleton, feed: Fp32Feed, plan: StepPlan, report: Reporter, *, fused: bool
) -> StreamingMode:
    """Without `fused`, it chooses only among ways that use no fused kernel."""
    try:
        return _decide(_Check(skeleton, feed, plan), lambda text: report(Message(text, "warn")), fused)
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:
        name = type(skeleton.model).__name__
        raise ModelError(
            f"{name} cannot be trained layer by layer: {cause_of(failure)}.", param="model"
        ) from failure
    finally:
        feed.streams.synchronize()


def random_rows(lengths: Sequence[int], vocabulary: int, seed: int) -> list[Row]:
    """Their tokens are from the second quarter of the vocabulary, away from the special ones at either end."""
    draw = np.random.default_rng(seed).integers
    low, high = vocabulary // 4, vocabulary // 2
    return [Row(draw(low, high, length, np.int32), np.arange(length) > 0) for length in lengths]


def _decide(check: "_Check", warn: Callable[[str], None], fused: bool) -> StreamingMode:
    plain = attention.PLAIN
    implementation: str | None = attention.FUSED if fused else plain
    if failure := _failure_of(check.require_same_scores, implementation):
        plain = "eager"
        implementation = check.own_attention if fused else plain
        check.require_same_scores(implementation)
        warn(f"This model keeps its own, slower attention, and its rows are padded: {failure}.")
    elif failure := _failure_of(check.require_separate_rows, implementation):
        warn(f"Rows are sorted by length and padded, not packed: {failure}.")

    balanced = check.has_router_loss
    if balanced and (cause := _failure_of(check.require_same_router_loss, implementation)):
        warn(f"The routers' auxiliary loss is left out: {cause}.")
        balanced = False
    return StreamingMode(
        check.head(implementation, balanced), not failure, check.head(plain, False).outer_model
    )


class _Check:
    """Each `require_` method raises, with the cause, unless streaming gives what the model itself gives."""

    def __init__(self, skeleton: Skeleton, feed: Fp32Feed, plan: StepPlan) -> None:
        self._skeleton, self._feed = skeleton, feed
        self._plan = StepPlan(expert_group=plan.expert_group)
        self._config = skeleton.model.config.get_text_config()
        self.head = functools.cache(self._build_head)
        self._reference = functools.cache(self._run_reference)
        self._error = functools.cache(self._measure_error)
        self._first = self._reference(_SEEDS[0])[0]
        self.has_router_loss = self._first.router_loss is not None
        # Fused attention ignores a soft cap, by too little to show on a few tokens.
        self.own_attention = "eager" if getattr(self._config, "attn_logit_softcapping", None) else None

    def require_same_scores(self, implementation: str | None) -> None:
        for seed in _SEEDS:
            if (error := self._error(implementation, seed, packing=False)) <= _TOLERANCE:
                return
        raise NotImplementedError(f"streamed, its log-probabilities are off by {error:.2g} (is it causal?)")

    def require_separate_rows(self, implementation: str | None) -> None:
        def packs_as_well_as_it_pads(seed: int) -> bool:
            noise = min(self._error(implementation, seed, packing=False), _TOLERANCE)
            with detector:
                return self._error(implementation, seed, packing=True) <= max(_ROUNDING, 5 * noise)

        layers = self.head(implementation, False).outer_model.layers
        detector = _ArangeDetector([layer.module for layer in layers], sum(_LENGTHS))
        if not any(map(packs_as_well_as_it_pads, _SEEDS)):
            raise NotImplementedError("in this model, one packed row would affect the next")
        if detector.counted:
            raise NotImplementedError("this model's layers count positions themselves, across rows")

    def require_same_router_loss(self, implementation: str | None) -> None:
        head = self.head(implementation, True)
        for seed in _SEEDS:
            step = self._step(head, self._rows(seed)[:1], packing=False)
            step.predict()
            routing, expected = head.outer_model.routing, self._reference(seed)[0].router_loss
            if routing is None or step.router_load is None or expected is None:
                break
            if torch.isclose(routing.loss(step.router_load), routing.coefficient * expected, rtol=1e-3):
                return
        raise NotImplementedError("this model does not define it the usual way")

    def _rows(self, seed: int) -> list[Row]:
        return random_rows(_LENGTHS, self._config.vocab_size, seed)

    def _run_reference(self, seed: int) -> list[ReferenceOutput]:
        return [run_reference(self._skeleton, self._feed, row) for row in self._rows(seed)]

    def _build_head(self, implementation: str | None, balanced: bool) -> Head:
        model = working_copy(self._skeleton, implementation, self._feed.streams.device)
        if implementation not in (None, model.config.get_text_config()._attn_implementation):
            raise NotImplementedError("its attention cannot be replaced")
        routing = Routing.of(model, self._skeleton.router_loss_weight) if balanced else None
        outer_model = OuterModel(self._skeleton, model, self._first.output_specs, routing)
        return Head(self._first.head, self._skeleton, outer_model)

    def _measure_error(self, implementation: str | None, seed: int, *, packing: bool) -> float:
        rows, reference = self._rows(seed), self._reference(seed)
        scores = self._step(self.head(implementation, False), [*rows, rows[-1]], packing).predict().scores
        return (scores - torch.cat([each.scores for each in (*reference, reference[-1])])).abs().max().item()

    def _step(self, head: Head, rows: Sequence[Row], packing: bool) -> Step:
        streams = self._feed.streams
        batches = make_micro_batches(
            rows, capacity=_CAPACITY, packing=packing, last_token_only=False, device=streams.device
        )
        return Step(batches, head, self._feed, Activations(streams, None), UNCOMPILED, self._plan)


class _ArangeDetector(TorchFunctionMode):
    """Notices a layer that numbers the tokens of a packed batch itself. The error only shows at thousands of tokens."""

    def __init__(self, layers: Sequence[nn.Module], length: int) -> None:
        super().__init__()
        self._layers, self._length = layers, length
        self._inside = self.counted = False

    def __enter__(self) -> None:
        self._hooks = []
        for layer in self._layers:
            self._hooks.append(layer.register_forward_pre_hook(lambda *_: setattr(self, "_inside", True)))
            self._hooks.append(layer.register_forward_hook(lambda *_: setattr(self, "_inside", False)))
        super().__enter__()

    def __exit__(self, *failure: Any) -> None:
        for hook in self._hooks:
            hook.remove()
        super().__exit__(*failure)

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.counted |= self._inside and func is torch.arange and len(result) == self._length
        return result


def _failure_of(require: Callable[[str | None], None], implementation: str | None) -> str | None:
    """Why `require` fails, if it does. A model's code may raise anything when it is run in an unexpected way."""
    try:
        require(implementation)
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:
        return cause_of(failure)
    return None


def cause_of(failure: Exception) -> str:
    text = first_line(failure)
    if any(ours.__name__ in text for ours in (AttentionSpan, RowMask)):
        return "it computes with a dense mask"
    return text
