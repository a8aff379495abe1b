"""The disk tier: optimizer state in a file, passing through a few buffers that are read ahead and written behind.

Updates use direct I/O, since the page cache would only copy each byte again and then evict it. The file is also
mapped, for loading and saving; Linux keeps the two views coherent as long as they take turns.
"""

import contextlib
import mmap
import os
import tempfile
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from megatune_engine.errors import CapacityError
from megatune_engine.store.units import Block
from megatune_engine.system import host_memory

WINDOW = 2**22  # elements
_STAGES = 12
_BYTES_AN_ELEMENT = 10  # in the largest layout
STAGING_BYTES = _STAGES * WINDOW * _BYTES_AN_ELEMENT


@dataclass(frozen=True)
class _Extent:
    offset: int
    dtype: torch.dtype


@dataclass(frozen=True)
class _Staged:
    window: slice
    arrays: dict[str, Tensor]
    regions: list[tuple[Tensor, int]]  # the same memory in whole pages, and where each belongs in the file
    stage: Tensor


class DiskState:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._file, path = tempfile.mkstemp(dir=folder)
        self._direct = os.dup(self._file)
        with contextlib.suppress(AttributeError, OSError):  # some file systems have no direct I/O
            self._direct, buffered = os.open(path, os.O_RDWR | os.O_DIRECT), self._direct
            os.close(buffered)
        Path(path).unlink()  # so that it goes with the process, however that ends
        for descriptor in (self._file, self._direct):
            weakref.finalize(self, os.close, descriptor)
        self._size = 0
        self._extents: dict[Block, dict[str, _Extent]] = {}
        self._threads = ThreadPoolExecutor(_STAGES, "disk")
        self._stages = [host_memory.allocate(WINDOW * _BYTES_AN_ELEMENT, torch.uint8) for _ in range(_STAGES)]
        self._upcoming: Iterator[tuple[Block, slice]] = iter(())
        self._reads: deque[Future[_Staged | None]] = deque()

    def allocate(self, block: Block, part: str, dtype: torch.dtype) -> Tensor:
        """Zeros, with their space reserved now rather than found missing in the middle of a job."""
        offset, size = self._size, _in_pages(block.size * dtype.itemsize)
        try:
            os.posix_fallocate(self._file, offset, size)
        except OSError as error:
            raise CapacityError(
                f"The disk has no room for the optimizer's state: {error.strerror}."
            ) from error
        self._size += size
        self._extents.setdefault(block, {})[part] = _Extent(offset, dtype)
        return torch.frombuffer(mmap.mmap(self._file, size, offset=offset), dtype=dtype)[: block.size]

    def expect(self, blocks: Sequence[Block]) -> None:
        """Start reading. Each of `blocks` must then be visited, in this order."""
        self.flush()
        self._upcoming = ((block, window) for block in blocks for window in block.windows(WINDOW))
        self._reads = deque(
            self._threads.submit(self._turn, None, stage, self._next()) for stage in self._stages
        )

    def visit(self, block: Block) -> Iterator[tuple[slice, dict[str, Tensor]]]:
        """The block's state, a window at a time. Changes to each are written back."""
        for _ in block.windows(WINDOW):
            staged = self._reads.popleft().result()
            assert staged is not None
            yield staged.window, staged.arrays
            self._reads.append(self._threads.submit(self._turn, staged, staged.stage, self._next()))

    def flush(self) -> None:
        while self._reads:
            self._reads.popleft().result()

    def _next(self) -> tuple[Block, slice] | None:
        return next(self._upcoming, None)

    def _turn(
        self, done: _Staged | None, stage: Tensor, wanted: tuple[Block, slice] | None
    ) -> _Staged | None:
        """Write out what a stage holds, and fill it with the next window."""
        if done:
            self._transfer(os.pwritev, done)
        if not wanted:
            return None
        block, window = wanted
        arrays, regions, used, length = {}, [], 0, window.stop - window.start
        for part, extent in self._extents[block].items():
            region = stage[used : used + _in_pages(length * extent.dtype.itemsize)]
            arrays[part] = region.view(extent.dtype)[:length]
            regions.append((region, extent.offset + window.start * extent.dtype.itemsize))
            used += len(region)
        staged = _Staged(window, arrays, regions, stage)
        self._transfer(os.preadv, staged)
        return staged

    def _transfer(self, move: Callable[..., int], staged: _Staged) -> None:
        for region, offset in staged.regions:
            if move(self._direct, [region.numpy()], offset) != len(region):
                raise OSError("the disk moved only part of the optimizer's state")


def _in_pages(size: int) -> int:
    return -(-size // mmap.ALLOCATIONGRANULARITY) * mmap.ALLOCATIONGRANULARITY
