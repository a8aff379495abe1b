"""A disk's own speed, against which the checkpoint and disk-tier figures are given."""

import mmap
import os
import time
from pathlib import Path
from typing import NamedTuple

_BLOCK_BYTES, _BLOCKS = 64 * 2**20, 64


class Bandwidth(NamedTuple):
    """In bytes a second."""

    written: float
    read: float

    @property
    def in_gb(self) -> dict[str, float]:
        return {way: round(rate / 1e9, 2) for way, rate in self._asdict().items()}


def faster(before: Bandwidth, after: Bandwidth) -> Bandwidth:
    """A virtual disk's speed can change within a minute, so work is held to the faster of the probes around it."""
    return Bandwidth(*map(max, before, after))


def disk_bandwidth(folder: Path) -> Bandwidth:
    """In large blocks, past the page cache."""
    path, block = folder / "probe", mmap.mmap(-1, _BLOCK_BYTES)
    block.write(os.urandom(_BLOCK_BYTES))
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_DIRECT)
    rates = []
    for move in (os.pwritev, os.preadv):
        start = time.perf_counter()
        for index in range(_BLOCKS):
            move(descriptor, [block], index * _BLOCK_BYTES)
        os.fsync(descriptor)
        rates.append(_BLOCKS * _BLOCK_BYTES / (time.perf_counter() - start))
    os.close(descriptor)
    path.unlink()
    return Bandwidth(*rates)
