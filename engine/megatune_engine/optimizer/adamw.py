"""What the AdamW kernels of the host and of the GPU share: their constants and their signature."""

from enum import Flag, auto
from typing import NamedTuple, Protocol, Self

import numpy as np

from megatune_engine.store.host_store import Arrays

BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8

# Stochastic rounding takes its noise from a hash of (key, element), so no thread count or tier can change it.
HASH_MULTIPLIERS = (0x7FEB352D, 0x846CA68B)


class AdamWConstants(NamedTuple):
    gradient_scale: np.float32  # clipping
    decay: np.float32  # what weight decay multiplies a weight by
    step_size: np.float32
    variance_correction: np.float32

    @classmethod
    def at(cls, step: int, learning_rate: float, weight_decay: float, gradient_scale: float) -> Self:
        return cls(
            np.float32(gradient_scale),
            np.float32(1 - learning_rate * weight_decay),
            np.float32(learning_rate / (1 - BETA1**step)),
            np.float32((1 - BETA2**step) ** -0.5),
        )


class Writes(Flag):
    """What a pass over the state writes. Weights and then moments, in two passes, give the bits of one pass."""

    WEIGHTS = auto()
    MOMENTS = auto()
    ALL = WEIGHTS | MOMENTS


class Kernel(Protocol):
    def __call__(
        self, arrays: Arrays, update: AdamWConstants, *, round_weights: bool, noise_key: int
    ) -> None:
        """Update `arrays` in place. `noise_key` is that of their first element."""


def as_int32(value: int) -> int:
    """The signed number with the same 32 bits: torch does little arithmetic on uint32."""
    return (value + 2**31) % 2**32 - 2**31
