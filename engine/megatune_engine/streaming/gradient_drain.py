"""Gradients on their way down: summed in fp32 on the GPU, measured for clipping, then sent to the host."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from megatune_engine.optimizer.overlapped import Optimizer
from megatune_engine.store.device_cache import DeviceCache
from megatune_engine.store.host_store import HostStore
from megatune_engine.store.units import ALIGNMENT, Block, Unit
from megatune_engine.system.compiler import UNCOMPILED, Compiler
from megatune_engine.system.streams import StreamEvent, Streams

# In elements. torch's own kernel for adding bf16 to fp32 reaches about half of the memory's speed.
_WORTH_COMPILING = 2**23


class GradientDrain:
    def __init__(
        self, store: HostStore, cache: DeviceCache, optimizer: Optimizer, streams: Streams, compiler: Compiler
    ) -> None:
        self._store, self._cache, self._optimizer = store, cache, optimizer
        self._streams, self._compiler = streams, compiler
        self.cached: dict[Block, Tensor] = {}  # the gradients of cached units, which stay on the GPU
        # A small step makes one gradient for each weight, and that needs no sum.
        self._single: dict[str, Tensor] = {}
        self._sums: dict[str, Tensor] = {}
        self._squares: list[Tensor] = []
        self._leaving: list[Tensor] = []
        self._left: StreamEvent = None

    def add(self, gradients: Mapping[str, Tensor | None]) -> None:
        for name, gradient in gradients.items():
            if gradient is None:
                continue
            if name in self._single:
                first = self._single.pop(name)
                self._sums[name] = first.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
            if (total := self._sums.get(name)) is None:
                self._single[name] = gradient
            else:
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
        if unit in self._cache:
            self.cached |= {block: self._gather(block) for block in unit.trained_blocks}
        elif unit.trained_blocks:
            self._streams.wait(self._left)  # whatever reuses the last unit's memory must follow its download
            self._leaving.clear()
            self._leaving += map(self._gather, unit.trained_blocks)
            on_host = [self._store.arrays[block].present["gradient"] for block in unit.trained_blocks]
            for array in on_host:
                self._streams.pin(array)
            self._optimizer.wait_for_moments(unit)  # which are made from the last step's gradients
            copies = zip(on_host, self._leaving, strict=True)
            self._left = self._streams.download(copies, self._streams.record_event())

    def take_norm(self) -> Tensor:
        """The global norm of all that was sent since it was last taken."""
        squares, self._squares = self._squares, []
        return torch.stack(squares).sum().sqrt()

    def _gather(self, block: Block) -> Tensor:
        """A block's gradients end to end, in its own dtype."""
        flat = torch.zeros(block.size, dtype=block.dtype, device=self._streams.device)
        for name, view in block.views(flat).items():
            if (total := self._sums.pop(name, self._single.pop(name, None))) is not None:
                view.copy_(total)
        # In two stages: one fp32 sum over a billion squares loses digits.
        rows = torch.linalg.vector_norm(flat.view(-1, ALIGNMENT), dim=1, dtype=torch.float32)
        self._squares.append(rows.double().square().sum())
        return flat


def _add_into(total: Tensor, gradient: Tensor) -> None:
    total.add_(gradient)
