"""Selective activation checkpointing: with GPU memory to spare, a layer saves its most costly results.

These are the outputs of its projections: those of attention, and the MLP's gate, up and down projections.
"""

from typing import Any

import torch
from torch import Tensor, nn


def costly_projections(layer: nn.Module, width: int) -> dict[str, nn.Linear]:
    """The linear modules whose outputs are worth saving: those with at least half as many inputs as the model is wide.

    Saving one output value spares a multiplication for each input, so a narrow projection repays too little.
    """
    linear = {path: module for path, module in layer.named_modules() if type(module) is nn.Linear}
    return {path: each for path, each in linear.items() if 2 * each.in_features >= width}


class SavingLinear(nn.Linear):
    """Its next call appends its output to `save_to`, or returns `saved` in its place. Each call clears both."""

    save_to: list[Tensor] | None
    saved: Tensor | None

    @classmethod
    def install(cls, module: Any) -> None:
        module.__class__ = cls
        module.save_to = module.saved = None

    def forward(self, hidden: Tensor) -> Tensor:
        output = super().forward(hidden)
        if self.save_to is not None:
            self.save_to.append(output.clone())
        if self.saved is not None:
            output = _Substitute.apply(output, self.saved)
        self.save_to = self.saved = None
        return output


class _Substitute(torch.autograd.Function):
    """Has the value of `saved` and the gradient of `output`. Nothing reads `output`, so the compiler skips it."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, saved: Tensor) -> Tensor:
        return saved.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None
