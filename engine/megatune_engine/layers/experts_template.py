"""A layer's experts as a template of their own, and a way to run the layer without them."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from megatune_engine.layers.expert_groups import Routed, as_group
from megatune_engine.layers.injection import InjectGradient
from megatune_engine.store.units import Weights, relative_to
from megatune_engine.system.compiler import UNCOMPILED, Compiler


class ExpertsTemplate:
    def __init__(self, module: Any, path: str) -> None:
        self.module, self.count, self._path = module, module.num_experts, path
        # Not a hook: each hook has its own id, so every layer would be compiled separately.
        module.__class__ = _skippable(module.__class__)
        self.reset()

    def reset(self) -> None:
        self.module.given_output = self.module.routed = None

    def forward(self, compiler: Compiler, group: Weights, copies: Routed) -> Tensor:
        """The output of a group of experts for each copy of a token, times that copy's routing weight."""
        compiler = _compiler_for(copies, compiler)
        with as_group(self.module, _size_of(group)):
            return compiler.run(_forward, self.module, relative_to(self._path, group), copies)

    def backward(
        self, compiler: Compiler, group: Weights, copies: Routed, gradient: Tensor, wanted: Sequence[Tensor]
    ) -> Sequence[Tensor]:
        """Recompute `forward`, and return the gradients of `wanted`, given the `gradient` of its output."""
        zero = torch.zeros(1, device=gradient.device, requires_grad=True)
        compiler = _compiler_for(copies, compiler)
        with as_group(self.module, _size_of(group)):
            return compiler.run(
                _recompute,
                self.module,
                relative_to(self._path, group),
                copies,
                compiler.mark_dynamic(gradient, len(gradient)),
                zero,
                then=lambda surrogate: torch.autograd.grad(surrogate, wanted, materialize_grads=True),
            )


def _size_of(group: Weights) -> int:
    return len(next(iter(group.values())))


def _compiler_for(copies: Routed, compiler: Compiler) -> Compiler:
    """A single copy runs uncompiled, since the compiler would make a separate graph for a size of 1."""
    for tensor in copies:
        compiler.mark_dynamic(tensor, len(tensor))
    return compiler if len(copies.hidden) > 1 else UNCOMPILED


def _forward(module: nn.Module, weights: Weights, copies: Routed) -> Tensor:
    return functional_call(module, weights, tuple(copies))


def _recompute(module: nn.Module, weights: Weights, copies: Routed, gradient: Tensor, zero: Tensor) -> Tensor:
    return zero.view(()) + InjectGradient.apply(_forward(module, weights, copies), gradient)


@functools.cache
def _skippable(experts_class: Any) -> type[nn.Module]:
    class SkippableExperts(experts_class):
        """If it has a `given_output`, the next call returns that, and leaves its arguments in `routed`."""

        given_output: Tensor | None

        def forward(self, *args: Any, **kwargs: Any) -> Tensor:
            if self.given_output is None:
                return super().forward(*args, **kwargs)
            self.routed = (*args, *kwargs.values())
            output, self.given_output = torch.zeros_like(self.routed[0]) + self.given_output, None
            return output

    return SkippableExperts
