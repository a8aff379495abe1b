"""Writes a checkpoint beside its place, syncs it, and moves it there in one step."""

import copy
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from megatune_engine.checkpoints import adapter_export, model_export, state
from megatune_engine.checkpoints.card import Lineage, TrainingSummary, render_card
from megatune_engine.checkpoints.shards import Shard
from megatune_engine.errors import CheckpointError
from megatune_engine.models.checksums import file_sum, write_sums
from megatune_engine.models.hub import ModelFiles
from megatune_engine.models.skeleton import Skeleton
from megatune_engine.reports import Reporter, SavedFile
from megatune_engine.spec import StateLayout
from megatune_engine.store.host_store import HostStore, block_layout
from megatune_engine.store.units import group_into_units
from megatune_engine.system.threads import ProgressCounter, run_tasks

_SMALL_FILES_BYTES = 64 * 2**20  # the tokenizer, mostly


@dataclass(frozen=True)
class Export:
    """All that the downloaded model is made of, besides its weights."""

    files: ModelFiles
    tokenizer: PreTrainedTokenizerBase
    stop_token_ids: Sequence[int]
    summary: TrainingSummary
    merge: bool = False  # a LoRA adapter into a whole model


@dataclass(frozen=True)
class CheckpointBytes:
    model: int
    state: int


def checkpoint_bytes(
    skeleton: Skeleton, layout: StateLayout = "full", *, merge: bool = False
) -> CheckpointBytes:
    """From the config alone, so tensors that the source holds beyond its config are not counted."""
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
    skeleton: Skeleton,
    store: HostStore,
    export: Export,
    *,
    progress: dict[str, Any] | None,
    attachments: Mapping[str, Path],
    report: Reporter,
) -> tuple[SavedFile, ...]:
    """Writes `folder/model`, whose files it returns, and with `progress` also `folder/state`."""
    files, tokenizer, stop_token_ids = export.files, export.tokenizer, export.stop_token_ids
    is_adapter = skeleton.lora is not None and not export.merge
    if is_adapter:
        weights = [adapter_export.adapter_shard(skeleton, store)]
    else:
        weights = model_export.model_shards(files, skeleton, store, report)
    tensors = state.state_shards(store) if progress is not None else []
    if skeleton.scalar_head:
        tokenizer = _with_distinct_padding(tokenizer, stop_token_ids)
    earlier_base = skeleton.adapter.base_name if skeleton.adapter else None
    lineage = Lineage(
        base_name=earlier_base or files.name,
        revision=files.revision,
        earlier_adapter=files.name if skeleton.adapter else None,
        is_on_hub=files.snapshot is not None,
        is_adapter=is_adapter,
        is_reward_model=skeleton.scalar_head,
        pad_token_id=tokenizer.pad_token_id,
    )

    with _staged(folder) as staging:
        _check_room(staging, weights + tensors, attachments)
        model_folder, state_folder = staging / "model", staging / "state"
        tokenizer.save_pretrained(model_folder)
        (model_folder / "README.md").write_text(render_card(export.summary, lineage), encoding="utf-8")
        if is_adapter:
            adapter_export.write_adapter_config(model_folder, skeleton, lineage.base_name, lineage.revision)
            model_export.write_generation_config(model_folder, files, stop_token_ids)
        else:
            model_export.write_model_settings(
                model_folder,
                files,
                skeleton,
                weights,
                stop_token_ids=stop_token_ids,
                pad_token_id=tokenizer.pad_token_id,
            )
        if progress is not None:
            state_folder.mkdir()
            state.write_records(state_folder, progress, attachments)

        counter = ProgressCounter(report, "saving", sum(shard.bytes for shard in weights + tensors))
        tasks = [shard.writing(model_folder, counter) for shard in weights]
        written = run_tasks(tasks + [shard.writing(state_folder, counter) for shard in tensors])
        if progress is not None:
            state.write_manifest(state_folder, _list_files(state_folder, written[len(weights) :]))
        summed = _list_files(model_folder, written[: len(weights)])
        write_sums(model_folder, summed)
        return _list_files(model_folder, summed)


def _with_distinct_padding(
    tokenizer: PreTrainedTokenizerBase, stop_token_ids: Sequence[int]
) -> PreTrainedTokenizerBase:
    """A classifier scores the last token that is not padding, so padding cannot be the end of a turn."""
    candidates = (tokenizer.pad_token_id, tokenizer.unk_token_id, *tokenizer.all_special_ids)
    pad = next((each for each in candidates if each is not None and each not in stop_token_ids), None)
    if pad != tokenizer.pad_token_id:
        tokenizer = copy.deepcopy(tokenizer)
        tokenizer.pad_token_id = pad
    return tokenizer


@contextmanager
def _staged(folder: Path) -> Iterator[Path]:
    """Gives a folder that becomes `folder` if all goes well, and vanishes if not."""
    staging = folder.with_name(f".{folder.name}.partial")
    try:
        shutil.rmtree(staging, ignore_errors=True)  # left by a process that was killed
        staging.mkdir(parents=True)
        yield staging
        for path in (*staging.rglob("*"), staging):
            _sync(path)
        staging.rename(folder)
        _sync(folder.parent)
    except OSError as error:
        raise CheckpointError(f"Checkpoint {folder.name} cannot be written: {error.strerror}.") from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _check_room(folder: Path, shards: Sequence[Shard], attachments: Mapping[str, Path]) -> None:
    attached = sum(path.stat().st_size for path in attachments.values())
    needed = sum(shard.bytes for shard in shards) + attached + _SMALL_FILES_BYTES
    if needed > (free := shutil.disk_usage(folder).free):
        raise CheckpointError(
            f"A checkpoint takes {needed / 1e9:.2f} GB, and the disk has {free / 1e9:.2f} GB free. "
            "Free some, or set resumable to false to save only the weights."
        )


def _list_files(folder: Path, known: Sequence[SavedFile]) -> tuple[SavedFile, ...]:
    """Every file with its sum. Those that are `known` are not read again."""
    by_name = {file.name: file for file in known}
    paths = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
    return tuple(
        by_name.get(name) or SavedFile(name, path.stat().st_size, file_sum(path))
        for name, path in sorted(paths.items())
    )


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
