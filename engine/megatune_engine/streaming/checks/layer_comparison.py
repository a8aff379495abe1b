"""One layer of the kernel check on one probe: its outputs and gradients, computed three ways and compared.

The ways are the job's own, plain PyTorch in fp32, and plain PyTorch in bf16. The second is the truth, and the third
shows how far rounding alone strays from it.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from megatune_engine.layers.templates import LayerInputs, LayerOutputs, LayerTemplate, OutputGradients
from megatune_engine.layers.trace import Slot
from megatune_engine.layers.trees import map_leaves
from megatune_engine.store.units import Weights, trained_weights
from megatune_engine.streaming.checks.checked_layer import CheckedLayer
from megatune_engine.streaming.checks.probe import ComparedRow, Probe
from megatune_engine.system.compiler import UNCOMPILED, Compiler
from megatune_engine.system.streams import default_generator

# A tensor's relative error may be this many times that of plain bf16, plus a floor. The gradient of a bias or a
# norm is a few sums whose terms may happen to cancel, so its floor is higher.
_TIMES_ROUNDING, _FLOOR, _VECTOR_FLOOR = 3.0, 0.01, 0.05
_ALL_ROUNDING = 0.5  # a gradient that bf16 gets this wrong is really zero, like that of a bias on the keys

Results = dict[str, Tensor]  # by how a message names them


class Comparison(NamedTuple):
    layer: int
    name: str
    error: float
    rounding: float
    floor: float

    @property
    def excess(self) -> float:
        """The error as a multiple of what is allowed, so above 1 is a mismatch."""
        if not math.isfinite(self.error):
            return math.inf
        allowed = _TIMES_ROUNDING * self.rounding + self.floor
        return 0.0 if self.rounding > _ALL_ROUNDING else self.error / allowed


class LayerRun:
    def __init__(
        self, layer: int, checked: CheckedLayer, probe: Probe, compiler: Compiler, *, dropout: bool
    ) -> None:
        self._compiler, self._layer, self._checked, self._probe = compiler, layer, checked, probe
        self._fast, self._plain, self._weights = checked.fast, checked.plain, checked.plain_weights
        self._inputs, self._outputs = probe.state.inputs(layer), probe.trace.outputs_of(layer)
        self._set_training(dropout)

    def advance(self) -> None:
        """Pass the probe through the layer, so that the next layer has its inputs."""
        self._probe.state.put_outputs(self._layer, self._forward()[0])
        self._probe.state.drop_inputs(self._layer, going_back=False)

    def compare(self, keeping: set[bool]) -> list[Comparison]:
        """The backward pass is tried once for each value in `keeping`: with saved projections, or without."""
        with self._checked.with_few_plain_experts():
            return list(self._compare(keeping))

    def _compare(self, keeping: set[bool]) -> Iterator[Comparison]:
        self._stop_dropout()
        outputs, load, projections, _ = self._forward()
        wide = map_leaves(_widened, self._weights)
        clear = [self._clear_tokens(row, wide) for row in self._probe.rows]
        gradients = {
            slot.index: torch.zeros_like(outputs[slot.index]).contiguous()
            for slot in self._differentiable(outputs)
        }
        for row, tokens in zip(self._probe.rows, clear, strict=True):
            for gradient in gradients.values():
                _keep_tokens(row.cut(gradient).normal_(), tokens)

        truth = self._run_plainly(wide, _widened, gradients, clear)
        del wide
        rounding = _errors(self._run_plainly(self._weights, lambda leaf: leaf, gradients, clear), truth)

        rows = zip(self._probe.rows, clear, strict=True)
        pieces = [self._named_outputs(outputs, tokens, row.cut) for row, tokens in rows]
        found = {name: torch.cat([piece[name] for piece in pieces]) for name in pieces[0]}
        errors = list(_errors(found, truth).items())
        # The routers' load is summed over every row, so it gets no gradient here.
        output_gradients = OutputGradients(gradients, None if load is None else torch.zeros_like(load))
        for keeps in keeping:
            saved = {path: kept[0] for path, kept in projections.items() if kept and keeps}
            errors += _errors(self._backward(saved, output_gradients), truth).items()
        vectors = {_gradient_of(name) for name, weight in self._weights.items() if weight.ndim < 2}
        for name, error in errors:
            yield Comparison(
                self._layer, name, error, rounding[name], _VECTOR_FLOOR if name in vectors else _FLOOR
            )

    def _forward(self) -> LayerOutputs:
        return self._checked.forward(self._compiler, self._probe.state)

    def _backward(self, saved: dict[str, Tensor], output_gradients: OutputGradients) -> Results:
        state, inputs = self._probe.state, _flowing(self._inputs)
        map_leaves(state.mark_dynamic, [saved, output_gradients.outputs])
        of_groups, experts_output, output_gradients = self._checked.back_through_groups(
            self._compiler, state, output_gradients
        )
        call = state.call(self._layer, inputs, experts_output)
        of_weights, of_inputs = _gradients(
            self._fast, self._compiler, self._checked.fast_weights, inputs, call, saved, output_gradients
        )
        return _named(self._checked.folded(of_weights) | of_groups) | {
            name: self._probe.cut(gradient) for name, gradient in of_inputs.items()
        }

    def _run_plainly(
        self, weights: Weights, cast: Callable[[Any], Any], gradients: dict[int, Tensor], clear: list[Tensor]
    ) -> Results:
        """Each compared row alone. The weights' gradients are summed over the rows, and all else is joined."""
        results: Results = {}
        pieces = []
        for row, tokens in zip(self._probe.rows, clear, strict=True):
            inputs, call = self._alone(row, cast)
            with torch.no_grad():
                outputs = self._plain.forward(UNCOMPILED, weights, call, ())[0]
            inputs, call = self._alone(row, cast)
            own = OutputGradients({index: cast(row.cut(each)) for index, each in gradients.items()}, None)
            of_weights, of_inputs = _gradients(self._plain, UNCOMPILED, weights, inputs, call, {}, own)
            of_weights = _named(of_weights)
            while of_weights:
                name, gradient = of_weights.popitem()
                results[name] = results[name].add_(gradient) if name in results else gradient.contiguous()
            pieces.append(self._named_outputs(outputs, tokens, lambda output: output) | of_inputs)
        return results | {name: torch.cat([piece[name].flatten() for piece in pieces]) for name in pieces[0]}

    def _alone(self, row: ComparedRow, cast: Callable[[Any], Any]) -> tuple[dict[Slot, Tensor], LayerInputs]:
        inputs = _flowing({slot: cast(row.cut(each).contiguous()) for slot, each in self._inputs.items()})
        call = row.alone.call(self._layer, inputs)
        return inputs, call._replace(arguments=map_leaves(cast, call.arguments))

    def _named_outputs(self, outputs: list[Any], tokens: Tensor, cut: Callable[[Tensor], Tensor]) -> Results:
        return {
            _numbered("the output", slot.index): _keep_tokens(
                cut(outputs[slot.index]).clone(), tokens
            ).flatten()
            for slot in self._differentiable(outputs)
        }

    def _differentiable(self, outputs: list[Any]) -> list[Slot]:
        return [slot for slot in self._outputs if outputs[slot.index].is_floating_point()]

    @torch.no_grad()
    def _clear_tokens(self, row: ComparedRow, wide: Weights) -> Tensor:
        """The tokens whose choice of experts is clear enough that rounding is unlikely to change it.

        Only these are compared. The others would drown a real fault in noise.
        """
        call = self._alone(row, _widened)[1]
        with _Margins(len(call.is_token)) as margins:
            self._plain.forward(UNCOMPILED, wide, call, ())
        if not margins.found:
            return call.is_token
        narrowest = torch.stack(margins.found).amin(0)
        return narrowest >= narrowest.quantile(0.7)

    @torch.no_grad()
    def _stop_dropout(self) -> None:
        """Turn dropout off if the layer has any, since a row alone would draw other masks than its micro-batch."""
        call = self._alone(self._probe.rows[-1], lambda leaf: leaf)[1]
        generator = default_generator(call.is_token.device)
        before = generator.get_state()
        self._plain.forward(UNCOMPILED, self._weights, call, ())
        if not torch.equal(before, generator.get_state()):
            self._set_training(False)

    def _set_training(self, on: bool) -> None:
        self._fast.module.train(on)
        self._plain.module.train(on)


