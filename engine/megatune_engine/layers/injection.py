"""How a recomputed layer gets the gradients of its outputs."""

from typing import Any

import torch
from torch import Tensor


class InjectGradient(torch.autograd.Function):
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
