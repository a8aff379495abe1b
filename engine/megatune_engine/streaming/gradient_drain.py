"""Gradients on their way down: summed in fp32 on the GPU, measured for clipping, then sent to the host."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from megatune_engine.store.device_cache import DeviceCache
from megatune_engine.store.host_store import HostStore
from megatune_engine.store.units import ALIGNMENT, Block, Unit, Units
from megatune_engine.system.compiler import UNCOMPILED, Compiler
from megatune_engine.system.streams import StreamEvent, Streams

# In elements. torch's own kernel for adding bf16 to fp32 reaches about half of the memory's speed.
_WORTH_COMPILING = 2**23


@dataclass
class _StagingBuffer:
    memory: Tensor
    sent: StreamEvent = None


def staging_bytes(units: Units) -> int:
    """A layer's gradients leave in one piece, and a larger unit's in several."""
    return max([2**20, *(block.bytes for unit in units.layers for block in unit.trained_blocks)])


class GradientDrain:
    def __init__(self, store: HostStore, cache: DeviceCache, streams: Streams, compiler: Compiler) -> None:
        self._store, self._cache, self._streams, self._compiler = store, cache, streams, compiler
        self._staging_bytes = size = staging_bytes(store.units)
        self._buffers = itertools.cycle(
            [_StagingBuffer(torch.empty(size, dtype=torch.uint8, device=streams.device)) for _ in range(2)]
        )
        self._sums: dict[Block, Tensor] = {}
        self._squares: list[Tensor] = []

    def add(self, gradients: Mapping[str, Tensor | None]) -> None:
        for name, gradient in gradients.items():
            if gradient is not None:
                block = self._store.block_of(name)
                total = block.view(self._sum(block), name)
                compiler = self._compiler if total.numel() >= _WORTH_COMPILING else UNCOMPILED
                compiler.run(_add_into, total.flatten().detach(), gradient.flatten().detach(), dynamic=True)

    def backward(
        self,
        outputs: Sequence[Tensor],
        gradients: Sequence[Tensor],
        weights: Mapping[str, Tensor],
        inputs: Sequence[Tensor] = (),
    ) -> Sequence[Tensor]:
        """A backward pass that adds the gradients of `weights` here, and returns those of `inputs`."""
        trained = {name: weight for name, weight in weights.items() if weight.requires_grad}
        found = torch.autograd.grad(outputs, [*trained.values(), *inputs], gradients, allow_unused=True)
        self.add(dict(zip(trained, found, strict=False)))
        return found[len(trained) :]

    def send(self, unit: Unit) -> None:
        """Nothing more will be added to this unit in this step."""
        for block in unit.trained_blocks:
            total = self._sum(block)
            del self._sums[block]
            # In two stages: one fp32 sum over a billion squares loses digits.
            rows = torch.linalg.vector_norm(total.view(-1, ALIGNMENT), dim=1)
            self._squares.append(rows.double().square().sum())
            if unit in self._cache:
                self._cache.arrays[block].present["gradient"].copy_(total)
            else:
                self._download(total, self._store.arrays[block].present["gradient"])

    def take_norm(self) -> Tensor:
        """The global norm of all that was sent since it was last taken."""
        squares, self._squares = self._squares, []
        return torch.stack(squares).sum().sqrt()

    def _sum(self, block: Block) -> Tensor:
        if block not in self._sums:
            self._sums[block] = torch.zeros(block.size, dtype=torch.float32, device=self._streams.device)
        return self._sums[block]

    def _download(self, total: Tensor, on_host: Tensor) -> None:
        length = self._staging_bytes // on_host.itemsize
        for piece, target in zip(total.split(length), on_host.split(length), strict=True):
            buffer = next(self._buffers)
            self._streams.wait(buffer.sent)
            staged = buffer.memory[: target.nbytes].view(on_host.dtype).copy_(piece)
            buffer.sent = self._streams.download([(target, staged)], self._streams.record_event())


def _add_into(total: Tensor, gradient: Tensor) -> None:
    total.add_(gradient)
