"""An fp32 weight as two halves: the bf16 that streams, and a signed 16-bit residual that stays on the host.

The upper half rounds ties away from zero, because ties-to-even would overflow the residual.
"""

import numpy as np
import torch
from numba import njit
from numpy import float32, int16, int32, uint16, uint32
from numpy.typing import NDArray
from torch import Tensor


def as_array(tensor: Tensor) -> NDArray:
    """A flat view for numba, which has no bf16: such a tensor appears as its bits."""
    flat = tensor.view(-1)
    return (flat.view(torch.uint16) if flat.dtype == torch.bfloat16 else flat).numpy()


def split(exact: Tensor, upper: Tensor, residual: Tensor) -> None:
    _split(as_array(exact.contiguous()), as_array(upper), as_array(residual))


def join(upper: Tensor, residual: Tensor) -> Tensor:
    exact = torch.empty(upper.shape, dtype=torch.float32)
    _join(as_array(exact), as_array(upper), as_array(residual))
    return exact


@njit(inline="always")
def halves(value: float32) -> tuple[uint16, int16]:
    pattern = float32(value).view(uint32)
    return uint16(uint32(pattern + uint32(0x8000)) >> uint32(16)), int16(pattern)


@njit(inline="always")
def whole(upper: uint16, residual: int16) -> float32:
    return uint32((uint32(upper) << uint32(16)) + int32(residual)).view(float32)


@njit(nogil=True, cache=True)
def _split(exact: NDArray[np.float32], upper: NDArray[np.uint16], residual: NDArray[np.int16]) -> None:
    for index in range(exact.size):
        upper[index], residual[index] = halves(exact[index])


@njit(nogil=True, cache=True)
def _join(exact: NDArray[np.float32], upper: NDArray[np.uint16], residual: NDArray[np.int16]) -> None:
    for index in range(exact.size):
        exact[index] = whole(upper[index], residual[index])
