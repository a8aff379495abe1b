"""Where files and checkpoints are kept: a folder, or object storage through fsspec.

Keys are made from the service's own ids, never from a request's text. What is stored counts only once a row
points at it, so a half-written key is never read.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

import fsspec
from fsspec.callbacks import Callback
from fsspec.implementations.local import LocalFileSystem

from megatune_core.errors import ServiceError
from megatune_core.storage.scratch import require_space, write_file
from megatune_engine.system.disk_io import sync_to_disk

OnProgress = Callable[[int, int], None]  # bytes done, and in all; it may raise to stop the transfer

_CHUNK_BYTES = 2**20


def unwatched(done: int, total: int) -> None:
    pass


class Storage:
    def __init__(self, url: str) -> None:
        try:
            # Other machines write here too, so a remembered listing would be wrong.
            self._fs, self._root = fsspec.core.url_to_fs(url, use_listings_cache=False)
        except ImportError:
            raise ServiceError(
                "MEGATUNE_STORAGE_URL needs a driver. For S3: pip install 'megatune[s3]'."
            ) from None
        except ValueError as error:
            raise ServiceError(f"MEGATUNE_STORAGE_URL: {error}.") from None
        self._is_local = isinstance(self._fs, LocalFileSystem)

    def put(self, source: Path, key: str, on_progress: OnProgress = unwatched) -> None:
        """Store a local file or folder, and leave `source` as it is. On return it would survive a power cut."""
        files = [source] if source.is_file() else sorted(p for p in source.rglob("*") if p.is_file())
        keys = {file: str(PurePosixPath(key, file.relative_to(source))) for file in files}
        meter = _TransferProgress(sum(file.stat().st_size for file in files), on_progress)
        if not self._is_local:
            for file, its_key in keys.items():
                if self.size(its_key) == file.stat().st_size:  # from an earlier try: objects appear whole
                    meter.relative_update(file.stat().st_size)
                else:
                    self._fs.put_file(str(file), self._path(its_key), callback=meter)
            return
        try:
            for file, its_key in keys.items():
                _link_or_copy(file, Path(self._path(its_key)), meter)
        except BaseException:
            with suppress(OSError):
                self.delete(key)  # half a copy would only take the room that is missing
            raise
        sync_to_disk(*Path(self._path(key)).parents[:2])

    def fetch(
        self,
        key: str,
        scratch: Path,
        on_progress: OnProgress = unwatched,
        wanted: Callable[[str], bool] = lambda name: True,
    ) -> Path:
        """A local path for `key`: the stored one, or else a copy of its `wanted` files in `scratch`."""
        source = self._path(key)
        if not self._fs.exists(source):
            raise ServiceError(f"{key} is missing from the storage.", code="storage_error")
        if self._is_local:
            return Path(source)
        copy = scratch / key
        if not copy.exists():
            listing = self._fs.find(source, detail=True)
            sizes = {path: entry["size"] for path, entry in listing.items() if wanted(path)}
            meter = _TransferProgress(sum(sizes.values()), on_progress)
            require_space(scratch, meter.total, f"a local copy of {key}")
            for path in sizes:
                target = copy / PurePosixPath(path).relative_to(source)
                target.parent.mkdir(parents=True, exist_ok=True)
                self._fs.get_file(path, str(target), callback=meter)
        return copy

    def read(self, key: str, start: int, stop: int) -> Iterator[bytes]:
        with self._fs.open(self._path(key), "rb", block_size=8 * _CHUNK_BYTES) as file:
            file.seek(start)
            while start < stop:
                chunk = file.read(min(_CHUNK_BYTES, stop - start))
                if not chunk:
                    raise ServiceError(f"{key} is shorter than when it was stored.", code="storage_error")
                start += len(chunk)
                yield chunk

    def size(self, key: str) -> int | None:
        with suppress(FileNotFoundError):
            return int(self._fs.size(self._path(key)))
        return None

    def total_size(self, key: str) -> int:
        """The bytes of all the files under `key`."""
        return sum(entry["size"] for entry in self._fs.find(self._path(key), detail=True).values())

    def children(self, key: str) -> list[str]:
        with suppress(FileNotFoundError):
            return [
                f"{key}/{PurePosixPath(path).name}" for path in self._fs.ls(self._path(key), detail=False)
            ]
        return []

    def delete(self, *keys: str) -> None:
        """Another process may be deleting a part of the same folder, which stops a recursive removal halfway."""
        for path in map(self._path, keys):
            while True:
                try:
                    self._fs.rm(path, recursive=True)
                    break
                except FileNotFoundError:
                    if not self._fs.exists(path):
                        break

    def _path(self, key: str) -> str:
        return f"{self._root.rstrip('/')}/{key}"


class _TransferProgress(Callback):
    """Adds up the progress of several files' transfers."""

    def __init__(self, total: int, on_progress: OnProgress) -> None:
        super().__init__()
        self.total = total
        self._on_progress = on_progress

    def call(self, *_: Any, **__: Any) -> None:
        self._on_progress(self.value, self.total)


def _link_or_copy(source: Path, target: Path, meter: _TransferProgress) -> None:
    def chunks() -> Iterator[bytes]:
        with source.open("rb") as reader:
            while chunk := reader.read(_CHUNK_BYTES):
                yield chunk
                meter.relative_update(len(chunk))

    target.parent.mkdir(parents=True, exist_ok=True)
    target.unlink(missing_ok=True)  # if an earlier try linked it, writing to it would empty the source
    try:
        target.hardlink_to(source)
    except OSError:  # another volume, or a file system without links
        write_file(target, chunks(), meter.total - meter.value, "the storage folder's copy")
    sync_to_disk(target, *target.parents[:3])
