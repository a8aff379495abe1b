"""Disk space held back for the database, so that it can record a cancel or a delete on a full disk."""

import os
from contextlib import suppress
from pathlib import Path

from megatune_engine.system.disk_space import free_bytes, lack_of_space

_BYTES = 16 * 2**20
_SLICE_BYTES = 2 * 2**20  # whatever has filled the disk may take what is released, so it goes bit by bit
_LOW_BYTES = 2**20


class Reserve:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file = folder / "reserved-space"

    @property
    def is_disk_full(self) -> bool:
        """Whether it is too full for anything but the database."""
        return lack_of_space(self._folder, 0) is not None

    def fill(self) -> None:
        if self._size() < _BYTES and not self.is_disk_full:
            with self._file.open("ab") as file:
                file.write(os.urandom(_BYTES - file.tell()))  # a file system may compress zeros away

    def make_room(self, frees_space: bool) -> None:
        """On a full disk, release a slice for the write to come. The second half is kept for cancels and deletes."""
        if free_bytes(self._folder) < _LOW_BYTES:
            kept = 0 if frees_space else _BYTES // 2
            if (size := self._size()) > kept:
                os.truncate(self._file, max(kept, size - _SLICE_BYTES))

    def _size(self) -> int:
        with suppress(FileNotFoundError):
            return self._file.stat().st_size
        return 0
