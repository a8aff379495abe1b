"""Telling a full disk from other failures, and saying how full it is."""

import errno
import shutil
from pathlib import Path

from megatune_engine.system.wording import gigabytes

SPARE_BYTES = 64 * 2**20  # left free by each large write: for small files, and the service's database


def is_disk_full(error: BaseException | None) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def nearest_existing(folder: Path) -> Path:
    folder = folder.absolute()
    return next(path for path in (folder, *folder.parents) if path.exists())


def free_bytes(folder: Path) -> int:
    """The free space of the disk that `folder` is on, or will be on once it exists."""
    return shutil.disk_usage(nearest_existing(folder)).free


def lack_of_space(folder: Path, size: int) -> str | None:
    """None if `size` bytes fit with `SPARE_BYTES` left over. Otherwise a clause that says what is needed and free."""
    needed, free = size + SPARE_BYTES, free_bytes(folder)
    if needed <= free:
        return None
    return f"it needs {gigabytes(needed, rounded_up=True)}, and {gigabytes(free)} is free"
