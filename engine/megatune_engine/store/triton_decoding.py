"""`Packing.unpack_into` as one pass on the GPU, with the same bits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatune_engine.models.packing import PackedParts, Packing, byte_scales, byte_values

_VALUES_A_PROGRAM = 4096


def decode_fused(packing: Packing, parts: PackedParts, out: Tensor) -> None:
    (rows, columns), (high, wide) = out.shape[-2:], packing.block
    codes, scales = (part.reshape(-1, *part.shape[-2:]) for part in parts)
    with torch.cuda.device(out.device):
        _decode[triton.cdiv(rows * columns, _VALUES_A_PROGRAM), len(codes)](
            codes,
            scales,
            out,
            byte_values(packing.codes, out.device),
            byte_scales(out.device),
            codes.stride(0),
            scales.stride(0),
            rows * columns,
            # Known as it compiles, these turn each division into a multiplication.
            columns=columns,
            high=high,
            wide=wide,
            two_a_byte=packing.bits == 4,
            scales_are_bytes=packing.byte_scales,
            length=_VALUES_A_PROGRAM,
        )


@triton.jit
def _decode(
    codes,
    scales,
    out,
    value_table,
    scale_table,
    codes_stride,
    scales_stride,
    size,
    columns: tl.constexpr,
    high: tl.constexpr,
    wide: tl.constexpr,
    two_a_byte: tl.constexpr,
    scales_are_bytes: tl.constexpr,
    length: tl.constexpr,
):
    piece, matrix = tl.program_id(0), tl.program_id(1).to(tl.int64)
    places = piece * length + tl.arange(0, length)
    inside = places < size
    codes += matrix * codes_stride
    if two_a_byte:
        pairs = piece * (length // 2) + tl.arange(0, length // 2)
        byte = tl.load(codes + pairs, mask=pairs < (size + 1) // 2, other=0).to(tl.int32)
        values = tl.interleave(tl.load(value_table + 2 * byte), tl.load(value_table + 2 * byte + 1))
    else:
        values = tl.load(value_table + tl.load(codes + places, mask=inside, other=0).to(tl.int32))
    block = places // columns // high * ((columns + wide - 1) // wide) + places % columns // wide
    scale = tl.load(scales + matrix * scales_stride + block, mask=inside, other=0)
    multiplier = tl.load(scale_table + scale.to(tl.int32)) if scales_are_bytes else scale
    tl.store(out + matrix * size + places, (values * multiplier).to(out.dtype.element_ty), mask=inside)
