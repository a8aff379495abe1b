"""Layer templates: transformers' own modules on the meta device, bound to weights for one call at a time."""

import contextlib
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.func import functional_call

from megatune_engine.layers.expert_groups import Routed
from megatune_engine.layers.experts_template import ExpertsTemplate
from megatune_engine.layers.injection import InjectGradient
from megatune_engine.layers.kernels import linear_attention
from megatune_engine.layers.projections import SavingLinear, costly_projections
from megatune_engine.layers.routers import Routing
from megatune_engine.layers.trees import leaves, map_leaves
from megatune_engine.models.experts import separable_experts
from megatune_engine.store.units import Weights, relative_to
from megatune_engine.system.compiler import Compiler

Arguments = dict[int | str, Any]  # of one call, by position or by keyword


@dataclass(frozen=True)
class OutputSpec:
    """The structure of what a layer returns, with `True` in the place of each tensor."""

    output: Any
    # It may also put tensors in a mapping that it was given, for later layers: (argument, key) to value.
    writes: dict[tuple[int | str, Hashable], Any]
    # Its experts' output is added to its first output as it is, and used nowhere else.
    adds_experts: bool = False


def gather_arguments(args: Sequence[Any], kwargs: dict[str, Any]) -> Arguments:
    return {**dict(enumerate(args)), **kwargs}  # type: ignore[dict-item]


def tensor_flags(tree: Any) -> Any:
    """`tree` with `True` for each tensor and None for any other leaf, as in an `OutputSpec`."""
    return map_leaves(lambda leaf: True if isinstance(leaf, Tensor) else None, tree)


class LayerInputs(NamedTuple):
    arguments: Arguments
    is_token: Tensor  # which tokens are not padding
    positions: Tensor  # of each token in its row
    experts_output: Tensor | None = None  # if given, the experts do not run


class LayerOutputs(NamedTuple):
    outputs: list[Any]
    router_load: Tensor | None
    projections: dict[str, list[Tensor]]  # the output of each that was to be kept, and ran
    routed: Routed | None  # for experts that did not run


class OutputGradients(NamedTuple):
    """The loss's gradients with respect to what a layer produced."""

    outputs: dict[int, Tensor]
    router_load: Tensor | None
    routed: Routed | None = None  # of the tokens and their weights, for these choices of experts


class LayerTemplate:
    def __init__(
        self,
        module: nn.Module,
        path: str,
        output_spec: OutputSpec,
        routing: Routing | None,
        width: int,
        fused: bool,
    ) -> None:
        self.module, self.output_spec = module, output_spec
        self._path = path
        self.routers = routing.install(module) if routing else ()
        takes_positions = fused and linear_attention.install(module)
        experts = separable_experts(module)
        self.experts = (
            ExpertsTemplate(module.get_submodule(experts), f"{path}.{experts}") if experts else None
        )
        self._parts = _Parts(tuple(output_spec.writes), self.routers, routing, takes_positions, experts)
        projections = costly_projections(module, width)
        self.projections = tuple(projections)
        for projection in projections.values():
            SavingLinear.install(projection)

    def forward(
        self, compiler: Compiler, weights: Weights, call: LayerInputs, keep: tuple[str, ...]
    ) -> LayerOutputs:
        """Run the layer. It also returns the outputs of the projections whose paths are in `keep`."""
        own = relative_to(self._path, weights)
        with self._reset_on_failure():
            found: Any = compiler.run(_forward, self.module, self._parts, own, call, keep)
        outputs, load, projections, routed = found
        return LayerOutputs(outputs, load, projections, routed and Routed(*routed))

    def backward(
        self,
        compiler: Compiler,
        weights: Weights,
        call: LayerInputs,
        saved: dict[str, Tensor],
        output_gradients: OutputGradients,
        wanted: Sequence[Tensor],
    ) -> Sequence[Tensor | None]:
        """Recompute the layer, and return the gradients of `wanted`: weights, or tensors in `call`."""
        zero = torch.zeros(1, device=call.is_token.device, requires_grad=True)
        with self._reset_on_failure():
            return compiler.run(
                _recompute,
                self.module,
                self._parts,
                relative_to(self._path, weights),
                call,
                saved,
                output_gradients,
                zero,
                then=lambda surrogate: torch.autograd.grad(surrogate, wanted, allow_unused=True),
            )

    @contextlib.contextmanager
    def _reset_on_failure(self) -> Iterator[None]:
        """A step that runs out of memory is repeated, so clear what the failed call left in the modules."""
        try:
            yield
        except Exception:
            for path in self.projections:
                SavingLinear.install(self.module.get_submodule(path))
            if self.experts:
                self.experts.reset()
            raise


