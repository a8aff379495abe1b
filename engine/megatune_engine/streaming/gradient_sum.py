"""One weight's gradient, summed over a step's micro-batches in fp32 and rounded once."""

from collections.abc import Callable

import torch
from torch import Tensor

from megatune_engine.system.compiler import Compiler
from megatune_engine.system.failures import first_line

Add = Callable[[Tensor, Tensor, Tensor], None]  # writes the sum of the first two into the third


def choose_add(device: torch.device, compiler: Compiler) -> Add:
    """A job that compiles on a GPU uses the Triton kernel. If that fails, it counts as a failure to compile."""

    def add(first: Tensor, second: Tensor, out: Tensor) -> None:
        if compiler.enabled:
            try:
                from megatune_engine.streaming.triton_sum import add_fused  # only a GPU build has Triton

                return add_fused(first, second, out)
            except torch.OutOfMemoryError:
                raise
            except Exception as failure:
                compiler.give_up(f"the kernel that sums gradients did not run: {first_line(failure)}.")
        return add_plainly(first, second, out)

    return add if device.type == "cuda" else add_plainly


def add_plainly(first: Tensor, second: Tensor, out: Tensor) -> None:
    if out.itemsize > first.itemsize:
        first = out.copy_(first)  # or else torch would round the sum to bf16
    torch.add(first, second, out=out)


class GradientSum:
    """The first term is not copied but added to the second, and the last is added only in `write_to`.

    That saves two passes over the fp32 sum.
    """

    def __init__(self, first: Tensor, add: Add) -> None:
        self._add = add
        self._total, self._owns_total = first, False  # autograd may have given `first` to another weight too
        self._last: Tensor | None = None

    def add(self, term: Tensor, *, last: bool) -> None:
        if last:
            self._last = term
            return
        total = self._total if self._owns_total else term.new_empty(term.shape, dtype=torch.float32)
        self._add(self._total, term, total)
        self._total, self._owns_total = total, True

    def widen(self) -> None:
        """Copy the first term into fp32 now, so that it is never held beside both the second and their sum."""
        if not self._owns_total:
            self._total = self._total.new_empty(self._total.shape, dtype=torch.float32).copy_(self._total)
            self._owns_total = True

    def write_to(self, out: Tensor) -> None:
        if self._last is None:
            out.copy_(self._total)
        else:
            self._add(self._total, self._last, out)
