"""Fetches a model's files from the Hugging Face hub into its cache. `HF_TOKEN` opens gated models."""

import glob
import shutil
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.utils import tqdm

from megatune_engine.errors import CapacityError, ModelError
from megatune_engine.reports import Progress, Reporter
from megatune_engine.spec import ModelSource


@dataclass(frozen=True)
class Snapshot:
    """One commit of a repository. `folder` holds those of its files that have been fetched."""

    source: ModelSource
    revision: str
    folder: Path
    sizes: dict[str, int]  # of every file at the repository's top

    def fetch(self, names: Sequence[str], report: Reporter) -> None:
        absent = [name for name in names if not (self.folder / name).is_file()]
        if not absent:
            return
        total = sum(self.sizes[name] for name in absent)
        if total > (free := shutil.disk_usage(self.folder).free):
            raise CapacityError(
                f"Downloading {self.source} takes {total / 1e9:.1f} GB, and the disk of the Hugging Face "
                f"cache has {free / 1e9:.1f} GB free. Free some, or point HF_HOME at a larger disk.",
                param="model",
            )
        with _explained(self.source):
            hub.snapshot_download(
                self.source.location,
                revision=self.revision,
                allow_patterns=[glob.escape(name) for name in absent],
                tqdm_class=_reporting_bar(report, total),
            )
        report(Progress("downloading", total, total))


def take_snapshot(source: ModelSource, patterns: Sequence[str]) -> Snapshot:
    """Pins the revision and fetches the files that match. With no network, the cache serves."""
    with _explained(source):
        revision = hub.resolve_revision(source.location, revision=source.revision).resolved
        folder = Path(
            hub.snapshot_download(
                source.location,
                revision=revision,
                allow_patterns=list(patterns),
                ignore_patterns="*/*",
                tqdm_class=_HiddenBar,
            )
        )
    try:
        listed = hub.get_cached_repo_tree(source.location, revision=revision)
        sizes = {file.path: file.size for file in listed if "/" not in file.path}
    except errors.CachedRepoTreeNotFoundError:  # offline, with a cache that another program filled
        sizes = {path.name: path.stat().st_size for path in folder.iterdir()}
    return Snapshot(source, revision, folder, sizes)


class _HiddenBar(tqdm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"disable": True})


def _reporting_bar(report: Reporter, total: int) -> type[tqdm]:
    """The hub makes one bar for bytes received and one for bytes written. Each update of either is
    reported, since a silent job is killed as stalled, and the one that is ahead gives the figure."""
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


@contextmanager
def _explained(source: ModelSource) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise ModelError(_explain(source, error), param="model") from error


def _explain(source: ModelSource, error: BaseException) -> str:
    match error:
        case errors.GatedRepoError():
            return (
                f"{source} is gated. Accept its terms at https://huggingface.co/{source.location}, and set "
                "HF_TOKEN to that account's token where MegaTune runs."
            )
        case errors.RepositoryNotFoundError():
            return f"Hugging Face has no model {source}. Check the name; if it is private, set HF_TOKEN."
        case errors.RevisionNotFoundError():
            return f"{source} has no revision {source.revision}."
        case errors.HFValidationError():
            return f"{source} is not a Hugging Face model id, which looks like Qwen/Qwen3-8B."
        case errors.HfHubHTTPError():
            status = error.response.status_code
            advice = "Check the name, and HF_TOKEN." if status in (401, 403) else "Try again."
            return f"Hugging Face answered {status} when asked for {source}. {advice}"
        case errors.RevisionResolutionError() | errors.LocalEntryNotFoundError():
            if isinstance(error.__cause__, errors.HfHubHTTPError):
                return _explain(source, error.__cause__)
            return f"Hugging Face cannot be reached, and {source} is not in its cache on this machine."
        case OSError(strerror=str(cause)):
            return f"Downloading {source} failed: {cause}."
    # The message of a network error may hold a signed address.
    return f"Downloading {source} failed with {type(error).__name__}. Try again."
