"""One layer under the kernel check: its weights, and the way in which the job runs it.

In fp32, a large layer's experts would not fit the job's plan. So all of them repeat the weights of the first few. The
job's path still runs at its real size, while the plain path needs only those few, and their gradients are the sums.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from megatune_engine.layers.expert_groups import as_group
from megatune_engine.layers.templates import LayerOutputs, OutputGradients
from megatune_engine.store.units import Weights, trained_weights
from megatune_engine.streaming.checks.self_check import StreamingMode
from megatune_engine.streaming.grouped_layer import Group, GroupedLayer
from megatune_engine.streaming.micro_batch_state import MicroBatchState
from megatune_engine.streaming.plan import StepPlan
from megatune_engine.streaming.weight_feed import WeightFeed
from megatune_engine.system.compiler import Compiler

DISTINCT_EXPERTS = 3  # odd, so that a kernel which is off by a power of two meets other weights


class CheckedLayer:
    def __init__(self, layer: int, mode: StreamingMode, feed: WeightFeed, plan: StepPlan) -> None:
        self.fast, self.plain = mode.head.outer_model.layers[layer], mode.plain.layers[layer]
        self._layer, self._plan, unit = layer, plan, feed.store.units.layers[layer]
        self._is_grouped = plan.first_to_travel(unit) is not unit
        self._period = min(plan.expert_group or unit.expert_count, unit.expert_count)
        self._distinct = min(DISTINCT_EXPERTS, self._period)
        rest = _without_zeros(feed.hold(unit.without_experts))
        self._stacks = _without_zeros(feed.hold(unit.expert_group(range(self._period))))
        for stack in self._stacks.values():
            for expert in range(self._distinct, self._period):
                stack.data[expert] = stack.data[expert % self._distinct]
        self.fast_weights = rest if self._is_grouped else rest | self._stacks
        self.plain_weights = rest | self._first(self._distinct)

    @contextlib.contextmanager
    def with_few_plain_experts(self) -> Iterator[None]:
        def redirect(_module: Any, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
            hidden, chosen, weights = (*args, *kwargs.values())
            return (hidden, chosen % self._period % self._distinct, weights), {}

        with contextlib.ExitStack() as stack:
            if experts := self.plain.experts:
                stack.enter_context(as_group(experts.module, self._distinct))
                stack.enter_context(experts.module.register_forward_pre_hook(redirect, with_kwargs=True))
            yield

    @torch.no_grad()
    def forward(self, compiler: Compiler, state: MicroBatchState) -> LayerOutputs:
        if self._is_grouped:
            return next(self._grouped(compiler).forward([state]))
        keep = self.fast.projections if self._plan.layers_keeping_projections else ()
        call = state.call(self._layer, state.inputs(self._layer))
        return self.fast.forward(compiler, self.fast_weights, call, keep)

    def back_through_groups(
        self, compiler: Compiler, state: MicroBatchState, given: OutputGradients
    ) -> tuple[Weights, Tensor | None, OutputGradients]:
        """The gradients of experts that travel in groups, and then what `GroupedLayer.backward` yields."""
        if not self._is_grouped:
            return {}, None, given
        trained = trained_weights(self._first(self._distinct))
        sums = {name: torch.zeros_like(each, dtype=torch.float32) for name, each in trained.items()}

        def add(_group: Group, gradients: Weights, _last: bool) -> None:
            for name, gradient in self.folded(gradients).items():
                sums[name] += gradient

        experts_output, gradients = next(self._grouped(compiler).backward([state], [given], add))
        return sums, experts_output, gradients

    def folded(self, gradients: Weights) -> Weights:
        """The `gradients`, with those of experts that have the same weights added together."""

        def fold(stack: Tensor) -> Tensor:
            sums = (
                stack[first :: self._distinct].sum(0, dtype=torch.float32) for first in range(self._distinct)
            )
            return torch.stack(list(sums))

        return {name: fold(each) if name in self._stacks else each for name, each in gradients.items()}

    def _first(self, count: int) -> Weights:
        return {
            name: each[:count].detach().requires_grad_(each.requires_grad)
            for name, each in self._stacks.items()
        }

    def _grouped(self, compiler: Compiler) -> GroupedLayer:
        return GroupedLayer(
            self.fast,
            self._layer,
            self.fast_weights,
            self._plan,
            compiler,
            stream=lambda groups: (self._first(len(group)) for group in groups),
            running=lambda state: contextlib.nullcontext(compiler),
        )


def _without_zeros(weights: Weights) -> Weights:
    """LoRA's second factor starts at zero, which would leave the first with no gradient to compare."""
    for weight in weights.values():
        if weight.requires_grad and weight.ndim >= 2 and not weight.any():
            weight.data.normal_(std=0.01)
    return weights
