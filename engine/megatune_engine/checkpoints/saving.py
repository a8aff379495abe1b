"""Saves a checkpoint atomically: it is written to a hidden folder, synced to disk, and then renamed."""

import copy
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from megatune_engine.checkpoints import adapter_export, model_export, state
from megatune_engine.checkpoints.card import CARD_NAME, render_card
from megatune_engine.checkpoints.export import Export
from megatune_engine.checkpoints.shards import Shard
from megatune_engine.checkpoints.tokenizer_export import write_tokenizer
from megatune_engine.errors import CheckpointError
from megatune_engine.models.checksums import list_files, write_sums
from megatune_engine.models.skeleton import Skeleton
from megatune_engine.reports import Reporter, SavedFile
from megatune_engine.spec import StateLayout
from megatune_engine.store.host_store import HostStore, block_layout
from megatune_engine.store.units import group_into_units
from megatune_engine.system.disk_io import ProgressCounter, run_tasks, sync_to_disk
from megatune_engine.system.disk_space import lack_of_space


class WriteError(CheckpointError):
    """The checkpoint could not be written, as when the disk is full. A later try may succeed."""


@dataclass(frozen=True)
class CheckpointBytes:
    model: int
    state: int


def checkpoint_bytes(
    skeleton: Skeleton, layout: StateLayout = "full", *, merge: bool = False
) -> CheckpointBytes:
    """A checkpoint's size, from the config alone. Extra tensors in the source's files are not counted."""
    units = group_into_units(skeleton)
    blocks = (block for unit in units.in_order for block in unit.blocks)
    headers = state.state_headers({block: block_layout(block, layout, units.dtype) for block in blocks})
    if skeleton.lora and not merge:
        model = sum(4 * spec.shape.numel() for spec in skeleton.tensors.values() if spec.trainable)
    else:
        model = skeleton.stored_bytes
    return CheckpointBytes(model, sum(header.bytes for header in headers.values()))


def save_checkpoint(
    folder: Path,
    store: HostStore,
    export: Export,
    progress: dict[str, Any] | None,
    attachments: Mapping[str, Path],
    report: Reporter,
) -> tuple[SavedFile, ...]:
    """Writes `folder/model`, whose files it returns, and with `progress` also `folder/state`."""
    if export.is_adapter:
        weights = [adapter_export.adapter_shard(export.skeleton, store)]
    else:
        weights = model_export.model_shards(export.files, export.skeleton, store, report)
    state_shards = state.state_shards(store) if progress is not None else []
    shards = weights + state_shards
    if export.skeleton.scalar_head:
        export = replace(export, tokenizer=_with_distinct_padding(export))

    _check_room(folder, shards, attachments)
    with staged(folder) as staging:
        model_folder, state_folder = staging / "model", staging / "state"
        model_folder.mkdir()
        (model_folder / CARD_NAME).write_text(render_card(export), encoding="utf-8")
        if export.is_adapter:
            adapter_export.write_adapter_config(model_folder, export)
            model_export.write_generation_config(model_folder, export)
        else:
            model_export.write_model_settings(model_folder, export, weights)
        write_tokenizer(model_folder, export, report)
        if progress is not None:
            state_folder.mkdir()
            state.write_records(state_folder, progress, attachments)

        counter = ProgressCounter(report, "saving", sum(shard.bytes for shard in shards))
        tasks = [shard.writing(model_folder, counter) for shard in weights]
        tasks += [shard.writing(state_folder, counter) for shard in state_shards]
        written = run_tasks(tasks)
        weight_files, state_files = written[: len(weights)], written[len(weights) :]
        if progress is not None:
            state.write_manifest(state_folder, list_files(state_folder, state_files))
        return write_sums(model_folder, weight_files)


def _with_distinct_padding(export: Export) -> PreTrainedTokenizerBase:
    """A classifier scores the last token that is not padding, so padding cannot be the end of a turn."""
    tokenizer, stop_token_ids = export.tokenizer, export.stop_token_ids
    candidates = (tokenizer.pad_token_id, tokenizer.unk_token_id, *tokenizer.all_special_ids)
    pad = next((each for each in candidates if each is not None and each not in stop_token_ids), None)
    if pad != tokenizer.pad_token_id:
        tokenizer = copy.deepcopy(tokenizer)
        tokenizer.pad_token_id = pad
    return tokenizer


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Gives a hidden folder to write in. It is renamed to `folder` on success, and deleted on an error."""
    staging = folder.with_name(f".{folder.name}.partial")
    try:
        shutil.rmtree(staging, ignore_errors=True)  # left by a process that was killed
        staging.mkdir(parents=True)
        yield staging
        sync_to_disk(*staging.rglob("*"), staging)
        staging.rename(folder)
    except Exception as error:
        # The tokenizer is written by Rust code, whose I/O errors are plain exceptions.
        if not isinstance(error, OSError) and "(os error " not in str(error):
            raise
        cause = getattr(error, "strerror", None) or error
        raise WriteError(f"Checkpoint {folder.name} cannot be written: {cause}.") from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    sync_to_disk(folder.parent)


def _check_room(folder: Path, shards: Sequence[Shard], attachments: Mapping[str, Path]) -> None:
    attached = sum(path.stat().st_size for path in attachments.values())
    if lack := lack_of_space(folder, sum(shard.bytes for shard in shards) + attached):
        raise WriteError(f"The disk is too full for the checkpoint: {lack}.")
