"""The GPU's share of an update: a window of state goes up, is updated there, and comes back down.

It has three streams of its own, so that it runs beside the next forward pass. It queues one upload at a time: the GPU's
copy engine stays with a stream for as long as that has work, and the forward pass would get no weights until the end.
"""

import itertools
from collections import deque
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from megatune_engine.errors import CapacityError
from megatune_engine.optimizer.adamw import Writes
from megatune_engine.optimizer.backlog import Backlog, Window
from megatune_engine.store.host_store import Arrays, HostStore
from megatune_engine.store.units import Block, Unit
from megatune_engine.system.streams import StreamEvent, Streams

# One on its way up, one on its way down, and a spare so that neither direction waits for the other.
_BUFFERS = 3
_MOST_BYTES_AN_ELEMENT = 16
_PARTS = {Writes.WEIGHTS: ("weight", "residual"), Writes.ALL: ("weight", "residual", "mean", "variance")}


def staging_bytes(window: int) -> int:
    return _BUFFERS * window * _MOST_BYTES_AN_ELEMENT


class Staging:
    def __init__(self, store: HostStore, units: Sequence[Unit], window: int, streams: Streams) -> None:
        self._store, self._window = store, window
        for block in (block for unit in units for block in unit.trained_blocks):
            for array in store.arrays[block].present.values():
                if not streams.pin(array):
                    raise CapacityError("Their optimizer state cannot be pinned.")
        memory = torch.empty(staging_bytes(window), dtype=torch.uint8, device=streams.device)
        self._buffers = memory.chunk(_BUFFERS)
        streams.synchronize()  # the allocator may hand out memory that queued kernels still use
        self._streams = streams.another()

    def work_on(self, backlog: Backlog, update: Callable[[Block, slice, Arrays], None]) -> None:
        """Until nothing is left to take, and all that it took is back in the store."""
        streams = self._streams
        away: deque[tuple[Window, StreamEvent]] = deque()

        def land() -> None:
            window, returned = away.popleft()
            streams.block_until(returned)
            backlog.finish(window)

        with streams.computing():
            for window, buffer in zip(backlog.take(self._window), itertools.cycle(self._buffers)):
                on_host = self._store.arrays[window.block][window.elements].present
                staged = _laid_out(on_host, buffer)
                arrived = streams.upload((staged[part], on_host[part]) for part in staged)
                streams.wait(arrived)
                update(window.block, window.elements, Arrays(**staged))
                changed = [(on_host[part], staged[part]) for part in staged if part in _PARTS[window.writes]]
                away.append((window, streams.download(changed, streams.record_event())))
                if len(away) == _BUFFERS:
                    land()
                streams.block_until(arrived)
        while away:
            land()


def _laid_out(like: dict[str, Tensor], buffer: Tensor) -> dict[str, Tensor]:
    sizes = [array.nbytes for array in like.values()]
    pieces = buffer[: sum(sizes)].split(sizes)
    return {part: piece.view(like[part].dtype) for part, piece in zip(like, pieces, strict=True)}
