"""One step, layer-major: every micro-batch passes through a layer before the next layer arrives.

So weights cross the bus twice however large the step is. The forward pass keeps only each layer's inputs, and the
backward pass recomputes the layer from them (activation checkpointing).
"""

import contextlib
import functools
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from megatune_engine.data.batching import batched_by_size
from megatune_engine.layers.batches import MicroBatch
from megatune_engine.layers.templates import LayerInputs, LayerOutputs, OutputGradients
from megatune_engine.layers.tiles import in_tiles
from megatune_engine.layers.trace import EMBEDDING
from megatune_engine.store.units import Weights, trained_weights
from megatune_engine.streaming.activations import Activations
from megatune_engine.streaming.gradient_drain import GradientDrain
from megatune_engine.streaming.grouped_layer import Group, GroupedLayer
from megatune_engine.streaming.head import Head, HeadPass
from megatune_engine.streaming.kept_attention import KeptAttention
from megatune_engine.streaming.micro_batch_state import MicroBatchState
from megatune_engine.streaming.objectives import (
    Objective,
    RowObjective,
    Shortlist,
    ShortlistObjective,
    TokenObjective,
    TokenWeights,
    TopK,
)
from megatune_engine.streaming.plan import StepPlan
from megatune_engine.streaming.weight_feed import WeightFeed
from megatune_engine.system.compiler import UNCOMPILED, Compiler
from megatune_engine.system.seeds import derive_seed
from megatune_engine.system.streams import default_generator


class Predictions(NamedTuple):
    """Each field has one entry for every token that is scored."""

    scores: Tensor
    is_top: Tensor  # whether the token is the model's first choice
    # Of the shortlist that was asked for. The log-probabilities have one more column, for all other tokens.
    listed_tokens: Tensor
    listed_log_probs: Tensor

    def cpu(self) -> "Predictions":
        return Predictions(*(values.cpu() for values in self))


@dataclass(frozen=True)
class StepResult:
    loss: float  # before the update, and without the routers' loss
    scores: Tensor
    is_top: Tensor
    grad_norm: float  # before clipping
    router_loss: float | None

    @property
    def applied(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.grad_norm)


