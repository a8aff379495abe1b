"""Says where each of a skeleton's tensors lies in a model's files. Loading and exporting both follow it."""

from dataclasses import dataclass

import torch
from transformers import PreTrainedModel

from megatune_engine.errors import ModelError
from megatune_engine.models.architecture import empty_model, is_within
from megatune_engine.models.conversion import Conversion, Source, find_conversions
from megatune_engine.models.hub import ModelFiles
from megatune_engine.models.lora import is_factor, plain_name
from megatune_engine.models.new_rows import ExtendedTable
from megatune_engine.models.packing import Packing
from megatune_engine.models.skeleton import Skeleton
from megatune_engine.models.token_rows import is_token_rows, table_names
from megatune_engine.reports import Reporter


@dataclass(frozen=True)
class InventoryEntry:
    conversion: Conversion
    names: dict[str, str]  # the skeleton's name for each tensor that the conversion makes


@dataclass(frozen=True)
class Inventory:
    items: list[InventoryEntry]
    tied: list[InventoryEntry]  # tied tensors that the files hold a second time
    unused: dict[str, Source]  # by key: tensors that text does not go through, which an export copies
    new_head: list[str]  # the tensors of a scalar head that the files lack


def take_inventory(files: ModelFiles, skeleton: Skeleton, report: Reporter) -> Inventory:
    """Reads no tensor, yet refuses files in which one is missing or has the wrong shape."""
    # transformers' conversion rules expect a model as it builds it, so they get a new one, without LoRA's modules.
    scalar_head, trusted = skeleton.scalar_head, files.source.trust_remote_code
    model = empty_model(files.config, torch.float32, scalar_head=scalar_head, trust_remote_code=trusted)
    conversions, unexpected = find_conversions(model, files.open_weights(report))
    if files.stored_vocab_size:
        _extend_tables(files, model, conversions)
    every_name = {name: name for name in skeleton.tensors} | skeleton.aliases
    names = {
        plain_name(alias): name
        for alias, name in every_name.items()
        if not (is_factor(name) or is_token_rows(name))
    }

    items: list[InventoryEntry] = []
    tied: list[InventoryEntry] = []
    found: set[str] = set()
    # A reward model leaves behind what it has no place for, the language head above all.
    unused: dict[str, Source] = {} if skeleton.scalar_head else dict(unexpected)
    for conversion in conversions:
        if conversion.first_name not in names:
            unused |= conversion.sources
            continue
        shapes = conversion.dry_run()
        item = InventoryEntry(conversion, {made: names[made] for made in shapes})
        for made, name in item.names.items():
            _check_fit(files, skeleton, conversion, name, shapes[made])
        (tied if found.issuperset(item.names.values()) else items).append(item)
        found.update(item.names.values())

    missing = [name for name in dict.fromkeys(names.values()) if name not in found]
    new_head = [name for name in missing if skeleton.scalar_head and is_within(name, skeleton.head_path)]
    if lacking := [plain_name(name) for name in missing if name not in new_head]:
        more = f" and {len(lacking) - 3} more" if len(lacking) > 3 else ""
        raise ModelError(
            f"The weights of {files.name} lack {', '.join(lacking[:3])}{more}, which its config calls for.",
            param="model",
        )
    return Inventory(items, tied, unused, new_head)


def stored_packings(inventory: Inventory) -> dict[str, Packing]:
    """The tensors that can stay packed as the files hold them, by their names in the skeleton."""
    found = {item.names[item.conversion.first_name]: item.conversion.packing() for item in inventory.items}
    return {name: packing for name, packing in found.items() if packing}


def _extend_tables(files: ModelFiles, model: PreTrainedModel, conversions: list[Conversion]) -> None:
    """Gives the embedding and the head their rows for the added tokens.

    A table whose size is not the one in the files' own config is left alone, so that `_check_fit` refuses it.
    """
    tables = table_names(model)
    names = {*tables, *(name.removesuffix("weight") + "bias" for name in tables)}
    size = files.config.get_text_config().vocab_size
    for conversion in conversions:
        for key, source in conversion.sources.items():
            if conversion.first_name in names and source.shape[0] == files.stored_vocab_size:
                assert not isinstance(source, ExtendedTable)
                shape = torch.Size([size, *source.shape[1:]])
                conversion.sources[key] = ExtendedTable(shape, source.dtype, source, files.new_tokens)


def _check_fit(
    files: ModelFiles, skeleton: Skeleton, conversion: Conversion, name: str, shape: torch.Size
) -> None:
    spec = skeleton.tensors[name]
    if shape != spec.shape:
        raise ModelError(
            f"In {files.name}, {plain_name(name)} is {list(shape)}, "
            f"but its config calls for {list(spec.shape)}.",
            param="model",
        )
    for key, source in conversion.sources.items():
        if spec.dtype.is_floating_point and not source.dtype.is_floating_point:
            raise ModelError(f"In {files.name}, {key} is quantized to {source.dtype}.", param="model")
