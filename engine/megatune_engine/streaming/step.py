"""One step, layer-major: every micro-batch passes through a layer before the next layer arrives.

So weights cross the bus twice however large the step is. The forward pass keeps only each layer's inputs; the
backward pass recomputes the layer from them.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from megatune_engine.seeds import derive_seed
from megatune_engine.streaming.activations import Activations
from megatune_engine.streaming.attention import RowMask
from megatune_engine.streaming.batches import MicroBatch
from megatune_engine.streaming.compiler import Compiler
from megatune_engine.streaming.gradient_drain import GradientDrain
from megatune_engine.streaming.head import Head
from megatune_engine.streaming.objectives import Objective, RowObjective, TokenObjective, TokenWeights
from megatune_engine.streaming.templates import Arguments
from megatune_engine.streaming.trace import EMBEDDING, Slot, Trace
from megatune_engine.streaming.trees import map_leaves
from megatune_engine.streaming.weight_feed import WeightFeed, Weights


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
    head_chunk_tokens: int
    temperature: float = 1.0
    dropout_seed: int | None = None
    on_layer: Callable[[], None] = lambda: None
    router_load: Tensor | None = field(default=None, init=False)
    _traces: list[Trace] = field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        self._shell, self._units = self.head.shell, self.feed.store.units
        self._depth = len(self._units.layers)
        self._shell.set_dropout(self.dropout_seed is not None)
        self._trunk = self.feed.hold(self._units.trunk)

    @torch.no_grad()
    def score(self) -> Tensor:
        """The forward pass alone."""
        units = self._units
        arrivals = self.feed.stream([units.embedding, *units.layers, units.head])
        self._forward(arrivals, keep_inputs=False)
        return self._score(self._trunk | next(arrivals))

    def train(self, objective: Objective, drain: GradientDrain) -> Outcome:
        units = self._units
        trains_embedding = bool(units.embedding.trained_blocks or units.trunk.trained_blocks)
        back = [*reversed(units.layers), *([units.embedding] if trains_embedding else [])]
        arrivals = self.feed.stream([units.embedding, *units.layers, units.head, *back])

        self._forward(arrivals, keep_inputs=True)
        router_loss, load_gradient = self._balance_routers()
        loss, scores = self._apply_objective(self._trunk | next(arrivals), objective, drain)
        if units.head is not units.embedding:
            drain.send(units.head)
        for layer in reversed(range(self._depth)):
            self._backward_layer(layer, next(arrivals), load_gradient, drain)
            drain.send(units.layers[layer])
        if trains_embedding:
            self._backward_embedding(self._trunk | next(arrivals), drain)
        drain.send(units.embedding)
        drain.send(units.trunk)
        return Outcome(loss, scores, router_loss)

    # Forward.

    def _forward(self, arrivals: Iterator[Weights], keep_inputs: bool) -> None:
        weights = self._trunk | next(arrivals)
        for number, batch in enumerate(self.batches):
            self._seed(number, EMBEDDING)
            trace, embedded = self._shell.embed(
                batch, weights
            )  # with grad on, this finds what needs gradients
            self._traces.append(trace)
            for slot, tensor in embedded.items():
                self.kept.put((number, slot), tensor)
        for layer in range(self._depth):
            self._forward_layer(layer, next(arrivals), keep_inputs)

    @torch.no_grad()
    def _forward_layer(self, layer: int, weights: Weights, keep_inputs: bool) -> None:
        template = self._shell.layers[layer]
        for number, trace in enumerate(self._traces):
            inputs = self._fetch_inputs(number, layer, direction=1)
            self._seed(number, layer)
            outputs = template.forward(self.compiler, weights, *self._arguments(number, layer, inputs))
            for slot in inputs:
                if not keep_inputs and trace.readers[slot][-1] == layer:
                    self.kept.drop((number, slot))
            for slot in trace.outputs_of(layer):
                self.kept.put((number, slot), outputs[slot.index])
            if template.routes:
                self.router_load = outputs[-1] if self.router_load is None else self.router_load + outputs[-1]

    def _balance_routers(self) -> tuple[Tensor | None, Tensor | None]:
        if self._shell.routing is None or self.router_load is None:
            return None, None
        load = self.router_load.requires_grad_()
        loss = self._shell.routing.loss(load)
        return loss.detach(), torch.autograd.grad(loss, load)[0]

    # The head.

    @torch.no_grad()
    def _score(self, weights: Weights) -> Tensor:
        scores = self._new_scores()
        for number, batch in enumerate(self.batches):
            _, features = self._features(number, weights)
            for chunk in self._chunks(batch):
                scores[batch.order[chunk]] = self.head.score(
                    self.compiler, weights, features[chunk], batch.targets[chunk], self.temperature
                ).scores
        return scores

    def _apply_objective(
        self, weights: Weights, objective: Objective, drain: GradientDrain
    ) -> tuple[Tensor, Tensor]:
        if isinstance(objective, RowObjective):
            scores = self._score(weights)
            on_cpu = scores.to("cpu", copy=True).requires_grad_()
            loss = objective.loss(on_cpu)
            self._backward_head(weights, TokenWeights(torch.autograd.grad(loss, on_cpu)[0].to(scores)), drain)
            return loss.detach(), scores
        return self._backward_head(weights, objective, drain)

    def _backward_head(
        self, weights: Weights, objective: TokenObjective, drain: GradientDrain
    ) -> tuple[Tensor, Tensor]:
        scores, losses = self._new_scores(), self._new_scores()
        for number, batch in enumerate(self.batches):
            hidden, features = self._features(number, weights)
            features_gradient = torch.empty_like(features)
            for chunk in self._chunks(batch):
                piece, index = features[chunk].detach().requires_grad_(), batch.order[chunk]
                scored = self.head.score(
                    self.compiler, weights, piece, batch.targets[chunk], self.temperature
                )
                own_losses = objective.token_losses(scored.scores.requires_grad_(), index)
                scores[index], losses[index] = scored.scores.detach(), own_losses.detach()
                gradient = scored.output_gradient(torch.autograd.grad(own_losses.sum(), scored.scores)[0])
                (features_gradient[chunk],) = _backward([scored.output], [gradient], [piece], weights, drain)
                del scored, gradient  # or two chunks' logits would be alive at once
            (hidden_gradient,) = _backward([features], [features_gradient], [hidden], weights, drain)
            (slot,) = self._traces[number].inputs[self._depth]
            self.kept.drop((number, slot))
            self._add_gradient(number, slot, hidden_gradient)
        return losses.sum(), scores

    def _features(self, number: int, weights: Weights) -> tuple[Tensor, Tensor]:
        """The last layer's output, and the head's input at the tokens that are scored."""
        (hidden,) = self._fetch_inputs(number, self._depth, direction=0).values()
        batch = self.batches[number]
        self._seed(number, self._depth)
        return hidden, self._shell.features(batch, weights, hidden.requires_grad_()).index_select(
            0, batch.scored
        )

    def _chunks(self, batch: MicroBatch) -> list[slice]:
        size = self.head_chunk_tokens
        return [slice(start, start + size) for start in range(0, len(batch.scored), size)]

    def _new_scores(self) -> Tensor:
        return torch.empty(sum(len(batch.scored) for batch in self.batches), device=self.feed.streams.device)

    # Backward.

    def _backward_layer(
        self, layer: int, weights: Weights, load_gradient: Tensor | None, drain: GradientDrain
    ) -> None:
        template = self._shell.layers[layer]
        trained = {name: weight for name, weight in weights.items() if weight.requires_grad}
        for number, trace in enumerate(self._traces):
            output_gradients = {
                slot.index: gradient for slot, gradient in self._take_gradients(number, layer).items()
            }
            if template.routes and load_gradient is not None:
                output_gradients[-1] = load_gradient
            inputs = self._fetch_inputs(number, layer, direction=-1)
            flowing = {
                slot: tensor.requires_grad_() for slot, tensor in inputs.items() if tensor.is_floating_point()
            }
            self._seed(number, layer)
            gradients = template.backward(
                self.compiler,
                weights,
                *self._arguments(number, layer, inputs),
                map_leaves(self._varying(number), output_gradients),
                wanted=[*trained.values(), *flowing.values()],
            )
            drain.add(dict(zip(trained, gradients, strict=False)))
            for slot in inputs:
                if trace.readers[slot][0] == layer:
                    self.kept.drop((number, slot))
            for slot, gradient in zip(flowing, gradients[len(trained) :], strict=True):
                self._add_gradient(number, slot, gradient)
            del gradients

    def _backward_embedding(self, weights: Weights, drain: GradientDrain) -> None:
        for number, batch in enumerate(self.batches):
            self._seed(number, EMBEDDING)
            _, embedded = self._shell.embed(batch, weights)
            gradients = self._take_gradients(number, EMBEDDING)
            if slots := [slot for slot in gradients if embedded[slot].requires_grad]:
                _backward(
                    [embedded[slot] for slot in slots],
                    [gradients[slot] for slot in slots],
                    [],
                    weights,
                    drain,
                )

    def _add_gradient(self, number: int, slot: Slot, gradient: Tensor | None) -> None:
        if gradient is not None:
            key = (number, slot, "gradient")
            self.kept.put(key, gradient + self.kept.take(key) if key in self.kept else gradient)

    def _take_gradients(self, number: int, source: int) -> dict[Slot, Tensor]:
        keys = {slot: (number, slot, "gradient") for slot in self._traces[number].outputs_of(source)}
        return {slot: self.kept.take(key) for slot, key in keys.items() if key in self.kept}

    # Both ways.

    def _fetch_inputs(self, number: int, layer: int, direction: int) -> dict[Slot, Tensor]:
        """Also starts to bring back, if they were spilled, the tensors that the next micro-batch will need."""
        self.on_layer()
        inputs = {slot: self.kept.get((number, slot)) for slot in self._traces[number].inputs[layer]}
        number += 1
        if number == len(self.batches):
            number, layer = 0, layer + direction
        if layer >= 0:
            trace = self._traces[number]
            self.kept.prefetch((number, slot) for slot in trace.inputs[layer])
            self.kept.prefetch((number, slot, "gradient") for slot in trace.outputs_of(layer))
        return inputs

    def _arguments(self, number: int, layer: int, inputs: dict[Slot, Tensor]) -> tuple[Arguments, Tensor]:
        vary = self._varying(number)
        call = self._traces[number].calls[layer]
        arguments = map_leaves(lambda leaf: vary(inputs[leaf] if isinstance(leaf, Slot) else leaf), call)
        return arguments, vary(self.batches[number].real)

    def _varying(self, number: int) -> Callable:
        """Packed micro-batches differ in their counts of tokens and rows."""
        batch = self.batches[number]

        def vary(leaf: object) -> object:
            if batch.packed and isinstance(leaf, Tensor):
                self.compiler.vary(leaf, len(batch.real))
            elif isinstance(leaf, RowMask) and leaf.boundaries is not None:
                self.compiler.vary(leaf.boundaries, len(leaf.boundaries))
            return leaf

        return vary

    def _seed(self, number: int, stage: int) -> None:
        """Each stage of each micro-batch has its own random numbers, so a recompute draws the same dropout."""
        if self.dropout_seed is not None:
            seed_device(self.feed.streams.device, derive_seed(self.dropout_seed, number, stage))


def seed_device(device: torch.device, seed: int) -> None:
    generator = (
        torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    )
    generator.manual_seed(seed)


def _backward(
    outputs: list[Tensor],
    gradients: list[Tensor],
    inputs: list[Tensor],
    weights: Weights,
    drain: GradientDrain,
) -> Sequence[Tensor]:
    """Add the weights' gradients to the drain, and return those of `inputs`."""
    trained = {name: weight for name, weight in weights.items() if weight.requires_grad}
    found = torch.autograd.grad(outputs, [*trained.values(), *inputs], gradients, allow_unused=True)
    drain.add(dict(zip(trained, found, strict=False)))
    return found[len(trained) :]
