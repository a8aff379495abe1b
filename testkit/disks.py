"""A real file system that is small enough to fill."""

import os
import shutil
import subprocess
from contextlib import contextmanager, suppress

import pytest

_MEGABYTES = 192


class CannotMountError(Exception):
    pass


class Disk:
    def __init__(self, folder):
        self.folder = folder
        self._filler = folder / "filler"

    @property
    def free_bytes(self):
        return shutil.disk_usage(self.folder).free

    def fill(self, leaving=0):
        with self._filler.open("ab") as file:
            while (size := self.free_bytes - leaving) > 0:
                with suppress(OSError):  # something else has taken some of it meanwhile
                    os.posix_fallocate(file.fileno(), os.fstat(file.fileno()).st_size, size)

    def free(self):
        self._filler.unlink(missing_ok=True)

    @contextmanager
    def full(self, leaving=0):
        self.fill(leaving)
        try:
            yield
        finally:
            self.free()


@contextmanager
def mounted(folder):
    folder.mkdir(parents=True, exist_ok=True)
    command = ["mount", "-t", "tmpfs", "-o", f"size={_MEGABYTES}m", "tmpfs", str(folder)]
    try:
        subprocess.run(command, check=True, capture_output=True, text=True)
    except (OSError, subprocess.CalledProcessError) as error:
        cause = str(getattr(error, "stderr", error)).strip()
        raise CannotMountError(f"a tmpfs cannot be mounted here: {cause}") from None
    try:
        yield Disk(folder)
    finally:
        subprocess.run(["umount", "--lazy", str(folder)], check=True)


@contextmanager
def mounted_or_skip(folder):
    try:
        with mounted(folder) as disk:
            yield disk
    except CannotMountError as error:
        pytest.skip(str(error))
