"""Presents FP8 and MXFP4 checkpoints as plain ones, and refuses every other quantization."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from megatune_engine.errors import ModelError
from megatune_engine.models.tensor_files import StoredTensor, TensorHeader

_FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
_FP8_SCALES = ("_scale_inv", "_scale")  # both multiply, despite the first one's name
_ACTIVATION_SCALES = ("activation_scale", "input_scale")
_FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


@dataclass(frozen=True)
class Dequantized(TensorHeader):
    """Its dtype is bf16, in which it is exported; `read` rounds nothing."""

    read: Callable[[], Tensor]


SourceTensor = StoredTensor | Dequantized


def quantization_of(config: PreTrainedConfig) -> dict[str, Any]:
    """The settings of a quantization that can be undone, which are empty if there is none."""
    found = (getattr(part, "quantization_config", None) for part in (config, config.get_text_config()))
    settings: dict[str, Any] = next(filter(None, found), {})
    if settings and (method := settings.get("quant_method")) not in ("fp8", "mxfp4"):
        raise ModelError(
            f"This model is quantized with {method or 'a method that its config does not name'}. Only FP8 "
            "and MXFP4 can be dequantized for training: start from the model that this one was made from.",
            param="model",
        )
    return settings


def dequantized(stored: dict[str, StoredTensor], config: PreTrainedConfig) -> dict[str, SourceTensor]:
    """`stored`, with each quantized weight and its scales as one tensor."""
    settings = quantization_of(config)
    tensors: dict[str, SourceTensor] = dict(stored)
    for key, weight in stored.items():
        if weight.dtype in _FP8_DTYPES:
            scale_key = next((key + suffix for suffix in _FP8_SCALES if key + suffix in stored), None)
            if scale_key is None:
                raise ModelError(f"{key} is stored in FP8, but no scale is stored with it.", param="model")
            block = _block_shape(
                key, weight.shape, stored[scale_key].shape, settings.get("weight_block_size")
            )
            read = partial(_read_fp8, weight, stored[scale_key], block)
            tensors[key] = Dequantized(weight.shape, torch.bfloat16, read)
            del tensors[scale_key]
        elif settings and key.endswith(_ACTIVATION_SCALES):
            del tensors[key]
        elif key.endswith("_blocks") and (name := key.removesuffix("_blocks")) + "_scales" in stored:
            scales = stored[f"{name}_scales"]
            if len(weight.shape) != 4 or weight.shape[:-1] != scales.shape:
                raise ModelError(f"{key} and its scales are not shaped as MXFP4 experts are.", param="model")
            experts, outputs, blocks, block_bytes = weight.shape
            shape = torch.Size((experts, blocks * block_bytes * 2, outputs))
            tensors[name] = Dequantized(shape, torch.bfloat16, partial(_read_mxfp4, weight, scales, shape))
            del tensors[key], tensors[f"{name}_scales"]
    return tensors


def _block_shape(key: str, shape: torch.Size, grid: torch.Size, stated: list[int] | None) -> tuple[int, ...]:
    """The rows and columns that share a scale. The last block of a stated shape may be a partial one."""
    if len(shape) >= 2 and (grid.numel() == 1 or len(grid) == len(shape)):
        sizes, counts = shape[-2:], (1, 1, *grid)[-2:]
        blocks = stated and tuple(math.ceil(size / side) for size, side in zip(sizes, stated, strict=True))
        if stated and blocks == counts:
            return tuple(stated)
        if all(size % count == 0 for size, count in zip(sizes, counts, strict=True)):
            return tuple(size // count for size, count in zip(sizes, counts, strict=True))
    raise ModelError(f"{key} is {list(shape)}, which its {list(grid)} scales do not tile.", param="model")


def _read_fp8(weight: StoredTensor, scales: StoredTensor, block: tuple[int, ...]) -> Tensor:
    values = weight.read().float()
    grid = torch.atleast_2d(_as_multipliers(scales.read()))
    by_column = grid.repeat_interleave(block[1], dim=-1)[..., : values.shape[-1]]
    for rows, scale in zip(values.split(block[0], dim=-2), by_column.split(1, dim=-2), strict=True):
        rows.mul_(scale)
    return values


def _read_mxfp4(blocks: StoredTensor, scales: StoredTensor, shape: torch.Size) -> Tensor:
    nibbles = torch.tensor([*_FP4_MAGNITUDES, *(-value for value in _FP4_MAGNITUDES)])
    pairs = torch.cartesian_prod(nibbles, nibbles).flip(1)  # by byte: the low nibble's value comes first
    values = torch.empty(shape, dtype=torch.bfloat16)  # exact: two significant bits times a power of two
    for expert, packed, scale in zip(values, blocks.read(), _as_multipliers(scales.read()), strict=True):
        expert.copy_((pairs[packed.int()].flatten(-2) * scale[..., None]).flatten(1).T)
    return values


def _as_multipliers(scales: Tensor) -> Tensor:
    """A scale of one byte is a power of two."""
    return (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()
