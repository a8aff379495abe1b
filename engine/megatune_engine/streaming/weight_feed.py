"""Weights on their way up: while one buffer is computed from, the next unit arrives in the other."""

import itertools
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from megatune_engine.optimizer.overlapped import Optimizer
from megatune_engine.store.device_cache import DeviceCache
from megatune_engine.store.host_store import FrozenWeights, HostStore
from megatune_engine.store.units import Block, Unit
from megatune_engine.system.streams import StreamEvent, Streams

Weights = dict[str, Tensor]


@dataclass
class _Buffer:
    memory: Tensor
    free: StreamEvent  # its last reader is done


@dataclass(frozen=True)
class _Delivery:
    blocks: dict[Block, Tensor]
    arrived: StreamEvent = None
    buffer: _Buffer | None = None


@dataclass(frozen=True)
class WeightFeed:
    store: HostStore
    cache: DeviceCache
    optimizer: Optimizer
    streams: Streams
    snapshot: FrozenWeights = field(default_factory=dict)  # streams in place of the blocks that it has
    widen: bool = False  # to fp32, on arrival

    def hold(self, unit: Unit) -> Weights:
        """A unit's weights in memory of their own, for as long as the caller keeps them within a step."""
        return self._receive(self._request(unit, self._buffers([unit], 1)))

    def stream(self, units: Sequence[Unit]) -> Generator[Weights, None, None]:
        """Each unit's weights in turn, valid until the next are asked for."""
        buffers = self._buffers(units, 2)
        ahead: _Delivery | None = None
        for unit, following in itertools.zip_longest(units, units[1:]):
            delivery = ahead or self._request(unit, buffers)
            # If the optimizer is still on the next unit, queue this one's work before blocking on it.
            ready = following is not None and self.optimizer.is_fresh(following)
            ahead = self._request(following, buffers) if ready else None
            yield self._receive(delivery)
            if delivery.buffer:
                delivery.buffer.free = self.streams.mark()

    def _travels(self, unit: Unit) -> bool:
        return unit not in self.cache or any(block in self.snapshot for block in unit.blocks)

    def _buffers(self, units: Sequence[Unit], count: int) -> Iterator[_Buffer]:
        size = max((unit.bytes for unit in units if self._travels(unit)), default=0)
        memories = [torch.empty(size, dtype=torch.uint8, device=self.streams.device) for _ in range(count)]
        # The allocator may hand out memory that queued kernels still use.
        return itertools.cycle([_Buffer(memory, self.streams.mark()) for memory in memories])

    def _request(self, unit: Unit, buffers: Iterator[_Buffer]) -> _Delivery:
        if not self._travels(unit):
            return _Delivery({block: self.cache.arrays[block].weight for block in unit.blocks})
        self.optimizer.wait_for(unit)
        buffer = next(buffers)
        pieces = buffer.memory[: unit.bytes].split([block.bytes for block in unit.blocks])
        blocks = {block: piece.view(block.dtype) for block, piece in zip(unit.blocks, pieces, strict=True)}
        copies = [
            (blocks[block], self.snapshot.get(block, self.store.arrays[block].weight)) for block in blocks
        ]
        return _Delivery(blocks, self.streams.upload(copies, buffer.free), buffer)

    def _receive(self, delivery: _Delivery) -> Weights:
        self.streams.wait(delivery.arrived)
        weights: Weights = {}
        for block, flat in delivery.blocks.items():
            views = block.views(flat.float() if self.widen and flat.is_floating_point() else flat)
            weights |= {name: view.detach().requires_grad_(block.trainable) for name, view in views.items()}
        return weights