class _Margins(TorchFunctionMode):
    """For each top k that is taken of the tokens: by how much a token's last choice wins, relative to the median."""

    def __init__(self, tokens: int) -> None:
        super().__init__()
        self._tokens = tokens
        self.found: list[Tensor] = []

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (torch.topk, Tensor.topk):
            scores, chosen = args[0], result.indices.shape[-1]
            if scores.shape[:-1].numel() == self._tokens and chosen < scores.shape[-1]:
                best = scores.reshape(self._tokens, -1).float().topk(chosen + 1).values
                margin = best[:, -2] - best[:, -1]
                self.found.append((margin / margin.median()).nan_to_num(1.0))
        return result


def _gradients(
    template: LayerTemplate,
    compiler: Compiler,
    weights: Weights,
    inputs: dict[Slot, Tensor],
    call: LayerInputs,
    saved: dict[str, Tensor],
    output_gradients: OutputGradients,
) -> tuple[Results, Results]:
    """The gradients of the trained weights, by the weights' names, and those of the layer's inputs."""
    trained = trained_weights(weights)
    flowing = [each for each in inputs.values() if each.requires_grad]
    wanted = trained | {
        _gradient_of(_numbered("the input", index)): each for index, each in enumerate(flowing)
    }
    found = template.backward(compiler, weights, call, saved, output_gradients, list(wanted.values()))
    gradients = {
        name: torch.zeros_like(wanted[name]) if gradient is None else gradient
        for name, gradient in zip(wanted, found, strict=True)
    }
    return {name: gradients.pop(name) for name in trained}, gradients


def _errors(found: Results, truth: Results) -> dict[str, float]:
    errors = [torch.dist(found[name], truth[name]) / truth[name].norm().clamp(min=1e-30) for name in found]
    return dict(zip(found, torch.stack(errors).tolist(), strict=True))


def _named(gradients: Weights) -> Results:
    return {_gradient_of(name): gradient for name, gradient in gradients.items()}


def _flowing(inputs: dict[Slot, Tensor]) -> dict[Slot, Tensor]:
    return {slot: each.detach().requires_grad_(each.is_floating_point()) for slot, each in inputs.items()}


def _widened(leaf: Any) -> Any:
    if isinstance(leaf, Tensor) and leaf.is_floating_point() and leaf.dtype != torch.float32:
        return leaf.detach().float().requires_grad_(leaf.requires_grad)
    return leaf


def _keep_tokens(tensor: Tensor, tokens: Tensor) -> Tensor:
    """Zero every token that is not among `tokens`, in place."""
    tensor.movedim(tensor.shape.index(len(tokens)), -1).masked_fill_(~tokens, 0)
    return tensor


def _gradient_of(name: str) -> str:
    return f"the gradient of {name}"


def _numbered(name: str, index: int) -> str:
    return f"{name} number {index + 1}" if index else name
