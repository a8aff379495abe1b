"""Before any training on a GPU: hold the kernels and compiled graphs that will train against plain PyTorch.

The first layer of each kind runs forward and backward three ways, on its real weights: as the job will run it, plainly
in fp32, and plainly in bf16. The last shows how much rounding alone can do. The job's outputs and gradients may each be
only a few times as far from the fp32 ones. A layer's experts repeat the weights of its first few: see `checked_layer`.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from megatune_engine.layers.attention import RowMask
from megatune_engine.layers.templates import LayerInputs, LayerOutputs, LayerTemplate, OutputGradients
from megatune_engine.layers.trace import Slot
from megatune_engine.layers.trees import leaves, map_leaves
from megatune_engine.store.units import Weights
from megatune_engine.streaming.activations import Activations
from megatune_engine.streaming.checked_layer import CheckedLayer
from megatune_engine.streaming.plan import StepPlan
from megatune_engine.streaming.probe import ComparedRow, Probe
from megatune_engine.streaming.self_check import StreamingMode, cause_of
from megatune_engine.streaming.weight_feed import WeightFeed
from megatune_engine.system.compiler import UNCOMPILED, Compiler

# A tensor's relative error may be this many times that of plain bf16, plus a floor. The gradient of a bias or a
# norm is a few sums whose terms may happen to cancel, so its floor is higher.
_TIMES_ROUNDING, _FLOOR, _VECTOR_FLOOR = 3.0, 0.01, 0.05
_ALL_ROUNDING = 0.5  # a gradient that bf16 gets this wrong is really zero, like that of a bias on the keys
# Odd, so that rows end inside a kernel's blocks, and no other dimension has the size of the tokens'.
_LONGEST_ROW, _FEWEST_TOKENS = 701, 512
# Rounding can be unlucky, so a fault is a tensor that is off on the rows of every seed.
_SEEDS = (0, 1, 2)

Results = dict[str, Tensor]  # by how a message names them


class Comparison(NamedTuple):
    layer: int
    name: str
    error: float
    rounding: float
    floor: float

    @property
    def excess(self) -> float:
        """Above 1 is a mismatch."""
        if not math.isfinite(self.error):
            return math.inf
        allowed = _TIMES_ROUNDING * self.rounding + self.floor
        return 0.0 if self.rounding > _ALL_ROUNDING else self.error / allowed


def applies_to(device: torch.device) -> bool:
    """A CPU trains uncompiled and in fp32, which is what `self_check` sees."""
    return device.type == "cuda"


def find_mismatch(
    mode: StreamingMode, feed: WeightFeed, plan: StepPlan, compiler: Compiler, *, dropout: bool
) -> str | None:
    """What is wrong, if anything is. A kernel that cannot run on this GPU counts too."""
    check, device = _Check(mode, feed, plan, compiler, dropout), feed.streams.device
    suspects: set[int] | None = None
    try:
        for seed in _SEEDS:
            with torch.random.fork_rng([device] if device.type == "cuda" else []):
                torch.manual_seed(seed)
                found = list(check.comparisons(seed))
            # Every seed gives the same comparisons in the same order.
            failed = {index for index, comparison in enumerate(found) if comparison.excess > 1}
            suspects = failed if suspects is None else suspects & failed
            if not suspects:
                return None
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:
        return cause_of(failure)
    finally:
        feed.streams.synchronize()
    worst = max((found[index] for index in suspects or ()), key=lambda comparison: comparison.excess)
    return (
        f"in layer {worst.layer}, {worst.name} is off by {worst.error:.1%} from plain PyTorch's, "
        f"where rounding explains {worst.rounding:.1%}"
    )


@dataclass(frozen=True)
class _Check:
    mode: StreamingMode
    feed: WeightFeed
    plan: StepPlan
    compiler: Compiler
    dropout: bool

    def comparisons(self, seed: int) -> Iterator[Comparison]:
        """The probes pass through the layers in order, so that each layer is checked on real inputs."""
        model, units = self.mode.head.outer_model, self.feed.store.units
        probes = self._probes(seed)
        kinds: dict[tuple, list[int]] = {}
        for layer, template in enumerate(model.layers):
            kinds.setdefault(_kind(template, probes[0].trace.calls[layer]), []).append(layer)
        # Keeping projections makes another backward graph. The first layer of a kind tries all that its kind uses.
        checked = {
            layers[0]: {self.plan.keeps_projections(layer, len(units.layers)) for layer in layers}
            for layers in kinds.values()
        }
        for layer in range(max(checked) + 1):
            subject = CheckedLayer(layer, self.mode, self.feed, self.plan)
            for probe in probes:
                run = _LayerRun(self, layer, subject, probe)
                yield from run.compare(checked[layer]) if layer in checked else ()
                run.advance()
            del subject, run  # before the next layer's arrive

    def _probes(self, seed: int) -> list[Probe]:
        """A full micro-batch of ragged rows, and a small one of equal rows, which have a kernel of their own."""
        config, units = self.mode.head.skeleton.model.config.get_text_config(), self.feed.store.units
        tokens = max(self.plan.micro_batch_tokens, _FEWEST_TOKENS)
        positions = max(0, getattr(config, "max_position_embeddings", None) or 0) or _LONGEST_ROW
        longest = (min(_LONGEST_ROW, tokens // 3, positions) - 1) | 1
        count = (tokens // longest - 1) | 1
        ragged = [longest] * (count - 2) + [longest // 3 | 1, longest // 10 | 1]
        weights = self.feed.hold(units.root) | self.feed.hold(units.embedding)
        activations = Activations(self.feed.streams, None)
        return [
            Probe(lengths, seed, self.mode, weights, activations, self.compiler)
            for lengths in (ragged, [longest // 2 | 1] * 3)
        ]


class _LayerRun:
    """One probe in one layer."""

    def __init__(self, check: _Check, layer: int, checked: CheckedLayer, probe: Probe) -> None:
        self._compiler, self._layer, self._checked, self._probe = check.compiler, layer, checked, probe
        self._fast, self._plain, self._weights = checked.fast, checked.plain, checked.plain_weights
        self._inputs, self._outputs = probe.state.inputs(layer), probe.trace.outputs_of(layer)
        self._set_training(check.dropout)

    def advance(self) -> None:
        self._probe.state.put_outputs(self._layer, self._forward()[0])
        self._probe.state.drop_inputs(self._layer, going_back=False)

    def compare(self, keeping: set[bool]) -> list[Comparison]:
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
        """Those whose experts rounding is unlikely to change. The others would drown a real fault in noise."""
        call = self._alone(row, _widened)[1]
        with _Margins(len(call.is_token)) as margins:
            self._plain.forward(UNCOMPILED, wide, call, ())
        if not margins.found:
            return call.is_token
        narrowest = torch.stack(margins.found).amin(0)
        return narrowest >= narrowest.quantile(0.7)

    @torch.no_grad()
    def _stop_dropout(self) -> None:
        """A row alone would draw other random numbers. A layer that draws none stays in the job's mode."""
        call = self._alone(self._probe.rows[-1], lambda leaf: leaf)[1]
        device = call.is_token.device
        generator = (
            torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        )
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