@dataclass
class Step:
    batches: Sequence[MicroBatch]
    head: Head
    feed: WeightFeed
    activations: Activations
    compiler: Compiler
    plan: StepPlan
    temperature: float = 1.0
    dropout_seed: int | None = None
    on_layer: Callable[[], None] = lambda: None
    router_load: Tensor | None = field(default=None, init=False)
    _states: list[MicroBatchState] = field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        self._outer_model, self._units = self.head.outer_model, self.feed.store.units
        self._depth = len(self._units.layers)
        self._layers = [self.plan.first_to_travel(unit) for unit in self._units.layers]
        self._outer_model.set_dropout(self.dropout_seed is not None)
        self._root = self.feed.hold(self._units.root)
        self._attention = KeptAttention(self.activations, self.plan.attention_bytes)

    @torch.no_grad()
    def predict(self, shortlist: Shortlist | TopK | None = None) -> Predictions:
        """The forward pass alone."""
        units = self._units
        arrivals = self.feed.stream([units.embedding, *self._layers, units.head])
        self._embed(self._root | next(arrivals))
        for layer in range(self._depth):
            self._forward(layer, next(arrivals), training=False)
        head = self._score(self._root | next(arrivals), shortlist)
        return Predictions(head.scores, head.is_top, head.listed_tokens, head.listed_log_probs)

    def train(self, objective: Objective, drain: GradientDrain) -> StepResult:
        units = self._units
        trains_embedding = bool(units.embedding.trained_blocks or units.root.trained_blocks)
        back = [*reversed(self._layers), *([units.embedding] if trains_embedding else [])]
        arrivals = self.feed.stream([units.embedding, *self._layers, units.head, *back])

        self._embed(self._root | next(arrivals))
        for layer in range(self._depth):
            self._forward(layer, next(arrivals), training=True)
        router_loss, load_gradient = self._balance_routers()

        loss, scores, is_top = self._apply_objective(self._root | next(arrivals), objective, drain)
        if units.head is not units.embedding:
            drain.send(units.head)
        for layer in reversed(range(self._depth)):
            self._backward(layer, next(arrivals), load_gradient, drain)
            drain.send(self._layers[layer])
        if trains_embedding:
            self._backward_embedding(self._root | next(arrivals), drain)
        drain.send(units.embedding)
        drain.send(units.root)
        self.feed.streams.synchronize()  # until the last gradients have reached the host
        balancing = None if router_loss is None else router_loss.item()
        return StepResult(loss.item(), scores.cpu(), is_top.cpu(), drain.take_norm().item(), balancing)

    def _embed(self, weights: Weights) -> None:
        for number, batch in enumerate(self.batches):
            self._seed(number, EMBEDDING)
            # Gradients are on, which is how the trace finds the tensors that need them.
            trace, embedded = self._outer_model.embed(batch, weights)
            self._states.append(MicroBatchState(number, batch, trace, self.activations, self.compiler))
            self._states[-1].put_outputs(EMBEDDING, list(embedded.values()))

    @torch.no_grad()
    def _forward(self, layer: int, weights: Weights, training: bool) -> None:
        keeps = training and self.plan.keeps_projections(layer, self._depth)
        for state, found in self._outputs(layer, weights, training):
            if not training:
                state.drop_inputs(layer, going_back=False)
            if keeps:
                state.put_projections(layer, found.projections)
            found.projections.clear()
            state.put_outputs(layer, found.outputs)
            if (load := found.router_load) is not None:
                self.router_load = load if self.router_load is None else self.router_load + load

    def _outputs(
        self, layer: int, weights: Weights, training: bool
    ) -> Iterator[tuple[MicroBatchState, LayerOutputs]]:
        if grouped := self._grouped(layer, weights, next_layer=layer + 1):
            for states in self._rounds():
                yield from zip(states, grouped.forward(states), strict=True)
            return
        template = self._outer_model.layers[layer]
        for state in self._states:
            call = state.call(layer, state.inputs(layer))
            keeping: contextlib.AbstractContextManager[LayerInputs] = contextlib.nullcontext(call)
            if training and self.plan.tiles(state.batch.tokens.shape[1]):
                keeping = self._attention.recording((state, layer), call)
            with keeping as call, self._running(state, layer, next_layer=layer + 1) as compiler:
                # If any layer keeps them, all return them: that is free, and one compiled graph serves all.
                returns = self.plan.layers_keeping_projections and compiler is self.compiler
                found = template.forward(compiler, weights, call, template.projections if returns else ())
            yield state, found

    def _balance_routers(self) -> tuple[Tensor | None, Tensor | None]:
        if self._outer_model.routing is None or self.router_load is None:
            return None, None
        load = self.router_load.requires_grad_()
        loss = self._outer_model.routing.loss(load)
        return loss.detach(), torch.autograd.grad(loss, load)[0]

    def _apply_objective(
        self, weights: Weights, objective: Objective, drain: GradientDrain
    ) -> tuple[Tensor, Tensor, Tensor]:
        if not isinstance(objective, RowObjective):
            return self._backward_head(weights, objective, drain)
        scores = self._score(weights).scores
        on_cpu = scores.to("cpu", copy=True).requires_grad_()
        loss = objective.loss(on_cpu)
        token_weights = TokenWeights(torch.autograd.grad(loss, on_cpu)[0].to(scores))
        *_, is_top = self._backward_head(weights, token_weights, drain)
        return loss.detach(), scores, is_top

    @torch.no_grad()
    def _score(self, weights: Weights, shortlist: Shortlist | TopK | None = None) -> HeadPass:
        head = self._head_pass(weights, shortlist)
        for state in self._states:
            (hidden,) = state.inputs(self._depth).values()
            head.score(state.batch, self._features(state, weights, hidden))
        return head

    def _backward_head(
        self, weights: Weights, objective: TokenObjective | ShortlistObjective, drain: GradientDrain
    ) -> tuple[Tensor, Tensor, Tensor]:
        head = self._head_pass(
            weights, objective.shortlist if isinstance(objective, ShortlistObjective) else None
        )
        for state in self._states:
            ((slot, hidden),) = state.inputs(self._depth).items()
            features = self._features(state, weights, hidden.requires_grad_())
            features_gradient = head.backward(state.batch, features, objective, drain)
            (hidden_gradient,) = drain.backward([features], [features_gradient], weights, [hidden])
            state.drop_inputs(self._depth, going_back=True)
            state.add_gradient(slot, hidden_gradient)
        return head.losses.sum(), head.scores, head.is_top

    def _head_pass(self, weights: Weights, shortlist: Shortlist | TopK | None) -> HeadPass:
        chunk_tokens = self.plan.head_chunk_tokens
        return HeadPass(
            self.head, weights, self.batches, self.compiler, chunk_tokens, self.temperature, shortlist
        )

    def _features(self, state: MicroBatchState, weights: Weights, hidden: Tensor) -> Tensor:
        """The head's input at the tokens that are scored."""
        with self._running(state, self._depth, next_layer=self._depth):
            features = self._outer_model.features(state.batch, weights, hidden)
            return features.index_select(0, state.batch.scored)

    def _backward(
        self, layer: int, weights: Weights, load_gradient: Tensor | None, drain: GradientDrain
    ) -> None:
        template = self._outer_model.layers[layer]
        trained = trained_weights(weights)
        recomputations = self._gradients(layer, weights, load_gradient, drain)
        for state, (experts_output, output_gradients) in recomputations:
            inputs = state.inputs(layer)
            flowing = {
                slot: each.requires_grad_() for slot, each in inputs.items() if each.is_floating_point()
            }
            saved = state.take_projections(layer, template.projections)
            call = self._attention.replaying((state, layer), state.call(layer, inputs, experts_output))
            with self._running(state, layer, next_layer=max(0, layer - 1)) as compiler:
                wanted = [*trained.values(), *flowing.values()]
                found = template.backward(compiler, weights, call, saved, output_gradients, wanted)
            drain.add(dict(zip(trained, found, strict=False)), last=state is self._states[-1])
            state.drop_inputs(layer, going_back=True)
            for slot, gradient in zip(flowing, found[len(trained) :], strict=True):
                # Zeros for an input that went unread, so that the layer which made it runs the graph that was checked.
                state.add_gradient(slot, torch.zeros_like(flowing[slot]) if gradient is None else gradient)
            del found  # a layer's worth of gradients, which must not outlive the next micro-batch's

    def _gradients(
        self, layer: int, weights: Weights, load_gradient: Tensor | None, drain: GradientDrain
    ) -> Iterator[tuple[MicroBatchState, tuple[Tensor | None, OutputGradients]]]:
        """What each micro-batch's recomputation needs. Experts that travel in groups go backward first."""

        def taken(state: MicroBatchState) -> OutputGradients:
            return OutputGradients(state.take_gradients(layer), load_gradient)

        def add_to_group(is_last_round: bool, group: Group, gradients: dict[str, Tensor], last: bool) -> None:
            drain.add(gradients, last=last and is_last_round, experts=group)
            if last and is_last_round:
                gradients.clear()
                drain.send(self._units.layers[layer].expert_group(group))

        if not (grouped := self._grouped(layer, weights, next_layer=max(0, layer - 1))):
            yield from ((state, (None, taken(state))) for state in self._states)
            return
        # Between rounds, the gradients of all the experts wait on the GPU. Only an adapter's are small enough.
        rounds = self._rounds() if self.head.skeleton.lora else [self._states]
        for states in rounds:
            on_gradients = functools.partial(add_to_group, states is rounds[-1])
            yield from zip(states, grouped.backward(states, map(taken, states), on_gradients), strict=True)

    def _grouped(self, layer: int, weights: Weights, next_layer: int) -> GroupedLayer | None:
        if (unit := self._units.layers[layer]) is self._layers[layer]:
            return None
        return GroupedLayer(
            self._outer_model.layers[layer],
            layer,
            weights,
            self.plan,
            self.compiler,
            stream=lambda groups: self.feed.stream([unit.expert_group(group) for group in groups]),
            running=lambda state: self._running(state, layer, next_layer),
        )

    def _rounds(self) -> list[list[MicroBatchState]]:
        """The micro-batches that share one trip of a layer's experts."""
        most = self.plan.routed_tokens or sys.maxsize
        return list(batched_by_size(self._states, lambda state: state.batch.tokens.numel(), most))

    def _backward_embedding(self, weights: Weights, drain: GradientDrain) -> None:
        for state in self._states:
            self._seed(state.number, EMBEDDING)
            embedded = list(self._outer_model.embed(state.batch, weights)[1].values())
            gradients = state.take_gradients(EMBEDDING)
            if trained := [index for index in gradients if embedded[index].requires_grad]:
                drain.backward([embedded[i] for i in trained], [gradients[i] for i in trained], weights)

    @contextlib.contextmanager
    def _running(self, state: MicroBatchState, layer: int, next_layer: int) -> Iterator[Compiler]:
        """Wraps one micro-batch's work on one layer, forward or backward, and yields the compiler to use for it.

        It reports progress, prefetches the next work's activations, seeds dropout, and tiles a very long row.
        """
        self.on_layer()
        following = self._states[(state.number + 1) % len(self._states)]
        following.prefetch(layer if following.number else next_layer)
        self._seed(state.number, layer)
        if not self.plan.tiles(state.batch.tokens.shape[1]):
            yield self.compiler
            return
        assert self.plan.tile_tokens
        if layer == self._depth:
            with in_tiles(self._outer_model.decoder, self.plan.tile_tokens):
                yield UNCOMPILED
        else:
            template = self._outer_model.layers[layer]
            with in_tiles(template.module, self.plan.tile_tokens, template.routers):
                yield UNCOMPILED

    def _seed(self, number: int, stage: int) -> None:
        """Each stage of each micro-batch has its own random numbers, so a recompute draws the same dropout."""
        if self.dropout_seed is not None:
            generator = default_generator(self.feed.streams.device)
            generator.manual_seed(derive_seed(self.dropout_seed, number, stage))
