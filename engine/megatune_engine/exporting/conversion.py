"""Turns a checkpoint into a merged model or a GGUF file, on the CPU and a few tensors at a time."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Final

import torch

from megatune_engine.checkpoints.card import CARD_NAME, read_card, render_card
from megatune_engine.checkpoints.loading import frozen_skeleton
from megatune_engine.checkpoints.saving import WriteError, staged
from megatune_engine.errors import CapacityError, ConfigError
from megatune_engine.exporting.capacity import require_room
from megatune_engine.exporting.gguf import GgufExport
from megatune_engine.exporting.llama_cpp import LlamaCpp
from megatune_engine.exporting.merging import Merge
from megatune_engine.exporting.spec import DEFAULT_QUANTIZATION, ConversionSpec
from megatune_engine.models.adapter import Adapter
from megatune_engine.models.architecture import is_reward_model
from megatune_engine.models.checksums import write_sums
from megatune_engine.models.hub import ModelFiles, locate
from megatune_engine.models.hub_errors import with_retries
from megatune_engine.reports import Reporter, Saved, SavedFile
from megatune_engine.system.disk_space import is_disk_full


def convert(spec: ConversionSpec, *, folder: Path, report: Reporter) -> None:
    """Saves the result as `folder/step-000000`, in place of any that an earlier attempt left."""
    step, scratch = folder / "step-000000", folder / "converting"
    for leftover in (step, scratch):
        shutil.rmtree(leftover, ignore_errors=True)
    files = with_retries(lambda: locate(spec.model), report)
    try:
        if spec.format == "merged":
            saved = _save_merged(files, step, report)
        else:
            saved = _save_gguf(spec, files, step, scratch, report)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    kind: Final = "model" if spec.format == "merged" else "gguf"
    report(Saved(0, step, saved, kind, resumable=False, final=True, metrics={}))


def _save_merged(files: ModelFiles, step: Path, report: Reporter) -> tuple[SavedFile, ...]:
    if files.source.adapter is None:
        raise ConfigError(f"{files.name} is a whole model, with no adapter to merge.", param="format")
    merge = Merge(files, frozen_skeleton(files, torch.float32, scalar_head=_has_scalar_head(files)), report)
    require_room(step, disk_bytes=merge.disk_bytes, host_bytes=merge.host_bytes)
    with _model_folder(step) as folder:
        _, tables = read_card(files.source.adapter)
        (folder / CARD_NAME).write_text(render_card(merge.export, tables), encoding="utf-8")
        return write_sums(folder, merge.write(folder))


def _save_gguf(
    spec: ConversionSpec, files: ModelFiles, step: Path, scratch: Path, report: Reporter
) -> tuple[SavedFile, ...]:
    if _has_scalar_head(files):
        raise ConfigError(
            "This is a reward model, and only a model that writes text can be exported as GGUF.",
            param="format",
        )
    llama_cpp = LlamaCpp.find(spec.llama_cpp_dir, report)
    kind = spec.quantization or DEFAULT_QUANTIZATION
    export = GgufExport(files, frozen_skeleton(files, torch.float32), kind, llama_cpp, report)
    export.require_room(step)
    with _model_folder(step) as folder:
        scratch.mkdir()
        return write_sums(folder, export.write(folder, scratch))


def _has_scalar_head(files: ModelFiles) -> bool:
    adapter = files.source.adapter
    return is_reward_model(files.config) or bool(adapter and Adapter.open(adapter).has_scalar_head)


@contextmanager
def _model_folder(step: Path) -> Iterator[Path]:
    """Gives a folder that becomes `step/model` if all goes well."""
    try:
        with staged(step) as staging:
            (staging / "model").mkdir()
            yield staging / "model"
    except WriteError as error:
        if is_disk_full(error.__cause__):
            raise CapacityError("The worker's disk filled up during the export.", param="format") from error
        raise
