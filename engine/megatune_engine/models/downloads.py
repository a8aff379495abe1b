"""Fetches a model's files from the Hugging Face hub into its cache. `HF_TOKEN` opens gated models."""

import fnmatch
import glob
import shutil
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub as hub
import torch
from huggingface_hub import errors
from huggingface_hub.utils import tqdm

from megatune_engine.errors import CapacityError
from megatune_engine.models.hub_errors import explained, with_retries
from megatune_engine.models.tensor_files import TensorHeader, dtype_named
from megatune_engine.models.tokenizer_files import WEIGHT_SUFFIXES
from megatune_engine.reports import Progress, Reporter
from megatune_engine.spec import ModelSource

_HEADERS_AT_ONCE = 8


@dataclass(frozen=True)
class Snapshot:
    """One commit of a repository. `folder` holds those of its files that have been fetched."""

    source: ModelSource
    revision: str
    folder: Path
    sizes: dict[str, int]  # of every file at the repository's top

    def absent(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if not (self.folder / name).is_file()]

    def read_headers(self, names: Sequence[str]) -> dict[str, TensorHeader]:
        """The shape and dtype of every tensor in these safetensors files. Fetches only the start of each."""
        read = partial(hub.parse_safetensors_file_metadata, self.source.location, revision=self.revision)
        with explained(self.source), ThreadPoolExecutor(_HEADERS_AT_ONCE) as pool:
            files = list(pool.map(read, names))
        tensors = {key: tensor for file in files for key, tensor in file.tensors.items()}
        return {
            key: TensorHeader(torch.Size(tensor.shape), dtype_named(tensor.dtype, key))
            for key, tensor in tensors.items()
        }

    def fetch(self, names: Sequence[str], report: Reporter) -> None:
        if not (absent := self.absent(names)):
            return
        total = sum(self.sizes[name] for name in absent)
        if total > (free := shutil.disk_usage(self.folder).free):
            raise CapacityError(
                f"Downloading {self.source} takes {total / 1e9:.1f} GB, and the disk of the Hugging Face "
                f"cache has {free / 1e9:.1f} GB free. Free some, or point HF_HOME at a larger disk.",
                param="model",
            )

        @explained(self.source)
        def download() -> None:
            hub.snapshot_download(
                self.source.location,
                revision=self.revision,
                allow_patterns=[glob.escape(name) for name in absent],
                tqdm_class=_reporting_bar(report, total),
            )

        with_retries(download, report)
        report(Progress("downloading", total, total))


def take_snapshot(source: ModelSource, patterns: Sequence[str]) -> Snapshot:
    """Pins the revision and fetches the files that match, but no weights. With no network, the cache serves."""
    # The hub's `*` also matches a slash, so `*.model` alone would fetch `original/tokenizer.model`.
    ignored = ["*/*", *(f"*{suffix}" for suffix in WEIGHT_SUFFIXES)]
    with explained(source):
        revision = hub.resolve_revision(source.location, revision=source.revision).resolved
        download = partial(hub.snapshot_download, source.location, revision=revision, tqdm_class=_HiddenBar)
        folder = Path(download(allow_patterns=list(patterns), ignore_patterns=ignored))
    try:
        listed = {
            file.path: file.size for file in hub.get_cached_repo_tree(source.location, revision=revision)
        }
    except errors.CachedRepoTreeNotFoundError:  # offline, with a cache that another program filled
        listed = {path.name: path.stat().st_size for path in folder.iterdir()}
    nested = [pattern for pattern in patterns if "/" in pattern and fnmatch.filter(listed, pattern)]
    if nested:
        with explained(source):
            download(allow_patterns=nested)
    return Snapshot(
        source, revision, folder, {name: size for name, size in listed.items() if "/" not in name}
    )


class _HiddenBar(tqdm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"disable": True})


def _reporting_bar(report: Reporter, total: int) -> type[tqdm]:
    """A progress bar for the hub's client that sends reports in place of drawing.

    The client makes one bar for bytes received and one for bytes written. The one that is ahead gives the figure.
    Every update of either is reported, since a job that stays silent is killed as stalled.
    """
    lock = threading.Lock()
    done = 0

    class Bar(_HiddenBar):
        def update(self, n: float | None = 1) -> None:
            nonlocal done
            with lock:
                self.n += n or 0
                done = max(done, int(self.n))
                report(Progress("downloading", min(done, total), total))

    return Bar
