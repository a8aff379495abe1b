"""Host memory of an exact size. `pin_memory` rounds up to a power of two, and pins only about 1 GB a second."""

import contextlib
import mmap

import torch
from torch import Tensor


def allocate(size: int, dtype: torch.dtype) -> Tensor:
    """Zeros on pages of their own, which cost nothing until they are touched and can be pinned in place."""
    pages = mmap.mmap(-1, max(size, 1) * dtype.itemsize, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(AttributeError, OSError):  # huge pages are Linux's, and optional there
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=dtype)[:size]


def touch(tensor: Tensor) -> None:
    """Fault every page in on all cores, keeping its contents. The driver would do so on one."""
    tensor.view(torch.uint8)[:: mmap.PAGESIZE].add_(0)
