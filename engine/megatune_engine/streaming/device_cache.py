"""Spare GPU memory holds the first units whole, so they never travel and the GPU updates them itself.

The first ones, because the host's updates can only hide behind the part of the forward pass that precedes them.
"""

import torch

from megatune_engine.streaming.host_store import Arrays, HostStore
from megatune_engine.streaming.units import Block, Unit


class DeviceCache:
    def __init__(self, store: HostStore, count: int, device: torch.device) -> None:
        self._store = store
        self._units = store.units.in_order[:count]
        self.arrays: dict[Block, Arrays] = {
            block: _copy_to(device, store.arrays[block]) for unit in self._units for block in unit.blocks
        }
        self.ahead_of_host = False

    def __contains__(self, unit: Unit) -> bool:
        return unit in self._units

    def write_back(self) -> None:
        if not self.ahead_of_host:
            return
        for unit in self._units:
            for block in unit.trained_blocks:
                for part, array in self._store.arrays[block].present.items():
                    if part != "gradient":
                        array.copy_(self.arrays[block].present[part])
        self.ahead_of_host = False


def _copy_to(device: torch.device, arrays: Arrays) -> Arrays:
    return Arrays(**{part: array.to(device, copy=True) for part, array in arrays.present.items()})