def _kind(template: LayerTemplate, arguments: Any) -> tuple:
    """Layers of one kind run the same code on the same shapes."""
    switches = [
        (type(module).__name__, *(each for each in vars(module).items() if isinstance(each[1], bool | str)))
        for module in template.module.eval().modules()
    ]
    shapes = [(name, each.shape, each.requires_grad) for name, each in template.module.named_parameters()]
    given = [leaf.span if isinstance(leaf, RowMask) else type(leaf) for leaf in leaves(arguments)]
    return tuple(switches), tuple(shapes), tuple(given), tuple(template.output_spec.writes)


def _gradients(
    template: LayerTemplate,
    compiler: Compiler,
    weights: Weights,
    inputs: dict[Slot, Tensor],
    call: LayerInputs,
    saved: dict[str, Tensor],
    output_gradients: OutputGradients,
) -> tuple[Results, Results]:
    """Of the weights by their own names, and of the inputs."""
    trained = {name: each for name, each in weights.items() if each.requires_grad}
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
    """Zero the others, in place."""
    tensor.movedim(tensor.shape.index(len(tokens)), -1).masked_fill_(~tokens, 0)
    return tensor


def _gradient_of(name: str) -> str:
    return f"the gradient of {name}"


def _numbered(name: str, index: int) -> str:
    return f"{name} number {index + 1}" if index else name
