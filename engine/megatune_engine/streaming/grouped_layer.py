"""A layer whose experts travel in groups, so that the GPU never holds all of them.

Forward, every micro-batch first runs through the layer without its experts, which routes its tokens. Then each group
arrives once, and runs on all the tokens that chose it. Most layers only add the experts' output to their own, and are
then done. Any other runs again, with that output in place.

Backward is the same, with gradients: the groups turn the gradient of their output into gradients of their inputs, which
then enter the layer's ordinary recomputation.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch
from torch import Tensor

from megatune_engine.layers.expert_groups import Dispatch, Routed, in_groups
from megatune_engine.layers.templates import LayerOutputs, LayerTemplate, OutputGradients
from megatune_engine.store.units import Weights, trained_weights
from megatune_engine.streaming.micro_batch_state import MicroBatchState
from megatune_engine.streaming.plan import StepPlan
from megatune_engine.system.compiler import Compiler

Group = tuple[int, ...]
# Takes a group, its weights' gradients from some of its tokens, and whether those were its last tokens.
# The gradients are empty if no token chose the group.
OnGradients = Callable[[Group, dict[str, Tensor], bool], None]


@dataclass(frozen=True)
class GroupedLayer:
    template: LayerTemplate
    layer: int
    weights: Weights  # all but the experts'
    plan: StepPlan
    compiler: Compiler
    stream: Callable[[Sequence[Group]], Iterator[Weights]]
    running: Callable[[MicroBatchState], AbstractContextManager[Compiler]]

    @torch.no_grad()
    def forward(self, states: Sequence[MicroBatchState]) -> Iterator[LayerOutputs]:
        """Yields the layer's outputs for each micro-batch, in turn."""
        arrivals, adds = self.stream(self._groups), self.template.output_spec.adds_experts
        tokens, unfinished = _Tokens(states), []
        for state in states:
            found = self._run(state, None)
            tokens.put(state, found.routed)
            if adds:
                hidden, *others = found.outputs
                tokens.add(state, hidden)
                unfinished.append((hidden.shape, hidden.dtype, found._replace(outputs=others, routed=None)))
        self._run_groups(tokens, arrivals)
        for state in states:
            if adds:
                shape, dtype, found = unfinished.pop(0)
                yield found._replace(outputs=[tokens.total_of(state, dtype).view(shape), *found.outputs])
            else:
                yield self._run(state, tokens.total_of(state))

    def backward(
        self,
        states: Sequence[MicroBatchState],
        gradients: Iterable[OutputGradients],
        on_gradients: OnGradients,
    ) -> Iterator[tuple[Tensor, OutputGradients]]:
        """Goes back through the experts. Then yields what each micro-batch's recomputation of the rest needs: the
        experts' output, and its `gradients` with those of the experts' inputs.
        """
        adds = self.template.output_spec.adds_experts
        arrivals = self.stream(self._groups * (1 if adds else 2))
        tokens = _Tokens(states)
        with torch.no_grad():
            for state in states:
                tokens.put(state, self._run(state, None).routed)
            if not adds:
                self._run_groups(tokens, arrivals)
        outputs = [self._zero() if adds else tokens.total_of(state) for state in states]

        of_outputs, kept = torch.empty_like(tokens.routed.hidden), []
        for state, output, given in zip(states, outputs, gradients, strict=True):
            own = of_outputs[tokens.rows[state]]
            if adds:  # then the two gradients are one, and need not be held twice
                shared = own.view_as(given.outputs[0]).copy_(given.outputs[0])
                kept.append(given._replace(outputs=given.outputs | {0: shared}))
            else:
                own.copy_(self._gradient_of_experts_output(state, output, given))
                kept.append(given)
        of_weights = self._back_through_groups(tokens, arrivals, of_outputs, on_gradients)

        for state, output, given in zip(states, outputs, kept, strict=True):
            rows = tokens.rows[state]
            routed = (tokens.total_of(state), tokens.routed.chosen[rows].clone(), of_weights[rows].clone())
            copies = {index: state.mark_dynamic(each.clone()) for index, each in given.outputs.items()}
            yield (
                output,
                OutputGradients(copies, given.router_load, Routed(*map(state.mark_dynamic_rows, routed))),
            )

    @property
    def _groups(self) -> list[Group]:
        assert self.template.experts
        assert self.plan.expert_group
        return in_groups(range(self.template.experts.count), self.plan.expert_group)

    def _zero(self) -> Tensor:
        return torch.zeros((), device=next(iter(self.weights.values())).device)

    def _run(self, state: MicroBatchState, experts_output: Tensor | None) -> LayerOutputs:
        given = self._zero() if experts_output is None else experts_output
        call = state.call(self.layer, state.inputs(self.layer), given)
        with self.running(state) as compiler:
            return self.template.forward(compiler, self.weights, call, ())

    def _gradient_of_experts_output(
        self, state: MicroBatchState, output: Tensor, given: OutputGradients
    ) -> Tensor:
        output = output.detach().requires_grad_()
        fixed = {name: weight.detach() for name, weight in self.weights.items()}
        call = state.call(self.layer, state.inputs(self.layer), output)
        with self.running(state) as compiler:
            (gradient,) = self.template.backward(compiler, fixed, call, {}, given, [output])
        return torch.zeros_like(output) if gradient is None else gradient

    def _dispatch(self, tokens: "_Tokens") -> tuple[Dispatch, int]:
        assert self.template.experts
        assert self.plan.expert_group
        chosen = tokens.routed.chosen
        dispatch = Dispatch(chosen, self.template.experts.count, self.plan.expert_group)
        return dispatch, self.plan.copies_at_once(chosen.shape[1])

    def _run_groups(self, tokens: "_Tokens", arrivals: Iterator[Weights]) -> None:
        assert self.template.experts
        dispatch, most = self._dispatch(tokens)
        for group in dispatch.groups:
            weights = next(arrivals)
            for copies in dispatch.copies(group, most):
                outputs = self.template.experts.forward(self.compiler, weights, copies.of(tokens.routed))
                copies.add_to(tokens.total, outputs)
                del outputs  # before the next piece's are made

    def _back_through_groups(
        self, tokens: "_Tokens", arrivals: Iterator[Weights], of_outputs: Tensor, on_gradients: OnGradients
    ) -> Tensor:
        """Leaves the gradient of the tokens in their `total`, and returns that of their routing weights."""
        assert self.template.experts
        dispatch, most = self._dispatch(tokens)
        of_weights = torch.empty_like(tokens.routed.weights)
        tokens.total.zero_()
        for group in dispatch.groups:
            weights, pieces = next(arrivals), list(dispatch.copies(group, most))
            trained = trained_weights(weights)
            for copies in pieces:
                routed, gradient = copies.of(tokens.routed), of_outputs.index_select(0, copies.tokens)
                wanted = [routed.hidden.requires_grad_(), routed.weights.requires_grad_(), *trained.values()]
                found = list(self.template.experts.backward(self.compiler, weights, routed, gradient, wanted))
                copies.add_to(tokens.total, found.pop(0))
                of_weights.view(-1)[copies.places] = found.pop(0)[:, 0]
                on_gradients(group, {name: found.pop(0) for name in trained}, copies is pieces[-1])
            if not pieces:
                on_gradients(group, {}, True)
            trained.clear()
        return of_weights


class _Tokens:
    """The routed tokens of several micro-batches, end to end, and an fp32 sum for each token."""

    routed: Routed
    total: Tensor

    def __init__(self, states: Sequence[MicroBatchState]) -> None:
        self.rows, self._count = {}, 0
        for state in states:
            self.rows[state] = slice(self._count, self._count + state.batch.tokens.numel())
            self._count = self.rows[state].stop

    def put(self, state: MicroBatchState, routed: Routed | None) -> None:
        assert routed
        if not self.rows[state].start:
            self.routed = Routed(*(part.new_empty((self._count, part.shape[1])) for part in routed))
            self.total = torch.zeros_like(self.routed.hidden, dtype=torch.float32)
        for whole, part in zip(self.routed, routed, strict=True):
            whole[self.rows[state]] = part

    def add(self, state: MicroBatchState, hidden: Tensor) -> None:
        self.total[self.rows[state]] += hidden.reshape(-1, hidden.shape[-1])

    def total_of(self, state: MicroBatchState, dtype: torch.dtype | None = None) -> Tensor:
        return self.total[self.rows[state]].to(dtype or self.routed.hidden.dtype, copy=True)
