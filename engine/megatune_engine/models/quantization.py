"""Finds the packed weights of FP8 and MXFP4 checkpoints, and refuses every other quantization."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from megatune_engine.errors import ModelError
from megatune_engine.models.packing import MXFP4, Codes, PackedParts, Packing
from megatune_engine.models.tensor_files import StoredTensor, TensorHeader

_FP8_CODES: dict[torch.dtype, Codes] = {torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2"}
_BYTE_SCALES = (torch.uint8, torch.float8_e8m0fnu)
_METHODS = ("fp8", "mxfp8", "mxfp4")
# What follows a weight's key, or its module's path, to name its scales. All multiply, even `_scale_inv`.
_SCALES_OF_WEIGHT = ("_scale_inv", "_scale")
_SCALES_OF_MODULE = (".scale", ".qscale_weight")  # DeepSeek-V4's and Mistral's
_ACTIVATION_SCALES = ("activation_scale", "input_scale", "qscale_act")


@dataclass(frozen=True)
class QuantizedWeight:
    """The keys of the two stored tensors that stand for one weight."""

    codes_key: str
    scales_key: str
    shape: torch.Size
    packing: Packing


@dataclass(frozen=True)
class PackedTensor(TensorHeader):
    """A quantized weight in a file. Its `dtype` is bf16, in which it is exported, but `read` may give fp32."""

    packing: Packing
    codes: StoredTensor
    scales: StoredTensor

    def read(self) -> Tensor:
        # An MXFP4 value has two significant bits and is scaled by a power of two, so bf16 holds it exactly.
        is_mxfp4 = self.packing.codes == "fp4" and self.packing.byte_scales
        dtype = torch.bfloat16 if is_mxfp4 else torch.float32
        return self.packing.unpack(self.read_parts(), self.shape, dtype)

    def read_parts(self) -> PackedParts:
        stack = self.shape[:-2]
        rows, _ = self.packing.matrix(self.shape)
        scales = self.scales.read()
        scales = torch.atleast_2d(scales.view(torch.uint8) if self.packing.byte_scales else scales.float())
        codes = self.codes.read().view(torch.uint8).view(*stack, rows, -1)
        return PackedParts(codes, scales.expand(*stack, *scales.shape[-2:]))


SourceTensor = StoredTensor | PackedTensor


def quantization_of(config: PreTrainedConfig) -> dict[str, Any]:
    """The model's `quantization_config`, which is empty if it has none. Refuses any method but FP8 and MXFP4."""
    found = (getattr(part, "quantization_config", None) for part in (config, config.get_text_config()))
    settings: dict[str, Any] = next(filter(None, found), {})
    if settings and (method := settings.get("quant_method")) not in _METHODS:
        raise ModelError(
            f"This model is quantized with {method or 'a method that its config does not name'}. Only FP8 "
            "and MXFP4 can be dequantized for training: start from the model that this one was made from.",
            param="model",
        )
    return settings


def with_scales_attached(
    stored: dict[str, StoredTensor], config: PreTrainedConfig
) -> dict[str, SourceTensor]:
    """`stored`, with each quantized weight and its scales as one tensor."""
    tensors: dict[str, SourceTensor] = dict(stored)
    for name, weight in find_quantized(stored, config).items():
        codes, scales = stored[weight.codes_key], stored[weight.scales_key]
        tensors[name] = PackedTensor(weight.shape, torch.bfloat16, weight.packing, codes, scales)
        for key in {weight.codes_key, weight.scales_key} - {name}:
            del tensors[key]
    if quantization_of(config):
        return {key: tensor for key, tensor in tensors.items() if not key.endswith(_ACTIVATION_SCALES)}
    return tensors


def find_quantized(
    headers: Mapping[str, TensorHeader], config: PreTrainedConfig
) -> dict[str, QuantizedWeight]:
    """Each quantized weight by its plain name. Refuses one whose scales are missing or do not fit it."""
    settings = quantization_of(config)
    weights = {}
    for key, header in headers.items():
        # An FP8 model may keep its experts as FP4, two values to an int8, as DeepSeek-V4 does.
        if header.dtype in _FP8_CODES or (settings and header.dtype == torch.int8):
            weights[key] = _scaled_by_block(key, headers, settings.get("weight_block_size"))
        elif key.endswith("_blocks") and (name := key.removesuffix("_blocks")) + "_scales" in headers:
            if len(header.shape) != 4 or header.shape[:-1] != headers[f"{name}_scales"].shape:
                raise ModelError(f"{key} and its scales are not shaped as MXFP4 experts are.", param="model")
            experts, outputs, blocks, block_bytes = header.shape
            shape = torch.Size((experts, blocks * block_bytes * 2, outputs))
            packing = replace(MXFP4, block=(1, 2 * block_bytes), transposed=True)
            weights[name] = QuantizedWeight(key, f"{name}_scales", shape, packing)
    return weights


def _scaled_by_block(
    key: str, headers: Mapping[str, TensorHeader], stated_block: list[int] | None
) -> QuantizedWeight:
    known_names = [key + suffix for suffix in _SCALES_OF_WEIGHT]
    if key.endswith(".weight"):
        known_names += [key.removesuffix(".weight") + suffix for suffix in _SCALES_OF_MODULE]
    scales_key = next((name for name in known_names if name in headers), None)
    if scales_key is None:
        raise ModelError(
            f"{key} is quantized to {headers[key].dtype}, but no scale is stored with it under a known name: "
            f"{', '.join(known_names)}. Start from the model that this one was made from.",
            param="model",
        )
    shape = headers[key].shape
    if headers[key].dtype == torch.int8:
        shape = torch.Size((*shape[:-1], 2 * shape[-1]))
    block = _block_shape(key, shape, headers[scales_key].shape, stated_block)
    codes, byte_scales = _FP8_CODES.get(headers[key].dtype, "fp4"), headers[scales_key].dtype in _BYTE_SCALES
    return QuantizedWeight(key, scales_key, shape, Packing(codes, block, byte_scales))


def _block_shape(key: str, shape: torch.Size, grid: torch.Size, stated: list[int] | None) -> tuple[int, int]:
    """The rows and columns that share a scale. The last block of a stated shape may be a partial one."""
    one_grid_a_matrix = len(grid) == len(shape) and grid[:-2] == shape[:-2]
    if len(shape) >= 2 and (grid.numel() == 1 or one_grid_a_matrix):
        sizes, counts = shape[-2:], (1, 1, *grid)[-2:]
        blocks = stated and tuple(math.ceil(size / side) for size, side in zip(sizes, stated, strict=True))
        if stated and blocks == counts:
            return stated[0], stated[1]
        if all(size % count == 0 for size, count in zip(sizes, counts, strict=True)):
            return sizes[0] // counts[0], sizes[1] // counts[1]
    raise ModelError(f"{key} is {list(shape)}, which its {list(grid)} scales do not tile.", param="model")
