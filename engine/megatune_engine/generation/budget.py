"""How much GPU memory the forward passes between two steps may take."""

import torch

from megatune_engine.generation.placement import USABLE_SHARE, free_gpu_bytes


class SteadyBudget:
    """Keeps giving its first measurement of free memory, for as long as that much is really free.

    Rounding depends on the size of a batch. So that size must not follow the little that earlier steps leave on the
    GPU, or a resumed job would get other results.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._measured = 0

    def bytes(self) -> int | None:
        """None on a CPU, whose batches have a fixed size."""
        if self._device.type != "cuda":
            return None
        usable = free_gpu_bytes(self._device)
        if not 0 < self._measured <= usable / USABLE_SHARE:
            self._measured = usable
        return self._measured
