"""Before any training: find the fastest way to stream this model that reproduces its own forward pass.

It runs on the real weights, widened to fp32 so that rounding cannot hide a fault.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from megatune_engine.data.examples import Row
from megatune_engine.errors import ModelError
from megatune_engine.models.skeleton import Skeleton
from megatune_engine.reports import Message, Reporter
from megatune_engine.streaming import attention
from megatune_engine.streaming.activations import Activations
from megatune_engine.streaming.batches import make_micro_batches
from megatune_engine.streaming.compiler import Compiler
from megatune_engine.streaming.head import Head
from megatune_engine.streaming.reference import Observed, observe
from megatune_engine.streaming.routers import Routing
from megatune_engine.streaming.shell import Shell, working_copy
from megatune_engine.streaming.step import Step
from megatune_engine.streaming.weight_feed import WeightFeed

# The two rows share a micro-batch, packed or padded, and a copy of the second makes another micro-batch.
_LENGTHS, _CAPACITY = (11, 8), 22
_TOLERANCE = 2e-3  # on a log-probability. Rounding in fp32 is far below it, and a real fault far above
_ROUNDING = 5e-5


@dataclass(frozen=True)
class Verdict:
    head: Head
    packing: bool


def check_streaming(skeleton: Skeleton, feed: WeightFeed, report: Reporter) -> Verdict:
    try:
        return _Check(skeleton, feed, report).run()
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:
        name = type(skeleton.model).__name__
        raise ModelError(
            f"{name} cannot be trained layer by layer: {_cause(failure)}.", param="model"
        ) from failure
    finally:
        feed.streams.drain()


class _Check:
    def __init__(self, skeleton: Skeleton, feed: WeightFeed, report: Reporter) -> None:
        self._skeleton, self._feed, self._report = skeleton, feed, report
        vocabulary = skeleton.model.config.get_text_config().vocab_size
        draw = np.random.default_rng(0).integers  # from the middle, away from special tokens
        self._rows = [
            Row(draw(vocabulary // 4, vocabulary // 2, length, np.int32), np.arange(length) > 0)
            for length in _LENGTHS
        ]
        self._routing = Routing.of(skeleton.model)
        self._observed: list[Observed] = [observe(skeleton, feed, row, self._routing) for row in self._rows]
        if not all(observed.scores.isfinite().all() for observed in self._observed):
            raise NotImplementedError("its own forward pass is not finite, so its weights may be damaged")
        if self._observed[0].router_loss is None:
            self._routing = None

    def run(self) -> Verdict:
        try:
            head, noise = self._reproduce(attention.IMPLEMENTATION)
        except torch.OutOfMemoryError:
            raise
        except Exception as failure:
            head = self._with_stock_attention()
            self._warn(
                f"This model keeps its own, slower attention, and its rows are padded: {_cause(failure)}."
            )
            return Verdict(self._with_checked_routers(head), packing=False)
        leak = self._why_not_pack(head, noise)
        if leak:
            self._warn(f"Rows are sorted by length and padded, not packed: {leak}.")
        return Verdict(self._with_checked_routers(head), packing=not leak)

    def _with_stock_attention(self) -> Head:
        # Fused attention ignores a soft cap, by too little to show on a few tokens.
        capped = getattr(self._skeleton.model.config.get_text_config(), "attn_logit_softcapping", None)
        return self._reproduce("eager" if capped else None)[0]

    def _reproduce(self, implementation: str | None) -> tuple[Head, float]:
        self._implementation = implementation
        head = self._build(self._routing)
        error = self._error(head, packing=False)
        if not error <= _TOLERANCE:
            raise NotImplementedError(
                f"streamed, its log-probabilities are off by {error:.2g} (is it causal?)"
            )
        return head, error

    def _why_not_pack(self, head: Head, noise: float) -> str | None:
        try:
            with _CountingWatch([layer.module for layer in head.shell.layers], sum(_LENGTHS)) as watch:
                error = self._error(head, packing=True)
        except torch.OutOfMemoryError:
            raise
        except Exception as failure:
            return _cause(failure)
        if not error <= max(_ROUNDING, 5 * noise):
            return "in this model, one packed row would affect the next"
        if watch.counted:
            return "this model's layers count positions themselves, across rows"
        return None

    def _with_checked_routers(self, head: Head) -> Head:
        expected = self._observed[0].router_loss
        if self._routing is None or expected is None:
            return head
        step = self._step(head, self._rows[:1], packing=False)
        step.score()
        found = None if step.router_load is None else self._routing.loss(step.router_load)
        if found is not None and torch.isclose(found, expected * self._routing.coefficient, rtol=1e-3):
            return head
        self._warn("The routers' auxiliary loss is left out: this model does not define it the usual way.")
        return self._build(None)

    def _build(self, routing: Routing | None) -> Head:
        model = working_copy(self._skeleton, self._implementation, self._feed.streams.device)
        if (
            self._implementation
            and model.config.get_text_config()._attn_implementation != self._implementation
        ):
            raise NotImplementedError("its attention cannot be replaced")
        first = self._observed[0]
        return Head(first.head, self._skeleton, Shell(self._skeleton, model, first.signatures, routing))

    def _error(self, head: Head, packing: bool) -> float:
        scores = self._step(head, [*self._rows, self._rows[-1]], packing).score()
        expected = torch.cat([observed.scores for observed in (*self._observed, self._observed[-1])])
        return (scores - expected).abs().max().item()

    def _step(self, head: Head, rows: Sequence[Row], packing: bool) -> Step:
        streams = self._feed.streams
        batches = make_micro_batches(
            rows, capacity=_CAPACITY, packing=packing, last_token_only=False, device=streams.device
        )
        return Step(
            batches, head, self._feed, Activations(streams, None), Compiler(False, self._report), _CAPACITY
        )

    def _warn(self, text: str) -> None:
        self._report(Message(text, "warn"))


class _CountingWatch(TorchFunctionMode):
    """Notices a layer that numbers the tokens of a line itself, which only shows on lines of thousands."""

    def __init__(self, layers: Sequence[nn.Module], length: int) -> None:
        super().__init__()
        self._length, self._inside, self.counted = length, False, False
        self._hooks = [
            *(layer.register_forward_pre_hook(lambda *_: setattr(self, "_inside", True)) for layer in layers),
            *(layer.register_forward_hook(lambda *_: setattr(self, "_inside", False)) for layer in layers),
        ]

    def __exit__(self, *failure: Any) -> None:
        for hook in self._hooks:
            hook.remove()
        super().__exit__(*failure)

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.counted |= self._inside and func is torch.arange and len(result) == self._length
        return result


def _cause(failure: Exception) -> str:
    text = str(failure).strip().partition("\n")[0].rstrip(".")
    return text if type(failure) is NotImplementedError else f"{type(failure).__name__}: {text}"
