"""Stateless layers: transformers' own modules on the meta device, bound to weights for one call at a time."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from megatune_engine.streaming.compiler import Compiler
from megatune_engine.streaming.routers import Routing
from megatune_engine.streaming.trees import leaves, map_leaves
from megatune_engine.streaming.weight_feed import Weights

Arguments = dict[int | str, Any]  # of one call, by position or by keyword


@dataclass(frozen=True)
class Signature:
    """What a layer hands on, with `True` for each tensor."""

    output: Any
    # It may also put tensors in a mapping that it was given, for later layers: (argument, key) to value.
    writes: dict[tuple[int | str, Hashable], Any]


def gather_arguments(args: Sequence[Any], kwargs: dict[str, Any]) -> Arguments:
    return {**dict(enumerate(args)), **kwargs}  # type: ignore[dict-item]


class Template:
    """Its outputs are the leaves of its signature, in order, and then its routers' load if it has routers."""

    def __init__(self, module: nn.Module, path: str, signature: Signature, routing: Routing | None) -> None:
        self.module, self.signature = module, signature
        self._prefix = f"{path}."
        self._shape = _Shape(tuple(signature.writes), routing.listen(module) if routing else (), routing)

    @property
    def routes(self) -> bool:
        return bool(self._shape.routers)

    def forward(self, compiler: Compiler, weights: Weights, arguments: Arguments, real: Tensor) -> list[Any]:
        return compiler.run(_apply, self.module, self._shape, self._own(weights), arguments, real)

    def backward(
        self,
        compiler: Compiler,
        weights: Weights,
        arguments: Arguments,
        real: Tensor,
        output_gradients: dict[int, Tensor],
        wanted: Sequence[Tensor],
    ) -> Sequence[Tensor | None]:
        """Recompute the layer, and return the gradients of `wanted`: weights, or tensors in `arguments`."""
        return compiler.run(
            _apply_for_gradients,
            *(self.module, self._shape, self._own(weights), arguments, real, output_gradients),
            then=lambda anchor: torch.autograd.grad(anchor, wanted, allow_unused=True),
        )

    def _own(self, weights: Weights) -> Weights:
        return {name.removeprefix(self._prefix): weight for name, weight in weights.items()}


@dataclass(frozen=True)
class _Shape:
    """The same for like layers, so that one compiled graph serves them all."""

    writes: tuple[tuple[int | str, Hashable], ...]
    routers: tuple[str, ...]
    routing: Routing | None


def _apply(
    module: nn.Module, shape: _Shape, weights: Weights, arguments: Arguments, real: Tensor
) -> list[Any]:
    # Some layers work in place on their input, which the backward pass still needs. Compiled, the copy is free.
    arguments = {
        **arguments,
        **{key: arguments[key].clone() for key in (0, "hidden_states") if key in arguments},
    }
    args = tuple(value for key, value in arguments.items() if isinstance(key, int))
    kwargs = {key: value for key, value in arguments.items() if isinstance(key, str)}
    output = functional_call(module, weights, args, kwargs)
    outputs = leaves([output, *(arguments[argument][key] for argument, key in shape.writes)])
    if shape.routing and shape.routers:
        outputs.append(sum(shape.routing.load(module.get_submodule(path), real) for path in shape.routers))
    return outputs


def _apply_for_gradients(
    module: nn.Module,
    shape: _Shape,
    weights: Weights,
    arguments: Arguments,
    real: Tensor,
    output_gradients: dict[int, Tensor],
) -> Any:
    outputs = _apply(module, shape, weights, arguments, real)
    return sum(_Anchor.apply(outputs[index], gradient) for index, gradient in output_gradients.items())


class _Anchor(torch.autograd.Function):
    """A zero whose backward pass hands `output` its gradient.

    It never reads `output`, so the compiler drops the layer's last projection: a quarter of the recompute.
    """

    @staticmethod
    def forward(ctx: Any, output: Tensor, gradient: Tensor) -> Tensor:
        ctx.save_for_backward(gradient)
        return torch.zeros((), device=gradient.device)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return ctx.saved_tensors[0], None


def outline(tree: Any) -> Any:
    """`tree` as a `Signature` holds it."""
    return map_leaves(lambda leaf: True if isinstance(leaf, Tensor) else None, tree)
