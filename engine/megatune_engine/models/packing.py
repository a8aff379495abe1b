"""Packed weights: codes of 4 or 8 bits, and one scale for each block of them.

A matrix is one run of bytes, first its scales and then its codes. A stack of experts has one such run for each expert,
so that any of them can be uploaded alone.
"""

import functools
import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numba import njit
from numpy.typing import NDArray
from torch import Tensor

Codes = Literal["e4m3", "e5m2", "fp4", "nf4"]

_FP8_DTYPES = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
_FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
# The quantiles of a normal distribution that the QLoRA paper lists, in fp32.
_NF4_VALUES = (
    *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
)
_NF4_HALFWAY = (np.array(_NF4_VALUES[:-1], np.float32) + np.array(_NF4_VALUES[1:], np.float32)) / 2
_TINY = np.finfo(np.float32).tiny
_ALIGNMENT = 16  # bytes
_VALUES_AT_ONCE = 2**21  # quantizing in pieces of this size keeps the temporaries in the CPU's cache


class PackedParts(NamedTuple):
    codes: Tensor  # bytes: (..., rows, bytes a row)
    scales: Tensor  # (..., rows of blocks, blocks a row)


@dataclass(frozen=True)
class Packing:
    codes: Codes
    block: tuple[int, int]  # the rows and columns that share a scale. The last block may be a partial one
    byte_scales: bool = False  # each scale is a power of two in one byte (E8M0), and not an fp32
    transposed: bool = False  # the model wants the transpose of each stored matrix

    def __str__(self) -> str:
        return {"fp4": "mxfp4", "nf4": "nf4"}.get(self.codes, "fp8")

    @property
    def bits(self) -> int:
        return 8 if self.codes in _FP8_DTYPES else 4

    def matrix(self, shape: torch.Size) -> tuple[int, int]:
        """The rows and columns that are stored. NF4's blocks run on from one row into the next."""
        rows, columns = shape[-2:]
        if self.codes == "nf4":
            return 1, rows * columns
        return (columns, rows) if self.transposed else (rows, columns)

    def stored_shape(self, shape: torch.Size) -> torch.Size:
        """The shape of the uint8 tensor that holds a packed tensor of this `shape`."""
        return torch.Size((*shape[:-2], sum(map(_aligned, self._part_bytes(shape)))))

    def parts(self, stored: Tensor, shape: torch.Size) -> PackedParts:
        """Views of `stored`, which holds a tensor of this `shape`, or some of its experts."""
        (rows, _), (scale_bytes, code_bytes) = self.matrix(shape), self._part_bytes(shape)
        scales = stored[..., :scale_bytes].view(torch.uint8 if self.byte_scales else torch.float32)
        codes = stored.narrow(-1, _aligned(scale_bytes), code_bytes)
        return PackedParts(codes.unflatten(-1, (rows, -1)), scales.unflatten(-1, self._grid(shape)))

    def unpack(self, parts: PackedParts, shape: torch.Size, dtype: torch.dtype = torch.float32) -> Tensor:
        out = torch.empty((*parts.codes.shape[:-2], *self.matrix(shape)), dtype=dtype)
        self.unpack_into(parts, out)
        return self.as_weight(out, shape)

    def unpack_into(self, parts: PackedParts, out: Tensor) -> None:
        """Each value is a code's value times its scale in fp32, rounded once to the dtype of `out`."""
        if out.ndim > 2:  # a matrix at a time, to bound the memory that this takes
            for codes, scales, matrix in zip(*parts, out, strict=True):
                self.unpack_into(PackedParts(codes, scales), matrix)
            return
        (rows, columns), (high, wide) = out.shape, self.block
        values = F.embedding(parts.codes.int(), byte_values(self.codes, out.device)).flatten(1)[:, :columns]
        scales = byte_scales(out.device)[parts.scales.int()] if self.byte_scales else parts.scales
        by_row = scales.repeat_interleave(high, 0)[:rows]
        out.copy_(values.mul_(by_row.repeat_interleave(wide, 1)[:, :columns]))

    def as_weight(self, matrices: Tensor, shape: torch.Size) -> Tensor:
        """A view of what `unpack_into` has filled, as the model wants it."""
        return matrices.mT if self.transposed else matrices.view(*matrices.shape[:-2], *shape[-2:])

    def _grid(self, shape: torch.Size) -> tuple[int, int]:
        rows, columns = self.matrix(shape)
        return math.ceil(rows / self.block[0]), math.ceil(columns / self.block[1])

    def _part_bytes(self, shape: torch.Size) -> tuple[int, int]:
        rows, columns = self.matrix(shape)
        scales = math.prod(self._grid(shape)) * (1 if self.byte_scales else 4)
        return scales, rows * math.ceil(columns * self.bits / 8)


