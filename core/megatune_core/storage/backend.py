"""Where files and checkpoints are kept: a folder, or object storage through fsspec.

Keys are made from the service's own ids, never from a request's text. What is stored counts only once a row
points at it, so a half-written key is never read.
"""

import errno
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

import fsspec
from fsspec.callbacks import Callback
from fsspec.implementations.local import LocalFileSystem

from megatune_core.errors import ServiceError
from megatune_core.storage.scratch import require_space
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
        """Move a local file or folder in. When this returns it would survive a power cut."""
        if self._is_local and self._rename(source, Path(self._path(key))):
            return
        files = [source] if source.is_file() else sorted(p for p in source.rglob("*") if p.is_file())
        meter = _TransferProgress(sum(file.stat().st_size for file in files), on_progress)
        if self._is_local:
            require_space(Path(self._root), meter.total, "the storage folder's copy")
        for file in files:
            target = self._path(str(PurePosixPath(key, file.relative_to(source))))
            if self._is_local:
                _copy_durably(file, Path(target), meter)
            else:
                self._fs.put_file(str(file), target, callback=meter)
            file.unlink()
        shutil.rmtree(source, ignore_errors=True)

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

    def children(self, key: str) -> list[str]:
        with suppress(FileNotFoundError):
            return [
                f"{key}/{PurePosixPath(path).name}" for path in self._fs.ls(self._path(key), detail=False)
            ]
        return []

    def delete(self, *keys: str) -> None:
        for key in keys:
            with suppress(FileNotFoundError):
                self._fs.rm(self._path(key), recursive=True)

    def _path(self, key: str) -> str:
        return f"{self._root.rstrip('/')}/{key}"

    def _rename(self, source: Path, target: Path) -> bool:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            source.rename(target)
        except OSError as error:
            if error.errno == errno.EXDEV:
                return False
            raise
        sync_to_disk(target, target.parent, target.parent.parent)
        return True


class _TransferProgress(Callback):
    """Adds up the progress of several files' transfers."""

    def __init__(self, total: int, on_progress: OnProgress) -> None:
        super().__init__()
        self.total = total
        self._on_progress = on_progress

    def call(self, *_: Any, **__: Any) -> None:
        self._on_progress(self.value, self.total)


def _copy_durably(source: Path, target: Path, meter: _TransferProgress) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with source.open("rb") as reader, target.open("wb") as writer:
        while chunk := reader.read(16 * _CHUNK_BYTES):
            writer.write(chunk)
            meter.relative_update(len(chunk))
    sync_to_disk(target, *target.parents[:3])
