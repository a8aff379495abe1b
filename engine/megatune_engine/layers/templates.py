"""Layer templates: transformers' own modules on the meta device, bound to weights for one call at a time."""

import contextlib
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.func import functional_call

from megatune_engine.layers.kernels import linear_attention
from megatune_engine.layers.projections import SavingLinear, costly_projections
from megatune_engine.layers.routers import Routing
from megatune_engine.layers.trees import leaves, map_leaves
from megatune_engine.store.units import Weights
from megatune_engine.system.compiler import Compiler

Arguments = dict[int | str, Any]  # of one call, by position or by keyword


@dataclass(frozen=True)
class OutputSpec:
    """What a layer hands on, with `True` for each tensor."""

    output: Any
    # It may also put tensors in a mapping that it was given, for later layers: (argument, key) to value.
    writes: dict[tuple[int | str, Hashable], Any]


def gather_arguments(args: Sequence[Any], kwargs: dict[str, Any]) -> Arguments:
    return {**dict(enumerate(args)), **kwargs}  # type: ignore[dict-item]


def tensor_flags(tree: Any) -> Any:
    """`tree` as an `OutputSpec` holds it."""
    return map_leaves(lambda leaf: True if isinstance(leaf, Tensor) else None, tree)


class LayerInputs(NamedTuple):
    arguments: Arguments
    is_token: Tensor  # which tokens are not padding
    positions: Tensor  # of each token in its row


class OutputGradients(NamedTuple):
    """The loss's gradients with respect to what a layer produced."""

    outputs: dict[int, Tensor]
    router_load: Tensor | None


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
        self._prefix = f"{path}."
        self.routers = routing.install(module) if routing else ()
        takes_positions = fused and linear_attention.install(module)
        self._parts = _Parts(tuple(output_spec.writes), self.routers, routing, takes_positions)
        projections = costly_projections(module, width)
        self.projections = tuple(projections)
        for projection in projections.values():
            SavingLinear.install(projection)

    def forward(
        self, compiler: Compiler, weights: Weights, call: LayerInputs, keep: tuple[str, ...]
    ) -> tuple[list[Any], Tensor | None, dict[str, list[Tensor]]]:
        """Its output tensors, its routers' load, and the output of each projection in `keep` that ran."""
        with self._reset_on_failure():
            return compiler.run(_forward, self.module, self._parts, self._own(weights), call, keep)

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
                *(self.module, self._parts, self._own(weights), call, saved, output_gradients, zero),
                then=lambda surrogate: torch.autograd.grad(surrogate, wanted, allow_unused=True),
            )

    @contextlib.contextmanager
    def _reset_on_failure(self) -> Iterator[None]:
        """A step that runs out of memory is repeated, so clear what the failed call left in the projections."""
        try:
            yield
        except Exception:
            for path in self.projections:
                SavingLinear.install(self.module.get_submodule(path))
            raise

    def _own(self, weights: Weights) -> Weights:
        return {name.removeprefix(self._prefix): weight for name, weight in weights.items()}


@dataclass(frozen=True)
class _Parts:
    """The same for like layers, so that one compiled graph serves them all."""

    writes: tuple[tuple[int | str, Hashable], ...]
    routers: tuple[str, ...]
    routing: Routing | None
    takes_positions: bool


def _forward(module: Any, parts: _Parts, weights: Weights, call: LayerInputs, keep: tuple[str, ...]) -> Any:
    kept: dict[str, list[Tensor]] = {path: [] for path in keep}
    for path in keep:
        module.get_submodule(path).save_to = kept[path]
    outputs, load = _apply(module, parts, weights, call)
    for path in keep:
        module.get_submodule(path).save_to = None  # an expert that got no tokens has not run
    return outputs, load, kept


def _recompute(
    module: Any,
    parts: _Parts,
    weights: Weights,
    call: LayerInputs,
    saved: dict[str, Tensor],
    output_gradients: OutputGradients,
    zero: Tensor,
) -> Any:
    """Compiled, all of the work lands in the forward graph, since the output's gradients are known beforehand.

    PyTorch never finds a function in its cache if the backward graph is empty, so `zero` puts one view there.
    """
    for path, output in saved.items():
        module.get_submodule(path).saved = output
    outputs, load = _apply(module, parts, weights, call)
    gradients = output_gradients.outputs
    injected = (_InjectGradient.apply(outputs[index], gradients[index]) for index in gradients)
    surrogate = sum(injected, start=zero.view(()))
    if load is None:
        return surrogate
    return surrogate + _InjectGradient.apply(load, output_gradients.router_load)


def _apply(module: nn.Module, parts: _Parts, weights: Weights, call: LayerInputs) -> tuple[list[Any], Any]:
    # Some layers work in place on their input, which the backward pass still needs. Compiled, the copy is free.
    arguments = {
        key: value.clone() if key in (0, "hidden_states") else value for key, value in call.arguments.items()
    }
    args = tuple(value for key, value in arguments.items() if isinstance(key, int))
    kwargs = {key: value for key, value in arguments.items() if isinstance(key, str)}
    if parts.takes_positions:
        kwargs["row_positions"] = call.positions
    output = functional_call(module, weights, args, kwargs)
    outputs = leaves([output, *(arguments[argument][key] for argument, key in parts.writes)])
    if parts.routing and parts.routers:
        return outputs, sum(
            parts.routing.load(module.get_submodule(path), call.is_token) for path in parts.routers
        )
    return outputs, None


class _InjectGradient(torch.autograd.Function):
    """Stands in for the loss when a layer is recomputed: it is 0, and its backward pass gives `output` a gradient.

    The layer's gradients need its intermediate values, but not its output. Since this never reads `output`, the
    compiler skips the matrix product that makes it (the MLP's down projection), a quarter of the recomputation.
    """

    @staticmethod
    def forward(ctx: Any, output: Tensor, gradient: Tensor) -> Tensor:
        ctx.save_for_backward(gradient)
        return torch.zeros((), device=gradient.device)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None]:
        return ctx.saved_tensors[0], None
