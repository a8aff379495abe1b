"""A whole model in the hub's layout, with the keys and dtypes of the files that it was loaded from."""

from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from megatune_engine.checkpoints.export import Export
from megatune_engine.checkpoints.model_code import carry_code
from megatune_engine.checkpoints.shards import Shard, TensorGroup, split_into_shards
from megatune_engine.models.conversion import Conversion
from megatune_engine.models.experts import Experts
from megatune_engine.models.generation_settings import GENERATION_CONFIG, generation_settings, stated_stop_ids
from megatune_engine.models.hub import COPIED_FILES, INDEX_NAME, ModelFiles
from megatune_engine.models.inventory import InventoryEntry, take_inventory
from megatune_engine.models.json_files import read_json, write_json
from megatune_engine.models.lora import factors_of, is_transposed, merge_factors
from megatune_engine.models.quantization import PackedTensor
from megatune_engine.models.skeleton import Skeleton
from megatune_engine.models.tensor_files import TensorHeader
from megatune_engine.models.token_rows import rows_name, with_rows
from megatune_engine.reports import Reporter


class WeightReader(Protocol):
    """Where the weights to save come from: a host store, or for a merge the model's files."""

    def read(self, name: str, *, experts: Experts = ...) -> Tensor: ...


def model_shards(files: ModelFiles, skeleton: Skeleton, store: WeightReader, report: Reporter) -> list[Shard]:
    """The weight files of a whole model, ready to be written. LoRA, if there is any, is merged."""
    inventory = take_inventory(files, skeleton, report)
    groups = [
        group for item in inventory.items + inventory.tied for group in _groups_of(item, skeleton, store)
    ]
    groups += [TensorGroup.of_one(key, source, source.read) for key, source in inventory.unused.items()]
    largest = max(groups, key=lambda group: group.bytes)
    dtype = next(iter(largest.headers.values())).dtype  # the model's main one, which a new head gets too
    for name in inventory.new_head:
        header = TensorHeader(skeleton.tensors[name].shape, dtype)
        groups.append(TensorGroup.of_one(name, header, partial(store.read, name), is_trained=True))
    return split_into_shards("model", groups)


def write_model_settings(folder: Path, export: Export, shards: Sequence[Shard]) -> None:
    """The config is the source's own JSON, edited: whatever could read the source can read the export."""
    files, skeleton = export.files, export.skeleton
    config = _without(read_json(files.folder / "config.json"), "_name_or_path", "quantization_config")
    if skeleton.scalar_head:
        config |= {"architectures": [type(skeleton.model).__name__], "id2label": {"0": "reward"}}
        config["label2id"] = {"reward": 0}
        edits: dict[str, Any] = {"pad_token_id": export.tokenizer.pad_token_id}
    else:
        edits = {"eos_token_id": write_generation_config(folder, export)}
    for part in filter(None, (config, config.get("text_config"))):
        part.update(edits)
        if export.grown_vocab_size and ("vocab_size" in part or not part.get("text_config")):
            part["vocab_size"] = export.grown_vocab_size
    write_json(folder / "config.json", config)

    if len(shards) > 1:
        places = {key: shard.name for shard in shards for key in shard.headers}
        sizes = {"total_size": sum(shard.bytes for shard in shards)}
        write_json(folder / INDEX_NAME, {"metadata": sizes, "weight_map": places})
    files.copy_files(COPIED_FILES, folder)
    for path in (folder / "config.json", *folder.glob("*processor_config.json")):
        carry_code(path, files)


def write_generation_config(folder: Path, export: Export) -> int | list[int]:
    """Returns the `eos_token_id` that it wrote: one token, or a list of several."""
    stops = stop_tokens(export)
    settings = generation_settings(export.files) | {"eos_token_id": stops[0] if len(stops) == 1 else stops}
    settings.pop("_from_model_config", None)  # which would let the model's config overrule this one
    write_json(folder / GENERATION_CONFIG, settings)
    return settings["eos_token_id"]


def stop_tokens(export: Export) -> list[int]:
    """The tokens that training put at an end, and then those that the source stopped on."""
    return list(dict.fromkeys([*export.stop_token_ids, *stated_stop_ids(export.files)]))


def _groups_of(item: InventoryEntry, skeleton: Skeleton, store: WeightReader) -> list[TensorGroup]:
    """One group for each expert that the files hold apart, and otherwise one in all."""
    from_files = _must_be_read_again(item, skeleton)
    is_trained = any(_is_trained(name, skeleton) for name in item.names.values())

    def revert(experts: Experts, conversion: Conversion) -> Iterable[Tensor]:
        if from_files:
            weights = conversion.read()
        else:
            weights = {made: store.read(name, experts=experts) for made, name in item.names.items()}
        for made, name in item.names.items():
            if skeleton.lora and factors_of(name)[0] in skeleton.tensors:
                a, b = (store.read(factor, experts=experts) for factor in factors_of(name))
                transposed = is_transposed(skeleton.model.get_submodule(name.rpartition(".")[0]))
                weights[made] = merge_factors(weights[made], a, b, skeleton.lora, transposed=transposed)
            elif (rows := rows_name(name)) in skeleton.tensors:
                weights[made] = with_rows(weights[made], skeleton.token_ids, store.read(rows))
        return conversion.revert(weights).values()

    return [
        TensorGroup(conversion.sources, partial(revert, experts, conversion), is_trained)
        for experts, conversion in item.conversion.by_expert()
    ]


def _is_trained(name: str, skeleton: Skeleton) -> bool:
    """Whether training changes this tensor, directly or through the LoRA factors or rows merged into it."""
    merged = (*factors_of(name), rows_name(name))
    return skeleton.tensors[name].trainable or any(each in skeleton.tensors for each in merged)


def _must_be_read_again(item: InventoryEntry, skeleton: Skeleton) -> bool:
    """Whether to export a frozen tensor from the source's files, because the store rounded or packed its copy."""
    sources = item.conversion.sources.values()
    specs = [skeleton.tensors[name] for name in item.names.values()]
    if any(spec.trainable for spec in specs):
        return False
    if any(isinstance(source, PackedTensor) for source in sources) or any(spec.packing for spec in specs):
        return True
    lossless = {source.dtype for source in sources} | {torch.float32}
    return all(spec.dtype not in lossless for spec in specs)


def _without(config: dict[str, Any], *keys: str) -> dict[str, Any]:
    kept = {key: value for key, value in config.items() if key not in keys}
    return {key: _without(value, *keys) if isinstance(value, dict) else value for key, value in kept.items()}
