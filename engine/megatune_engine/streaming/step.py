"""One step, layer-major: every micro-batch passes through a layer before the next layer arrives.

So weights cross the bus twice however large the step is. The forward pass keeps each layer's inputs, and the
backward pass recomputes the layer from them.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from megatune_engine.layers.batches import MicroBatch
from megatune_engine.layers.templates import Cotangents
from megatune_engine.layers.tiles import in_tiles
from megatune_engine.layers.trace import EMBEDDING
from megatune_engine.streaming.activations import Activations
from megatune_engine.streaming.gradient_drain import GradientDrain
from megatune_engine.streaming.head import Head, HeadPass
from megatune_engine.streaming.micro_batch_state import MicroBatchState
from megatune_engine.streaming.objectives import Objective, RowObjective, TokenObjective, TokenWeights
from megatune_engine.streaming.plan import StepPlan
from megatune_engine.streaming.weight_feed import WeightFeed, Weights
from megatune_engine.system.compiler import UNCOMPILED, Compiler
from megatune_engine.system.seeds import derive_seed


@dataclass(frozen=True)
class Outcome:
    """Still on the device, and perhaps not computed yet."""

    loss: Tensor
    scores: Tensor
    router_loss: Tensor | None


@dataclass
class Step:
    batches: Sequence[MicroBatch]
    head: Head
    feed: WeightFeed
    kept: Activations
    compiler: Compiler
    plan: StepPlan
    temperature: float = 1.0
    dropout_seed: int | None = None
    on_layer: Callable[[], None] = lambda: None
    router_load: Tensor | None = field(default=None, init=False)
    _flows: list[MicroBatchState] = field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        self._shell, self._units = self.head.shell, self.feed.store.units
        self._depth = len(self._units.layers)
        self._shell.set_dropout(self.dropout_seed is not None)
        self._root = self.feed.hold(self._units.root)

    @torch.no_grad()
    def score(self) -> Tensor:
        """The forward pass alone."""
        units = self._units
        arrivals = self.feed.stream([units.embedding, *units.layers, units.head])
        self._embed(self._root | next(arrivals))
        for layer in range(self._depth):
            self._forward(layer, next(arrivals), training=False)
        return self._score(self._root | next(arrivals))

    def train(self, objective: Objective, drain: GradientDrain) -> Outcome:
        units = self._units
        trains_embedding = bool(units.embedding.trained_blocks or units.root.trained_blocks)
        back = [*reversed(units.layers), *([units.embedding] if trains_embedding else [])]
        arrivals = self.feed.stream([units.embedding, *units.layers, units.head, *back])

        self._embed(self._root | next(arrivals))
        for layer in range(self._depth):
            self._forward(layer, next(arrivals), training=True)
        router_loss, load_gradient = self._balance_routers()

        loss, scores = self._apply_objective(self._root | next(arrivals), objective, drain)
        if units.head is not units.embedding:
            drain.send(units.head)
        for layer in reversed(range(self._depth)):
            self._backward(layer, next(arrivals), load_gradient, drain)
            drain.send(units.layers[layer])
        if trains_embedding:
            self._backward_embedding(self._root | next(arrivals), drain)
        drain.send(units.embedding)
        drain.send(units.root)
        return Outcome(loss, scores, router_loss)

    def _embed(self, weights: Weights) -> None:
        for number, batch in enumerate(self.batches):
            self._seed(number, EMBEDDING)
            trace, embedded = self._shell.embed(batch, weights)  # with grad on, it finds what needs gradients
            self._flows.append(MicroBatchState(number, batch, trace, self.kept, self.compiler))
            self._flows[-1].put_outputs(EMBEDDING, list(embedded.values()))

    @torch.no_grad()
    def _forward(self, layer: int, weights: Weights, training: bool) -> None:
        template = self._shell.layers[layer]
        keeps = training and layer >= self._depth - self.plan.layers_keeping_projections
        for flow in self._flows:
            call = flow.call(layer, flow.inputs(layer))
            with self._turn(flow, layer, template.module, next_layer=layer + 1) as compiler:
                keep = template.projections if keeps and compiler is self.compiler else ()
                outputs, load, projections = template.forward(compiler, weights, call, keep)
            if not training:
                flow.drop_inputs(layer, going_back=False)
            flow.put_projections(layer, projections)
            flow.put_outputs(layer, outputs)
            if load is not None:
                self.router_load = load if self.router_load is None else self.router_load + load

    def _balance_routers(self) -> tuple[Tensor | None, Tensor | None]:
        if self._shell.routing is None or self.router_load is None:
            return None, None
        load = self.router_load.requires_grad_()
        loss = self._shell.routing.loss(load)
        return loss.detach(), torch.autograd.grad(loss, load)[0]

    def _apply_objective(
        self, weights: Weights, objective: Objective, drain: GradientDrain
    ) -> tuple[Tensor, Tensor]:
        if not isinstance(objective, RowObjective):
            return self._backward_head(weights, objective, drain)
        scores = self._score(weights)
        on_cpu = scores.to("cpu", copy=True).requires_grad_()
        loss = objective.loss(on_cpu)
        self._backward_head(weights, TokenWeights(torch.autograd.grad(loss, on_cpu)[0].to(scores)), drain)
        return loss.detach(), scores

    @torch.no_grad()
    def _score(self, weights: Weights) -> Tensor:
        head = self._head_pass(weights)
        for flow in self._flows:
            (hidden,) = flow.inputs(self._depth).values()
            head.score(flow.batch, self._features(flow, weights, hidden))
        return head.scores

    def _backward_head(
        self, weights: Weights, objective: TokenObjective, drain: GradientDrain
    ) -> tuple[Tensor, Tensor]:
        head = self._head_pass(weights)
        for flow in self._flows:
            ((slot, hidden),) = flow.inputs(self._depth).items()
            features = self._features(flow, weights, hidden.requires_grad_())
            features_gradient = head.backward(flow.batch, features, objective, drain)
            (hidden_gradient,) = drain.backward([features], [features_gradient], weights, [hidden])
            flow.drop_inputs(self._depth, going_back=True)
            flow.add_gradient(slot, hidden_gradient)
        return head.losses.sum(), head.scores

    def _head_pass(self, weights: Weights) -> HeadPass:
        return HeadPass(
            self.head, weights, self.batches, self.compiler, self.plan.head_chunk_tokens, self.temperature
        )

    def _features(self, flow: MicroBatchState, weights: Weights, hidden: Tensor) -> Tensor:
        """The head's input at the tokens that are scored."""
        with self._turn(flow, self._depth, self._shell.decoder, next_layer=self._depth):
            return self._shell.features(flow.batch, weights, hidden).index_select(0, flow.batch.scored)

    def _backward(
        self, layer: int, weights: Weights, load_gradient: Tensor | None, drain: GradientDrain
    ) -> None:
        template = self._shell.layers[layer]
        trained = {name: weight for name, weight in weights.items() if weight.requires_grad}
        for flow in self._flows:
            inputs = flow.inputs(layer)
            flowing = {
                slot: each.requires_grad_() for slot, each in inputs.items() if each.is_floating_point()
            }
            recalled = flow.take_projections(layer, template.projections)
            cotangents = Cotangents(flow.take_gradients(layer), load_gradient)
            with self._turn(flow, layer, template.module, next_layer=max(0, layer - 1)) as compiler:
                wanted = [*trained.values(), *flowing.values()]
                found = template.backward(
                    compiler, weights, flow.call(layer, inputs), recalled, cotangents, wanted
                )
            drain.add(dict(zip(trained, found, strict=False)))
            flow.drop_inputs(layer, going_back=True)
            for slot, gradient in zip(flowing, found[len(trained) :], strict=True):
                flow.add_gradient(slot, gradient)
            del found  # a layer's worth of gradients, which must not outlive the next micro-batch's

    def _backward_embedding(self, weights: Weights, drain: GradientDrain) -> None:
        for flow in self._flows:
            self._seed(flow.number, EMBEDDING)
            embedded = list(self._shell.embed(flow.batch, weights)[1].values())
            gradients = flow.take_gradients(EMBEDDING)
            if trained := [index for index in gradients if embedded[index].requires_grad]:
                drain.backward([embedded[i] for i in trained], [gradients[i] for i in trained], weights)

    @contextlib.contextmanager
    def _turn(
        self, flow: MicroBatchState, layer: int, module: nn.Module, next_layer: int
    ) -> Iterator[Compiler]:
        """Around one micro-batch's work on one layer, whichever way the step is going."""
        self.on_layer()
        following = self._flows[(flow.number + 1) % len(self._flows)]
        following.prefetch(layer if following.number else next_layer)
        self._seed(flow.number, layer)
        if self.plan.tile_tokens is None or flow.batch.tokens.shape[1] <= self.plan.tile_tokens:
            yield self.compiler
        else:
            with in_tiles(module, self.plan.tile_tokens):
                yield UNCOMPILED

    def _seed(self, number: int, stage: int) -> None:
        """Each stage of each micro-batch has its own random numbers, so a recompute draws the same dropout."""
        if self.dropout_seed is not None:
            device = self.feed.streams.device
            on_gpu = device.type == "cuda"
            generator = torch.cuda.default_generators[device.index] if on_gpu else torch.default_generator
            generator.manual_seed(derive_seed(self.dropout_seed, number, stage))
