"""Fetching a checkpoint's files: resumed where they broke off, and checked against their SHA-256 sums."""

import hashlib
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import httpx
from tenacity import Retrying, retry_if_exception_type, stop_after_attempt, wait_exponential

from megatune_cli.client import Client, Json, checkpoint_path
from megatune_cli.display import units
from megatune_cli.display.console import err, note
from megatune_cli.display.progress import transfer_bar
from megatune_cli.errors import CommandError, ConnectionLostError, InputError

_STOP = stop_after_attempt(6)  # in a row with no new bytes
_BACKOFF = wait_exponential(multiplier=0.5)
_LOADED_IF_PRESENT = ("*.safetensors", "*.safetensors.index.json", "adapter_config.json")


def download_checkpoint(client: Client, checkpoint_id: str, folder: Path) -> list[Json]:
    """Put the checkpoint's files in `folder` itself, and return their names, sizes and sums."""
    listed = client.get(checkpoint_path(checkpoint_id, "files"))["data"]
    files = [_Download.from_listing(checkpoint_id, entry, folder) for entry in listed]
    with err.status("Checking the files that are already here"):
        missing = [file for file in files if not file.matches(file.path)]
    folder.mkdir(parents=True, exist_ok=True)
    _refuse_to_overwrite_other_work(folder, missing)
    _require_space(folder, sum(file.size - file.downloaded for file in missing))

    if missing:
        with transfer_bar(f"Downloading to {folder}", sum(file.size for file in missing)) as show:
            finished = 0
            for file in missing:
                for done in _fetch(client, file):
                    show(finished + done)
                finished += file.size
    _warn_of_leftovers(folder, files)
    return listed


@dataclass(frozen=True)
class _Download:
    url: str
    path: Path
    size: int
    sha256: str

    @classmethod
    def from_listing(cls, checkpoint_id: str, entry: Json, folder: Path) -> "_Download":
        name = Path(entry["name"])
        if name.is_absolute() or ".." in name.parts:
            raise CommandError(f"The service lists a file outside the model's folder: {name}.")
        url = checkpoint_path(checkpoint_id, "files", entry["name"])
        return cls(url, folder / name, entry["bytes"], entry["sha256"])

    @property
    def partial(self) -> Path:
        return self.path.with_name(f"{self.path.name}.partial")

    @property
    def downloaded(self) -> int:
        return self.partial.stat().st_size if self.partial.exists() else 0

    def matches(self, path: Path) -> bool:
        if not path.is_file() or path.stat().st_size != self.size:
            return False
        with path.open("rb") as source:
            return hashlib.file_digest(source, "sha256").hexdigest() == self.sha256


def _fetch(client: Client, file: _Download) -> Iterator[int]:
    """Yields the bytes downloaded so far. A file takes its real name only once its sum is right."""
    file.path.parent.mkdir(parents=True, exist_ok=True)
    for _ in range(2):  # an earlier run's bytes may be damaged or another model's, so try once from the start
        yield from _complete(client, file)
        if file.matches(file.partial):
            file.partial.replace(file.path)
            return
        file.partial.unlink()
    raise CommandError(f"{file.path.name} twice failed its SHA-256 check. The service's copy may be damaged.")


def _complete(client: Client, file: _Download) -> Iterator[int]:
    """Download the rest of the partial file, connecting again whenever the connection breaks."""
    file.partial.touch()
    is_lost = retry_if_exception_type(ConnectionLostError)
    try:
        for attempt in Retrying(retry=is_lost, stop=_STOP, wait=_BACKOFF, reraise=True):
            with attempt:
                if (before := file.downloaded) < file.size:
                    yield from _append(client, file)
            if file.downloaded > before:
                attempt.retry_state.attempt_number = 0  # it made progress, so the count starts again
    except ConnectionLostError as error:
        raise ConnectionLostError(f"{error}\nDownload again to go on from where it stopped.") from error


def _append(client: Client, file: _Download) -> Iterator[int]:
    headers = {"Range": f"bytes={file.downloaded}-"} if file.downloaded else {}
    with client.stream("GET", file.url, headers=headers) as response:
        resumed = response.status_code == httpx.codes.PARTIAL_CONTENT  # a proxy may ignore Range
        with file.partial.open("ab" if resumed else "wb") as target:
            for chunk in response.iter_bytes():
                target.write(chunk)
                yield target.tell()


def _refuse_to_overwrite_other_work(folder: Path, missing: list[_Download]) -> None:
    """An earlier model is replaced, but a project's own README.md, say, is not."""
    in_the_way = [file.path for file in missing if file.path.exists()]
    if in_the_way and not any([*folder.glob("*.safetensors*"), *folder.glob("*.gguf")]):
        raise InputError(f"{in_the_way[0]} would be overwritten. Download to another folder.")


def _require_space(folder: Path, needed: int) -> None:
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise CommandError(
            f"The download needs {units.size(needed)}, but {folder} has {units.size(free)} free."
        )


def _warn_of_leftovers(folder: Path, files: list[_Download]) -> None:
    found = {path for pattern in _LOADED_IF_PRESENT for path in folder.glob(pattern)}
    if leftovers := sorted(path.name for path in found - {file.path for file in files}):
        note(
            f"Left in {folder} by another model, and may be loaded instead: {', '.join(leftovers)}", "yellow"
        )
