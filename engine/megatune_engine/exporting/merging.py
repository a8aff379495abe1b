"""Merges a saved adapter into its base model, from files to files.

It shares its writing code with a job that ends with `lora.merge`, so both give the same bytes. A job has the whole
model in its host store. A merge has no store: it reads each tensor from the files just before writing it.
"""

from functools import lru_cache
from pathlib import Path

from torch import Tensor

from megatune_engine.checkpoints.export import Export
from megatune_engine.checkpoints.model_export import model_shards, write_model_settings
from megatune_engine.checkpoints.shards import Shard
from megatune_engine.checkpoints.tokenizer_export import write_tokenizer
from megatune_engine.errors import ModelError, TrainingError
from megatune_engine.models.architecture import is_within
from megatune_engine.models.checksums import verify_weights
from megatune_engine.models.experts import Experts
from megatune_engine.models.generation_settings import stated_stop_ids
from megatune_engine.models.hub import ModelFiles
from megatune_engine.models.inventory import Inventory, take_inventory
from megatune_engine.models.lora import is_factor
from megatune_engine.models.skeleton import Skeleton
from megatune_engine.models.token_rows import is_token_rows
from megatune_engine.reports import Reporter, SavedFile
from megatune_engine.system.disk_io import ProgressCounter, run_tasks

_COPIES = 3  # of a tensor, in fp32: as it is read, widened, and merged
_OTHER_THREADS_BYTES = 2**30  # of tensors in fp32, beside the largest
_CACHED_FACTORS = 16  # A and B for each writing thread, which asks for a stack once for each expert


class Merge:
    """`files` must name an adapter, and `skeleton` is their `frozen_skeleton`."""

    def __init__(self, files: ModelFiles, skeleton: Skeleton, report: Reporter) -> None:
        self._report = report
        self.export = Export(
            files=files,
            skeleton=skeleton,
            tokenizer=files.load_tokenizer(),
            stop_token_ids=stated_stop_ids(files),
            merge=True,
            # Only a card needs these, and a merge's card copies them from the adapter's.
            method="",
            settings={},
            data_sha256="",
            step=0,
            metrics={},
        )
        weights = _WeightsInFiles(skeleton, take_inventory(files, skeleton, report))
        self._shards = model_shards(files, skeleton, weights, report)

    @property
    def disk_bytes(self) -> int:
        return sum(shard.bytes for shard in self._shards)

    @property
    def host_bytes(self) -> int:
        peaks = [shard.peak_bytes for shard in self._shards]
        return _COPIES * min(sum(peaks), max(peaks) + _OTHER_THREADS_BYTES)

    def write_settings(self, folder: Path, shards: list[Shard] | None = None) -> None:
        """The config, the tokenizer, and with `shards` their index."""
        folder.mkdir(parents=True, exist_ok=True)
        write_model_settings(folder, self.export, shards or [])
        write_tokenizer(folder, self.export, self._report)

    def write(self, folder: Path) -> list[SavedFile]:
        """Writes everything but the card, and returns the weight files."""
        verify_weights(self.export.files.folder, self._report)
        self.write_settings(folder, self._shards)
        counter = ProgressCounter(self._report, "converting", self.disk_bytes)
        try:
            return run_tasks([shard.writing(folder, counter) for shard in self._shards])
        except TrainingError as error:
            raise ModelError(
                "With this adapter merged, some weights are not finite in the base model's dtype. Use the adapter "
                "without merging it.",
                param="format",
            ) from error


class _WeightsInFiles:
    """A `WeightReader` that reads from the files of the base model and of the adapter."""

    def __init__(self, skeleton: Skeleton, inventory: Inventory) -> None:
        assert skeleton.adapter
        adapter, model = skeleton.adapter, skeleton.model
        self._adapted = {
            name
            for name in skeleton.tensors
            if is_factor(name)
            or is_token_rows(name)
            or (adapter.has_scalar_head and is_within(name, skeleton.head_path))
        }
        adapter.check(model, self._adapted, drops_head=False)
        self._read_adapter = lru_cache(_CACHED_FACTORS)(
            lambda name: adapter.read(model, name, skeleton.tensors[name].shape)
        )
        self._pieces = {
            (name, _first_of(experts)): (made, conversion)
            for item in inventory.items
            for experts, conversion in item.conversion.by_expert()
            for made, name in item.names.items()
        }

    def read(self, name: str, *, experts: Experts = ...) -> Tensor:
        if name in self._adapted:
            return self._read_adapter(name)[experts]
        made, conversion = self._pieces[name, _first_of(experts)]
        return conversion.read()[made]


def _first_of(experts: Experts) -> int | None:
    return experts.start if isinstance(experts, slice) else None
