"""Working folders on local disk. Each is locked while in use, so an unlocked one was left by a killed process."""

import fcntl
import os
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from megatune_core.errors import DiskFullError
from megatune_engine.system.disk_space import lack_of_space

_PREFIX = "work-"
_SECONDS_TO_LOCK = 5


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
    if lack := lack_of_space(folder, needed):
        raise DiskFullError(
            f"The disk is too full for {what}: {lack}. Delete old jobs or files to make room."
        )


def write_file(path: Path, chunks: Iterable[bytes], size: int, what: str) -> None:
    """Others write to the same disk meanwhile, so what is left to write must fit before each chunk."""
    with path.open("wb") as file:
        for chunk in chunks:
            require_space(path.parent, size - file.tell(), what)
            file.write(chunk)


@contextmanager
def _locked(folder: Path | str) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)
