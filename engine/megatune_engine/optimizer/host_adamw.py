"""AdamW on the host's cores. numba vectorizes it, and compiles one version for each state layout.

Every constant must be a float32, or the loop widens to float64 and loses half of its lanes.
"""

from collections.abc import Callable
from typing import Any

from numba import njit, prange, types
from numba.extending import overload
from numpy import float32, int16, sqrt, uint32
from numpy.typing import NDArray

from megatune_engine.optimizer.adamw import BETA1, BETA2, EPSILON, HASH_MULTIPLIERS, AdamWConstants, Writes
from megatune_engine.store.bits import as_array, halves, whole
from megatune_engine.store.host_store import Arrays


def update_on_host(
    arrays: Arrays,
    update: AdamWConstants,
    *,
    round_weights: bool,
    noise_key: int,
    writes: Writes = Writes.ALL,
) -> None:
    parts = {part: as_array(array) for part, array in arrays.present.items()}
    _kernel(
        **{"residual": None} | parts,
        update=update,
        round_weights=round_weights,
        key=uint32(noise_key),
        writes_weights=Writes.WEIGHTS in writes,
        writes_moments=Writes.MOMENTS in writes,
    )


@njit(parallel=True, nogil=True, cache=True, error_model="numpy")
def _kernel(
    weight: NDArray,
    gradient: NDArray,
    mean: NDArray,
    variance: NDArray,
    residual: NDArray | None,
    update: AdamWConstants,
    round_weights: bool,
    key: uint32,
    writes_weights: bool,
    writes_moments: bool,
) -> None:
    gradient_scale, decay, step_size, variance_correction = update
    for index in prange(weight.size):
        noise = _hash(uint32(index + key))
        g = _load(gradient, None, index) * gradient_scale
        m = float32(BETA1) * _load(mean, None, index) + float32(1 - BETA1) * g
        v = float32(BETA2) * _load(variance, None, index) + float32(1 - BETA2) * g * g
        if writes_weights:
            w = _load(weight, residual, index) * decay
            w -= step_size * m / (sqrt(v) * variance_correction + float32(EPSILON))
            if round_weights:
                w = _round(w, _hash(noise))
            _store(weight, residual, index, w, uint32(0))
        if writes_moments:
            _store(mean, None, index, m, noise)
            _store(variance, None, index, v, uint32(noise >> uint32(16)))


@njit(inline="always")
def _hash(x: uint32) -> uint32:
    x = uint32(uint32(x ^ (x >> uint32(16))) * uint32(HASH_MULTIPLIERS[0]))
    x = uint32(uint32(x ^ (x >> uint32(15))) * uint32(HASH_MULTIPLIERS[1]))
    return uint32(x ^ (x >> uint32(16)))


@njit(inline="always")
def _round(value: float32, noise: uint32) -> float32:
    """To one of the two nearest bf16 values, so that the expected result is `value`."""
    return uint32((float32(value).view(uint32) + (noise & uint32(0xFFFF))) & uint32(0xFFFF0000)).view(float32)


def _load(array: NDArray, residual: NDArray | None, index: int) -> Any:
    """An element as fp32. numba picks the body by the types of the arrays."""


def _store(array: NDArray, residual: NDArray | None, index: int, value: float32, noise: uint32) -> None:
    """The inverse of `_load`, rounding stochastically where bits must be lost."""


@overload(_load)
def _load_by_type(array, residual, index) -> Callable:  # type: ignore[no-untyped-def]
    if array.dtype == types.float32:
        return lambda array, residual, index: array[index]
    if residual is types.none:
        return lambda array, residual, index: whole(array[index], int16(0))
    return lambda array, residual, index: whole(array[index], residual[index])


@overload(_store)
def _store_by_type(array, residual, index, value, noise) -> Callable:  # type: ignore[no-untyped-def]
    def exact(array, residual, index, value, noise):  # type: ignore[no-untyped-def]
        array[index] = value

    def rounded(array, residual, index, value, noise):  # type: ignore[no-untyped-def]
        array[index], _ = halves(_round(value, noise))

    def in_halves(array, residual, index, value, noise):  # type: ignore[no-untyped-def]
        array[index], residual[index] = halves(value)

    if array.dtype == types.float32:
        return exact
    return rounded if residual is types.none else in_halves
