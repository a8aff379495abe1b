"""Which of a model's frozen tensors stay packed, and in which format."""

import dataclasses
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from megatune_engine.models.experts import find_experts, find_stacks
from megatune_engine.models.lora import is_transposed, plain_name
from megatune_engine.models.packing import FP8, MXFP4, NF4, Packing
from megatune_engine.models.quantization import quantization_of
from megatune_engine.models.skeleton import Skeleton

_QUANTIZED_ON_LOADING = {"fp8": FP8, "nf4": NF4}
_MXFP8 = Packing("e4m3", (1, 32), byte_scales=True)


def with_packing(skeleton: Skeleton, stored: Mapping[str, Packing] | None = None) -> Skeleton:
    """`skeleton`, with a packing for each frozen tensor that `lora.base_precision` keeps or makes quantized.

    `stored` says how the model's files hold their quantized tensors. Without it, that is guessed from the config.
    """
    packings = dict(expected_packings(skeleton) if stored is None else stored)
    precision = skeleton.lora.base_precision if skeleton.lora else "auto"
    quantized_to = None
    if precision == "bf16":
        packings = {}
    elif wanted := _QUANTIZED_ON_LOADING.get(precision):
        for name in _matmul_weights(skeleton):
            if name not in packings or packings[name].bits > wanted.bits:
                packings[name], quantized_to = wanted, precision
    tensors = {
        name: dataclasses.replace(spec, packing=packings.get(name) if can_pack(skeleton, name) else None)
        for name, spec in skeleton.tensors.items()
    }
    return dataclasses.replace(skeleton, tensors=tensors, quantized_to=quantized_to)


def can_pack(skeleton: Skeleton, name: str) -> bool:
    spec = skeleton.tensors[name]
    return name.startswith(f"{skeleton.layers_path}.") and not spec.trainable and len(spec.shape) >= 2


def packed_as(skeleton: Skeleton) -> str | None:
    """The format of most of the packed parameters."""
    counts: Counter[str] = Counter()
    for spec in skeleton.tensors.values():
        if spec.packing:
            counts[str(spec.packing)] += spec.shape.numel()
    return counts.most_common(1)[0][0] if counts else None


def expected_packings(skeleton: Skeleton) -> dict[str, Packing]:
    """What a checkpoint with this config usually holds. It is for planning before the weights are downloaded."""
    config = skeleton.model.config
    if not (settings := quantization_of(config)):
        return {}
    method = settings["quant_method"]
    rows, columns = settings.get("weight_block_size") or FP8.block
    of_linear = _MXFP8 if method == "mxfp8" else Packing("e4m3", (rows, columns))
    has_fp4_experts = method == "mxfp4" or getattr(config.get_text_config(), "expert_dtype", None) == "fp4"
    left_out = _pattern_of_unconverted(settings)
    packings = {}
    for name, experts in _matmul_weights(skeleton).items():
        if left_out.search(plain_name(name)):
            continue
        if experts and has_fp4_experts:
            packings[name] = dataclasses.replace(MXFP4, transposed=is_transposed(experts))
        elif method != "mxfp4":
            packings[name] = of_linear
    return packings


def _pattern_of_unconverted(settings: Mapping[str, Any]) -> re.Pattern[str]:
    paths = [re.escape(path).replace(r"\*", "[^.]*") for path in settings.get("modules_to_not_convert") or ()]
    return re.compile(rf"(^|\.)({'|'.join(paths)})(\.|$)")


def _matmul_weights(skeleton: Skeleton) -> dict[str, Any]:
    """The weights of the layers' matrix products, each with its module if that holds experts.

    Routers are left out: they are small, and a little rounding changes which experts a token gets.
    """
    found: dict[str, Any] = {}
    for index, layer in enumerate(skeleton.model.get_submodule(skeleton.layers_path)):
        prefix, stacks = f"{skeleton.layers_path}.{index}", find_stacks(layer)
        found |= {f"{prefix}.{name}": module for name, module in stacks.items()}
        beside_experts = {path.rpartition(".")[0] for path in find_experts(layer)}
        for path, module in layer.named_modules():
            if not isinstance(module, nn.Linear | Conv1D) or ".lora_" in path:
                continue
            parent = path.removesuffix(".base_layer").rpartition(".")[0]
            if not (parent in beside_experts or {"gate", "router"} & set(path.split("."))):
                found[f"{prefix}.{path}.weight"] = None
    return {name: module for name, module in found.items() if name in skeleton.tensors}
