"""The one way in which weights reach the GPU: for training, rollouts, chat and reward models.

There are two buffers. While the GPU computes from one, the next unit that travels is copied into the other. Packed
weights travel packed, and are decoded into a third buffer when their unit's turn comes.
"""

import itertools
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor

from megatune_engine.optimizer.overlapped import Optimizer
from megatune_engine.store.decoding import WeightDecoder
from megatune_engine.store.host_store import FrozenWeights, HostStore
from megatune_engine.store.units import Block, Unit, Weights, runs_of, unpacked_room
from megatune_engine.system.streams import StreamEvent, Streams

_WIDENED_AT_ONCE = 2**24  # elements


@dataclass
class _Buffer:
    memory: Tensor
    free: StreamEvent  # its last reader is done


@dataclass(frozen=True)
class _Upload:
    blocks: dict[Block, Weights]  # as they are stored
    arrived: StreamEvent = None
    buffer: _Buffer | None = None


@dataclass(frozen=True)
class WeightFeed:
    store: HostStore
    streams: Streams
    optimizer: Optimizer | None = None  # if it may still be updating the store
    resident: Mapping[Block, Tensor] = field(default_factory=dict)  # already on the device
    frozen: FrozenWeights = field(default_factory=dict)  # sent in place of the store's blocks
    decoder: WeightDecoder = field(default_factory=WeightDecoder)

    def hold(self, unit: Unit) -> Weights:
        """A unit's weights in memory of their own, for as long as the caller keeps them."""
        upload = self._request(unit, self._buffers([unit], 1))
        weights = self._receive(upload, self._allocate(unit.unpacked_bytes))
        if upload.buffer and unit.unpacked_bytes:  # copying the few others out frees the packed ones' memory
            for name in (name for block in unit.blocks if not block.unpacked_bytes for name in block.tensors):
                weights[name] = weights[name].detach().clone().requires_grad_(weights[name].requires_grad)
        return weights

    def with_resident(self, units: Sequence[Unit]) -> Self:
        """A feed that keeps these units on the device as they are stored. A CPU computes from the store itself."""
        for unit in units:
            self._wait_for_update(unit)
        blocks = (block for unit in units for block in unit.blocks)
        device = self.streams.device
        return replace(self, resident={block: self._pinned_source(block).to(device) for block in blocks})

    def stream(self, units: Sequence[Unit], *, repeat: bool = False) -> Generator[Weights, None, None]:
        """Each unit's weights in turn, valid until the next are asked for. Generation goes round with `repeat`.

        The first upload starts before anything is asked for.
        """
        buffers = self._buffers(units, 2)
        decoded = self._allocate(max((unit.unpacked_bytes for unit in units), default=0))
        travelling = [unit for unit in units if self._travels(unit)]
        to_travel = itertools.cycle(travelling) if repeat else iter(travelling)

        def early(unit: Unit | None) -> _Upload | None:
            """Start the upload now, unless that would block on the optimizer before this layer's work is queued."""
            is_ready = unit and (not self.optimizer or self.optimizer.has_new_weights(unit.whole))
            return self._request(unit, buffers) if unit and is_ready else None

        def arrivals(following: Unit | None, ahead: _Upload | None) -> Generator[Weights, None, None]:
            for unit in itertools.cycle(units) if repeat else units:
                if unit is following:
                    upload, ahead = ahead or self._request(unit, buffers), None
                    following = next(to_travel, None)
                else:
                    upload = self._request(unit, buffers)
                ahead = ahead or early(following)
                yield self._receive(upload, decoded)
                if upload.buffer:
                    upload.buffer.free = self.streams.record_event()

        first = next(to_travel, None)
        return arrivals(first, early(first))

    def _wait_for_update(self, unit: Unit) -> None:
        if self.optimizer:
            self.optimizer.wait_for_weights(unit.whole)

    def _travels(self, unit: Unit) -> bool:
        return any(
            block.in_store not in self.resident or block.in_store in self.frozen for block in unit.blocks
        )

    def _allocate(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self.streams.device)

    def _buffers(self, units: Sequence[Unit], count: int) -> Iterator[_Buffer]:
        size = max((unit.bytes for unit in units if self._travels(unit)), default=0)
        memories = [self._allocate(size) for _ in range(count)]
        # The allocator may hand out memory that queued kernels still use.
        return itertools.cycle([_Buffer(memory, self.streams.record_event()) for memory in memories])

    def _request(self, unit: Unit, buffers: Iterator[_Buffer]) -> _Upload:
        if not self._travels(unit):
            return _Upload({block: self._from_resident(block) for block in unit.blocks})
        self._wait_for_update(unit)
        buffer = next(buffers)
        pieces = buffer.memory[: unit.bytes].split([block.bytes for block in unit.blocks])
        blocks, copies = {}, []
        for block, piece in zip(unit.blocks, pieces, strict=True):
            blocks[block] = block.views(flat := piece.view(block.dtype))
            copies += block.spans(flat, self._pinned_source(block))
        return _Upload(blocks, self.streams.upload(copies, buffer.free), buffer)

    def _pinned_source(self, block: Block) -> Tensor:
        source = self.frozen.get(block.in_store, self.store.arrays[block.in_store].weight)
        self.streams.pin(source)
        return source

    def _from_resident(self, block: Block) -> Weights:
        stacks, runs = block.in_store.views(self.resident[block.in_store]), runs_of(block.experts)
        if len(runs) > 1:
            return {name: torch.cat([stack[run] for run in runs]) for name, stack in stacks.items()}
        return {name: stack[runs[0]] if runs else stack for name, stack in stacks.items()}

    def _receive(self, upload: _Upload, decoded: Tensor) -> Weights:
        self.streams.wait(upload.arrived)
        weights: Weights = {}
        for block, tensors in upload.blocks.items():
            for name, tensor in tensors.items():
                if (spec := block.tensors[name]).packing:
                    room, decoded = decoded.tensor_split([unpacked_room(spec)])
                    tensor = self.decoder.decode(spec, tensor, room.view(spec.dtype))
                weights[name] = tensor.detach().requires_grad_(block.trainable)
        return weights


class Fp32Feed(WeightFeed):
    """Widens weights to fp32, for the self-check.

    It does not prefetch, since one unit in fp32 already takes the memory of two buffers in bf16.
    """

    def hold(self, unit: Unit) -> Weights:
        weights: Weights = {}
        for block in unit.blocks:
            dtype = torch.float32 if block.dtype.is_floating_point else block.dtype
            flat = torch.empty(block.size, dtype=dtype, device=self.streams.device)
            for target, source in block.spans(flat, self._pinned_source(block)):
                pieces = (each.flatten().split(_WIDENED_AT_ONCE) for each in (target, source))
                for wide, narrow in zip(*pieces, strict=True):
                    wide.copy_(narrow.to(wide.device, non_blocking=True))
            for name, tensor in block.views(flat).items():
                if (spec := block.tensors[name]).packing:
                    room = torch.empty(spec.shape.numel(), device=flat.device)
                    tensor = self.decoder.decode(spec, tensor, room)
                weights[name] = tensor.detach().requires_grad_(block.trainable)
        return weights

    def stream(self, units: Sequence[Unit], *, repeat: bool = False) -> Generator[Weights, None, None]:
        for unit in itertools.cycle(units) if repeat else units:
            yield (weights := self.hold(unit))
            weights.clear()
