"""Fetches a model's files from the Hugging Face hub into its cache. `HF_TOKEN` opens gated models."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.utils import tqdm

from megatune_engine.errors import CapacityError, ModelError
from megatune_engine.reports import Reporter
from megatune_engine.spec import ModelSource
from megatune_engine.system.threads import IoTask, ProgressCounter, run_tasks


@dataclass(frozen=True)
class Snapshot:
    """One commit of a repository. `folder` holds those of its files that have been fetched."""

    source: ModelSource
    revision: str
    folder: Path
    sizes: dict[str, int]  # of every file at the repository's top

    def fetch(self, names: Sequence[str], report: Reporter) -> None:
        absent = [name for name in names if not (self.folder / name).is_file()]
        total = sum(self.sizes[name] for name in absent)
        if total > (free := shutil.disk_usage(self.folder).free):
            raise CapacityError(
                f"Downloading {self.source} takes {total / 1e9:.1f} GB, and the disk of the Hugging Face "
                f"cache has {free / 1e9:.1f} GB free. Free some, or point HF_HOME at a larger disk.",
                param="model",
            )
        meter = ProgressCounter(report, "downloading", total)
        with _explained(self.source):
            run_tasks([IoTask(partial(self._fetch_file, name, meter), peak_bytes=0) for name in absent])

    def _fetch_file(self, name: str, meter: ProgressCounter) -> None:
        counted = 0

        def reach(position: int) -> None:
            nonlocal counted
            gained = max(min(position, self.sizes[name]) - counted, 0)
            counted += gained
            meter.advance(gained)

        class Bar(_HiddenBar):
            """A file may have two bars, for bytes received and bytes written: the one ahead counts."""

            def update(self, n: float | None = 1) -> None:
                self.n += n or 0
                reach(int(self.n))

        hub.hf_hub_download(self.source.location, name, revision=self.revision, tqdm_class=Bar)
        reach(self.sizes[name])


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
