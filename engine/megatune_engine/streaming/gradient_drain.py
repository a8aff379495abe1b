"""Gradients on their way down: summed in fp32 on the GPU, measured for clipping, then sent to the host."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from megatune_engine.optimizer.overlapped import Optimizer
from megatune_engine.store.device_cache import DeviceCache
from megatune_engine.store.host_store import HostStore
from megatune_engine.store.units import ALIGNMENT, Block, Unit, trained_weights
from megatune_engine.streaming.gradient_sum import GradientSum, choose_add
from megatune_engine.system.compiler import Compiler
from megatune_engine.system.streams import StreamEvent, Streams


class GradientDrain:
    def __init__(
        self, store: HostStore, cache: DeviceCache, optimizer: Optimizer, streams: Streams, compiler: Compiler
    ) -> None:
        self._store, self._cache, self._optimizer = store, cache, optimizer
        self._streams, self._add = streams, choose_add(streams.device, compiler)
        self.cached: dict[Block, Tensor] = {}  # the gradients of cached units, which stay on the GPU
        self._sums: dict[tuple[str, tuple[int, ...]], GradientSum] = {}  # by name, and group of experts
        self._squares: list[Tensor] = []
        self._leaving: list[Tensor] = []
        self._left: StreamEvent = None

    def add(
        self, gradients: Mapping[str, Tensor | None], *, last: bool = False, experts: tuple[int, ...] = ()
    ) -> None:
        """Add to these weights' sums. `last` promises that nothing more will be added to them in this step."""
        for name, gradient in gradients.items():
            if gradient is None:
                continue
            if (name, experts) in self._sums:
                self._sums[name, experts].add(gradient, last=last)
            else:
                self._sums[name, experts] = GradientSum(gradient, self._add)

    def backward(
        self,
        outputs: Sequence[Tensor],
        gradients: Sequence[Tensor],
        weights: Mapping[str, Tensor],
        inputs: Sequence[Tensor] = (),
    ) -> Sequence[Tensor]:
        """A backward pass that adds the gradients of `weights` here, and returns those of `inputs`.

        It serves the head and the embedding, each of which is one matrix so large that a spare copy would set the peak.
        """
        trained = trained_weights(weights)
        found = torch.autograd.grad(outputs, [*trained.values(), *inputs], gradients, allow_unused=True)
        self.add(dict(zip(trained, found, strict=False)))
        for name in trained:
            if total := self._sums.get((name, ())):
                total.widen()
        return found[len(trained) :]

    def send(self, unit: Unit) -> None:
        """Start to download a unit's finished gradients. Those of a cached unit stay on the GPU, in `cached`."""
        if unit.whole in self._cache:
            for block in unit.trained_blocks:
                self._keep(block, self._gather(block))
        elif unit.trained_blocks:
            self._streams.wait(self._left)  # whatever reuses the last unit's memory must follow its download
            self._leaving.clear()
            self._leaving += map(self._gather, unit.trained_blocks)
            copies = []
            for block, flat in zip(unit.trained_blocks, self._leaving, strict=True):
                self._streams.pin(on_host := self._store.arrays[block.in_store].present["gradient"])
                copies += [(stored, own) for own, stored in block.spans(flat, on_host)]
            self._optimizer.wait_for_moments(unit.whole)  # which are made from the last step's gradients
            self._left = self._streams.download(copies, self._streams.record_event())

    def take_norm(self) -> Tensor:
        """The global norm of all that was sent since it was last taken."""
        squares, self._squares = self._squares, []
        return torch.stack(squares).sum().sqrt()

    def _keep(self, block: Block, flat: Tensor) -> None:
        if (whole := block.selected_from) is None:
            self.cached[block] = flat
            return
        if whole not in self.cached:
            self.cached[whole] = flat.new_zeros(whole.size)
        for own, kept in block.spans(flat, self.cached[whole]):
            kept.copy_(own)

    def _gather(self, block: Block) -> Tensor:
        """A block's gradients end to end, in its own dtype."""
        flat = torch.zeros(block.size, dtype=block.dtype, device=self._streams.device)
        for name, view in block.views(flat).items():
            if (name, block.experts) in self._sums:
                self._sums.pop((name, block.experts)).write_to(view)
        # In two stages: one fp32 sum over a billion squares loses digits.
        rows = torch.linalg.vector_norm(flat.view(-1, ALIGNMENT), dim=1, dtype=torch.float32)
        self._squares.append(rows.double().square().sum())
        return flat
