"""Spare GPU memory keeps the outputs of a layer's widening projections, which are most of its recompute."""

from typing import Any

import torch
from torch import Tensor, nn


def widening_projections(layer: nn.Module, width: int) -> dict[str, nn.Linear]:
    return {
        path: module
        for path, module in layer.named_modules()
        if type(module) is nn.Linear and module.in_features == width < module.out_features
    }


class Projection(nn.Linear):
    """Both attributes concern the next call alone, and hold nothing between a layer's calls."""

    keep_in: list[Tensor] | None
    recalled: Tensor | None

    @classmethod
    def adopt(cls, module: Any) -> None:
        module.__class__ = cls
        module.keep_in = module.recalled = None

    def forward(self, hidden: Tensor) -> Tensor:
        output = super().forward(hidden)
        if self.keep_in is not None:
            self.keep_in.append(output.clone())
        if self.recalled is not None:
            output = _Substitute.apply(output, self.recalled)
        self.keep_in = self.recalled = None
        return output


class _Substitute(torch.autograd.Function):
    """The value of `recalled` with the gradient of `output`, which nothing reads, so the compiler drops it."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, recalled: Tensor) -> Tensor:
        return recalled.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None
