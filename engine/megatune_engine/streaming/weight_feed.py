"""The one way in which weights reach the GPU: for training, rollouts, chat and reward models.

There are two buffers. While the GPU computes from one, the next unit that travels is copied into the other.
"""

import itertools
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from megatune_engine.optimizer.overlapped import Optimizer
from megatune_engine.store.host_store import FrozenWeights, HostStore
from megatune_engine.store.units import Block, Unit, Weights
from megatune_engine.system.streams import StreamEvent, Streams


@dataclass
class _Buffer:
    memory: Tensor
    free: StreamEvent  # its last reader is done


@dataclass(frozen=True)
class _Upload:
    blocks: dict[Block, Tensor]
    arrived: StreamEvent = None
    buffer: _Buffer | None = None


@dataclass(frozen=True)
class WeightFeed:
    store: HostStore
    streams: Streams
    optimizer: Optimizer | None = None  # if it may still be updating the store
    resident: Mapping[Block, Tensor] = field(default_factory=dict)  # already on the device
    frozen: FrozenWeights = field(default_factory=dict)  # sent in place of the store's blocks
    widen: bool = False  # to fp32, on arrival

    def hold(self, unit: Unit) -> Weights:
        """A unit's weights in memory of their own, for as long as the caller keeps them."""
        return self._receive(self._request(unit, self._buffers([unit], 1)))

    def stream(self, units: Sequence[Unit], *, repeat: bool = False) -> Generator[Weights, None, None]:
        """Each unit's weights in turn, valid until the next are asked for. Generation goes round with `repeat`."""
        buffers = self._buffers(units, 2)
        travelling = [unit for unit in units if self._travels(unit)]
        to_travel = itertools.cycle(travelling) if repeat else iter(travelling)
        following = next(to_travel, None)
        ahead: _Upload | None = None
        for unit in itertools.cycle(units) if repeat else units:
            if unit is following:
                upload, ahead = ahead or self._request(unit, buffers), None
                following = next(to_travel, None)
            else:
                upload = self._request(unit, buffers)
            # If the optimizer is still on the next unit to travel, queue this one's work before blocking on it.
            if following and not ahead and (not self.optimizer or self.optimizer.has_new_weights(following)):
                ahead = self._request(following, buffers)
            yield self._receive(upload)
            if upload.buffer:
                upload.buffer.free = self.streams.record_event()

    def _travels(self, unit: Unit) -> bool:
        return any(block not in self.resident or block in self.frozen for block in unit.blocks)

    def _buffers(self, units: Sequence[Unit], count: int) -> Iterator[_Buffer]:
        size = max((unit.bytes for unit in units if self._travels(unit)), default=0)
        memories = [torch.empty(size, dtype=torch.uint8, device=self.streams.device) for _ in range(count)]
        # The allocator may hand out memory that queued kernels still use.
        return itertools.cycle([_Buffer(memory, self.streams.record_event()) for memory in memories])

    def _request(self, unit: Unit, buffers: Iterator[_Buffer]) -> _Upload:
        if not self._travels(unit):
            return _Upload({block: self.resident[block] for block in unit.blocks})
        if self.optimizer:
            self.optimizer.wait_for_weights(unit)
        buffer = next(buffers)
        pieces = buffer.memory[: unit.bytes].split([block.bytes for block in unit.blocks])
        blocks, copies = {}, []
        for block, piece in zip(unit.blocks, pieces, strict=True):
            source = self.frozen.get(block, self.store.arrays[block].weight)
            self.streams.pin(source)
            blocks[block] = piece.view(block.dtype)
            copies.append((blocks[block], source))
        return _Upload(blocks, self.streams.upload(copies, buffer.free), buffer)

    def _receive(self, upload: _Upload) -> Weights:
        self.streams.wait(upload.arrived)
        weights: Weights = {}
        for block, flat in upload.blocks.items():
            views = block.views(flat.float() if self.widen and flat.is_floating_point() else flat)
            weights |= {name: view.detach().requires_grad_(block.trainable) for name, view in views.items()}
        return weights
