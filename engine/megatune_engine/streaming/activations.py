"""What a step keeps between layers. Past a budget, the oldest tensors wait in host memory.

The oldest, because the backward pass needs them last.
"""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from megatune_engine.system import host_memory
from megatune_engine.system.streams import StreamEvent, Streams

# Host memory is lent in pages, so that tensors of any size can reuse it.
PAGE_BYTES = 2**22
_PAGES_PINNED_AT_ONCE = 64


@dataclass(frozen=True)
class _Spilled:
    pages: list[Tensor]
    shape: torch.Size
    dtype: torch.dtype
    stored: StreamEvent


class Activations:
    def __init__(self, streams: Streams, budget: int | None) -> None:
        self._streams, self.budget = streams, budget
        self._resident: dict[Hashable, Tensor] = {}
        self._resident_bytes = 0
        self._spilled: dict[Hashable, _Spilled] = {}
        self._arriving: dict[Hashable, tuple[Tensor, StreamEvent]] = {}
        self._leaving: tuple[Tensor, StreamEvent] | None = None
        self._free_pages: list[Tensor] = []

    def __contains__(self, key: Hashable) -> bool:
        return key in self._resident or key in self._spilled

    def put(self, key: Hashable, tensor: Tensor) -> None:
        self._resident[key] = tensor.detach()
        self._resident_bytes += tensor.nbytes
        while self.budget is not None and self._resident_bytes > self.budget:
            self._spill(next(iter(self._resident)))

    def prefetch(self, keys: Iterable[Hashable]) -> None:
        for key in keys:
            if (spilled := self._spilled.get(key)) and key not in self._arriving:
                tensor = torch.empty(spilled.shape, dtype=spilled.dtype, device=self._streams.device)
                copies = [(piece, page[: len(piece)]) for piece, page in _paged(tensor, spilled.pages)]
                arrived = self._streams.upload(copies, spilled.stored, self._streams.record_event())
                self._arriving[key] = tensor, arrived

    def get(self, key: Hashable) -> Tensor:
        if key in self._resident:
            return self._resident[key].detach()
        self.prefetch([key])
        tensor, arrived = self._arriving.pop(key)
        self._streams.wait(arrived)
        return tensor

    def drop(self, key: Hashable) -> None:
        if key in self._resident:
            self._resident_bytes -= self._resident.pop(key).nbytes
            return
        if key in self._arriving:
            self._streams.wait(self._arriving.pop(key)[1])
        self._free_pages += self._spilled.pop(key).pages

    def take(self, key: Hashable) -> Tensor:
        tensor = self.get(key)
        self.drop(key)
        return tensor

    def clear(self) -> None:
        for key in [*self._resident, *self._spilled]:
            self.drop(key)
        self._let_go()

    def _spill(self, key: Hashable) -> None:
        tensor = self.take(key).contiguous()
        pages = [self._new_page() for _ in range(0, tensor.nbytes, PAGE_BYTES)]
        copies = [(page[: len(piece)], piece) for piece, page in _paged(tensor, pages)]
        stored = self._streams.download(copies, self._streams.record_event())
        self._spilled[key] = _Spilled(pages, tensor.shape, tensor.dtype, stored)
        self._let_go()
        self._leaving = tensor, stored

    def _let_go(self) -> None:
        """Free the tensor that was spilled last; whatever reuses its memory must follow its download."""
        if self._leaving:
            self._streams.wait(self._leaving[1])
            self._leaving = None

    def _new_page(self) -> Tensor:
        if not self._free_pages:
            slab = host_memory.allocate(_PAGES_PINNED_AT_ONCE * PAGE_BYTES, torch.uint8)
            self._streams.pin(slab)
            self._free_pages += slab.split(PAGE_BYTES)
        return self._free_pages.pop()


def _paged(tensor: Tensor, pages: list[Tensor]) -> Iterable[tuple[Tensor, Tensor]]:
    return zip(tensor.view(-1).view(torch.uint8).split(PAGE_BYTES), pages, strict=False)