FP8 = Packing("e4m3", (128, 128))  # as DeepSeek-V3 and Qwen3 are published
NF4 = Packing("nf4", (1, 64))  # as bitsandbytes packs it, without a second quantization of the scales
MXFP4 = Packing("fp4", (1, 32), byte_scales=True)


def quantize(weight: Tensor, packing: Packing, into: PackedParts) -> None:
    """Absmax quantization to `FP8` or `NF4`: each block's largest magnitude becomes the largest code."""
    if weight.ndim > 2:
        for matrix, codes, scales in zip(weight, *into, strict=True):
            quantize(matrix, packing, PackedParts(codes, scales))
        return
    convert = {FP8: _to_fp8, NF4: _to_nf4}[packing]
    high, wide = packing.block
    if packing == NF4:
        pieces = zip(
            weight.flatten().split(_VALUES_AT_ONCE),
            into.codes.split(_VALUES_AT_ONCE // 2, -1),
            into.scales.split(_VALUES_AT_ONCE // wide, -1),
            strict=True,
        )
    else:  # one row of blocks at a time
        pieces = zip(weight.split(high), into.codes.split(high), into.scales.split(1), strict=True)
    for values, codes, scales in pieces:
        found = convert(values.float())
        codes.copy_(found.codes)
        scales.copy_(found.scales)


@functools.cache
def byte_values(codes: Codes, device: torch.device) -> Tensor:
    """For each of the 256 bytes, the one or two values that it holds, in their order."""
    if codes in _FP8_DTYPES:
        return torch.arange(256, dtype=torch.uint8).view(_FP8_DTYPES[codes]).float()[:, None].to(device)
    nibbles = torch.tensor(
        _NF4_VALUES if codes == "nf4" else [*_FP4_MAGNITUDES, *(-m for m in _FP4_MAGNITUDES)]
    )
    high_first = torch.cartesian_prod(nibbles, nibbles)
    return (high_first if codes == "nf4" else high_first.flip(1)).contiguous().to(device)


@functools.cache
def byte_scales(device: torch.device) -> Tensor:
    return torch.arange(256, dtype=torch.uint8).view(torch.float8_e8m0fnu).float().to(device)


def _to_fp8(matrix: Tensor) -> PackedParts:
    (rows, columns), (high, wide) = matrix.shape, FP8.block
    padded = F.pad(matrix, (0, -columns % wide, 0, -rows % high))
    blocks = padded.unflatten(1, (-1, wide)).unflatten(0, (-1, high))
    largest = blocks.abs().amax((1, 3), keepdim=True)
    scales = (largest / torch.finfo(torch.float8_e4m3fn).max).clamp(min=float(_TINY))
    codes = (blocks / scales).to(torch.float8_e4m3fn).view(torch.uint8).reshape(padded.shape)
    return PackedParts(codes[:rows, :columns], scales[:, 0, :, 0])


def _to_nf4(values: Tensor) -> PackedParts:
    blocks = F.pad(values, (0, -len(values) % NF4.block[1])).view(-1, NF4.block[1])
    codes, scales = torch.empty((len(blocks), NF4.block[1] // 2), dtype=torch.uint8), torch.empty(len(blocks))
    _nearest_nf4(blocks.numpy(), codes.numpy(), scales.numpy())
    return PackedParts(codes.view(1, -1)[:, : math.ceil(len(values) / 2)], scales[None])


@njit(nogil=True, cache=True)
def _nearest_nf4(blocks: NDArray[np.float32], codes: NDArray[np.uint8], scales: NDArray[np.float32]) -> None:
    """Writes each value's nearest NF4 code, in one pass over memory where torch would take fifteen.

    A block that is not finite gets a NaN scale, so that quantizing does not hide the damage.
    """
    nearest = np.empty(blocks.shape[1], np.int32)
    for number in range(len(blocks)):
        block, largest = blocks[number], np.float32(0)
        for value in block:
            largest = max(largest, abs(value))
        scales[number] = largest if np.isfinite(block.sum()) else np.nan
        inverse = np.float32(1) / max(largest, _TINY)
        for index in range(len(block)):
            scaled, count = block[index] * inverse, np.int32(0)
            for level in range(15):
                count += np.int32(scaled > _NF4_HALFWAY[level])
            nearest[index] = count
        for pair in range(codes.shape[1]):
            codes[number, pair] = nearest[2 * pair] << 4 | nearest[2 * pair + 1]


def _aligned(size: int) -> int:
    return math.ceil(size / _ALIGNMENT) * _ALIGNMENT
