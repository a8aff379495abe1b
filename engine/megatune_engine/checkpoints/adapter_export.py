"""A LoRA adapter in peft's format."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatune_engine.checkpoints.export import Export
from megatune_engine.checkpoints.shards import Shard, TensorGroup
from megatune_engine.models.adapter import CONFIG_NAME, PRECISION_NAME, WEIGHTS_NAME, adapter_key, as_saved
from megatune_engine.models.experts import FACTOR_SUFFIXES
from megatune_engine.models.json_files import write_json
from megatune_engine.models.lora import is_transposed, last_name
from megatune_engine.models.skeleton import Skeleton
from megatune_engine.models.tensor_files import TensorHeader
from megatune_engine.models.token_rows import ROWS, is_token_rows
from megatune_engine.store.host_store import HostStore


def adapter_shard(skeleton: Skeleton, store: HostStore) -> Shard:
    """peft reads one file, and keeps adapters in fp32."""

    def read(name: str) -> Tensor:
        return as_saved(name, store.read(name))

    groups = []
    for name, spec in skeleton.tensors.items():
        if spec.trainable:
            header = TensorHeader(as_saved(name, torch.empty(spec.shape, device="meta")).shape, torch.float32)
            key = adapter_key(name, skeleton.model)
            groups.append(TensorGroup.of_one(key, header, partial(read, name), is_trained=True))
    return Shard(WEIGHTS_NAME, groups)


def write_adapter_config(folder: Path, export: Export) -> None:
    """Writes only the settings that are needed, so that older releases of peft and other readers accept it."""
    skeleton, lora = export.skeleton, export.skeleton.lora
    assert lora
    assert lora.target_modules
    config: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if skeleton.scalar_head else "CAUSAL_LM",
        "base_model_name_or_path": export.base_name,
        "revision": export.files.revision,
        "inference_mode": True,
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "lora_dropout": lora.dropout,
        "bias": "none",
        "target_modules": _shortest_targets(skeleton, lora.target_modules),
        "fan_in_fan_out": is_transposed(skeleton.model.get_submodule(lora.target_modules[0])),
        "modules_to_save": [skeleton.head_path] if skeleton.scalar_head else None,
    }
    if tables := [name.removesuffix(f".{ROWS}") for name in skeleton.tensors if is_token_rows(name)]:
        config["trainable_token_indices"] = dict.fromkeys(tables, skeleton.token_ids)
    if lora.experts:
        first = FACTOR_SUFFIXES[0]
        config["target_parameters"] = [
            name.removesuffix(first) for name in skeleton.tensors if name.endswith(first)
        ]
    write_json(folder / CONFIG_NAME, config)
    if lora.base_precision != "auto":
        write_json(folder / PRECISION_NAME, {"base_precision": lora.base_precision})


def _shortest_targets(skeleton: Skeleton, paths: tuple[str, ...]) -> list[str]:
    """Bare names, unless peft would also find them in a vision tower, or take them to mean fused experts."""
    names = set(map(last_name, paths))
    named = {path for path, _ in skeleton.model.named_modules() if last_name(path) in names}
    has_experts = any(len(spec.shape) > 2 for spec in skeleton.tensors.values())
    return sorted(names) if named == set(paths) and not has_experts else list(paths)
