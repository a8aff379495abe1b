"""Working folders on local disk. Each is locked while in use, so an unlocked one was left by a killed process."""

import fcntl
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from megatune_core.errors import DiskFullError

_PREFIX = "work-"
_SECONDS_TO_LOCK = 5
_SPARE_BYTES = 64 * 2**20  # so that the database can still record what went wrong


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    with TemporaryDirectory(prefix=_PREFIX, dir=parent, ignore_cleanup_errors=True) as name, _locked(name):
        yield Path(name)


def remove_abandoned(parent: Path) -> None:
    for folder in parent.glob(f"{_PREFIX}*"):
        with suppress(BlockingIOError, FileNotFoundError):
            if time.time() - folder.stat().st_mtime > _SECONDS_TO_LOCK:
                with _locked(folder):
                    shutil.rmtree(folder, ignore_errors=True)


def require_space(folder: Path, needed: int, what: str) -> None:
    free = shutil.disk_usage(folder).free
    if needed + _SPARE_BYTES > free:
        raise DiskFullError(
            f"The disk is too full for {what}: it needs {(needed + _SPARE_BYTES) / 1e9:.2f} GB, and "
            f"{free / 1e9:.2f} GB is free. Delete old jobs or files, then try again."
        )


@contextmanager
def _locked(folder: Path | str) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)
