"""Spare GPU memory holds the first units whole, so they never travel and the GPU updates them itself.

The first ones, because the host's updates can only hide behind the part of the forward pass that precedes them.
"""

from megatune_engine.store.host_store import Arrays, HostStore
from megatune_engine.store.units import Block, Unit
from megatune_engine.system.streams import Streams


class DeviceCache:
    def __init__(self, store: HostStore, count: int, streams: Streams) -> None:
        self._store = store
        self._units = store.units.in_order[:count]
        self.arrays: dict[Block, Arrays] = {
            block: self._fetch(block, streams) for unit in self._units for block in unit.blocks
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

    def _fetch(self, block: Block, streams: Streams) -> Arrays:
        homes = self._store.arrays[block].present
        if not self._store.disk:
            for home in homes.values():
                streams.pin(home)  # it goes back at every checkpoint, ten times as fast if pinned
        return Arrays(**{part: home.to(streams.device, copy=True) for part, home in homes.items()})