@dataclass(frozen=True)
class _Parts:
    """What compiled code must know of a layer. It is equal for layers of one kind, so they share a graph."""

    writes: tuple[tuple[int | str, Hashable], ...]
    routers: tuple[str, ...]
    routing: Routing | None
    takes_positions: bool
    experts: str | None


def _forward(module: Any, parts: _Parts, weights: Weights, call: LayerInputs, keep: tuple[str, ...]) -> Any:
    kept: dict[str, list[Tensor]] = {path: [] for path in keep}
    for path in keep:
        module.get_submodule(path).save_to = kept[path]
    outputs, load, routed = _apply(module, parts, weights, call)
    for path in keep:
        module.get_submodule(path).save_to = None  # an expert that got no tokens has not run
    return outputs, load, kept, routed


def _recompute(
    module: Any,
    parts: _Parts,
    weights: Weights,
    call: LayerInputs,
    saved: dict[str, Tensor],
    output_gradients: OutputGradients,
    zero: Tensor,
) -> Any:
    """Run the layer again, and return a surrogate loss whose backward pass gives its outputs `output_gradients`.

    Those gradients are known beforehand, so the compiler puts all of the work into the forward graph. PyTorch never
    finds a function in its cache if the backward graph is empty, so `zero` puts one view there.
    """
    for path, output in saved.items():
        module.get_submodule(path).saved = output
    outputs, load, routed = _apply(module, parts, weights, call)
    gradients = output_gradients.outputs
    injected = (InjectGradient.apply(outputs[index], gradients[index]) for index in gradients)
    surrogate = sum(injected, start=zero.view(()))
    if output_gradients.routed is not None:
        surrogate = surrogate + _inject_into_routed(Routed(*routed), output_gradients.routed)
    if load is None:
        return surrogate
    return surrogate + InjectGradient.apply(load, output_gradients.router_load)


def _apply(module: Any, parts: _Parts, weights: Weights, call: LayerInputs) -> tuple[list[Any], Any, Any]:
    # Some layers work in place on their input, which the backward pass still needs. Compiled, the copy is free.
    arguments = {
        key: value.clone() if key in (0, "hidden_states") else value for key, value in call.arguments.items()
    }
    args = tuple(value for key, value in arguments.items() if isinstance(key, int))
    kwargs = {key: value for key, value in arguments.items() if isinstance(key, str)}
    if parts.takes_positions:
        kwargs["row_positions"] = call.positions
    routed = load = None
    if call.experts_output is None:
        output = functional_call(module, weights, args, kwargs)
    else:
        experts = module.get_submodule(parts.experts)
        experts.given_output = call.experts_output
        output = functional_call(module, weights, args, kwargs)
        routed, experts.routed = experts.routed, None
    outputs = leaves([output, *(arguments[argument][key] for argument, key in parts.writes)])
    if parts.routing and parts.routers:
        load = sum(parts.routing.load(module.get_submodule(path), call.is_token) for path in parts.routers)
    return outputs, load, routed


def _inject_into_routed(routed: Routed, gradients: Routed) -> Tensor:
    """Another graph may list a token's experts in another order, so the weights' gradients are matched by expert."""
    is_same = _numbered(routed.chosen)[:, :, None] == _numbered(gradients.chosen)[:, None, :]
    of_weights = (is_same * gradients.weights[:, None, :]).sum(-1)
    into_hidden = InjectGradient.apply(routed.hidden, gradients.hidden)
    return into_hidden + InjectGradient.apply(routed.weights, of_weights)


def _numbered(chosen: Tensor) -> Tensor:
    """A number for each of a token's choices, which differs even where it chose one expert twice.

    LongCat does that: for each of its experts that compute nothing, it names a real one, with a weight of 0.
    """
    repeats = (chosen[:, :, None] == chosen[:, None, :]).tril(-1).sum(-1)
    return chosen * chosen.shape[1] + repeats
