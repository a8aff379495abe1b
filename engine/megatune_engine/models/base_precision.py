"""Which of a model's frozen tensors stay packed, and in which format."""

import dataclasses
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from megatune_engine.models.experts import find_experts, projection_names
from megatune_engine.models.lora import plain_name
from megatune_engine.models.packing import FP8, MXFP4, NF4, Packing
from megatune_engine.models.quantization import quantization_of
from megatune_engine.models.skeleton import Skeleton

_QUANTIZED_ON_LOADING = {"fp8": FP8, "nf4": NF4}


def with_packing(skeleton: Skeleton, stored: Mapping[str, Packing] | None = None) -> Skeleton:
    """`stored` is how the files hold each packed tensor. Without it, the config says what to expect."""
    packings = dict(expected_packings(skeleton) if stored is None else stored)
    precision = skeleton.lora.base_precision if skeleton.lora else "auto"
    if precision == "bf16":
        packings = {}
    elif wanted := _QUANTIZED_ON_LOADING.get(precision):
        for name in _products(skeleton):
            if name not in packings or packings[name].bits > wanted.bits:
                packings[name] = wanted
    tensors = {
        name: dataclasses.replace(spec, packing=packings.get(name) if can_pack(skeleton, name) else None)
        for name, spec in skeleton.tensors.items()
    }
    return dataclasses.replace(skeleton, tensors=tensors)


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


def quantized_to(skeleton: Skeleton) -> str | None:
    """The format, if any tensor is held less exactly than its file holds it."""
    if not skeleton.lora or not (wanted := _QUANTIZED_ON_LOADING.get(skeleton.lora.base_precision)):
        return None
    stored = expected_packings(skeleton)
    lossy = (name not in stored or stored[name].bits > wanted.bits for name in _products(skeleton))
    return str(wanted) if any(lossy) else None


def expected_packings(skeleton: Skeleton) -> dict[str, Packing]:
    """What a checkpoint with this config usually holds. It is for planning before the weights are downloaded."""
    config = skeleton.model.config
    if not (settings := quantization_of(config)):
        return {}
    method, products = settings["quant_method"], _products(skeleton)
    rows, columns = settings.get("weight_block_size") or FP8.block
    of_linear = (
        Packing("e4m3", (1, 32), byte_scales=True) if method == "mxfp8" else Packing("e4m3", (rows, columns))
    )
    has_fp4_experts = method == "mxfp4" or getattr(config.get_text_config(), "expert_dtype", None) == "fp4"
    left_out = _pattern_of_unconverted(settings)
    packings = {}
    for name, experts in products.items():
        if left_out.search(plain_name(name)):
            continue
        if experts and has_fp4_experts:
            packings[name] = dataclasses.replace(MXFP4, transposed=experts.is_transposed)
        elif method != "mxfp4":
            packings[name] = of_linear
    return packings


def _pattern_of_unconverted(settings: Mapping[str, Any]) -> re.Pattern[str]:
    paths = [re.escape(path).replace(r"\*", "[^.]*") for path in settings.get("modules_to_not_convert") or ()]
    return re.compile(rf"(^|\.)({'|'.join(paths)})(\.|$)")


def _products(skeleton: Skeleton) -> dict[str, Any]:
    """The weights of the layers' matrix products, each with its module if that holds experts.

    Routers are left out: they are small, and a little rounding changes which experts a token gets.
    """
    found: dict[str, Any] = {}
    for index, layer in enumerate(skeleton.model.get_submodule(skeleton.layers_path)):
        prefix, experts = f"{skeleton.layers_path}.{index}", find_experts(layer)
        beside_experts = {path.rpartition(".")[0] for path in experts}
        for path, module in layer.named_modules():
            if path in experts:
                found |= {f"{prefix}.{path}.{name}": module for name in projection_names(module)}
            elif isinstance(module, nn.Linear | Conv1D) and ".lora_" not in path:
                parent = path.removesuffix(".base_layer").rpartition(".")[0]
                if parent not in beside_experts and "router" not in path:
                    found[f"{prefix}.{path}.weight"] = None
    return {name: module for name, module in found.items() if name in skeleton.tensors}
