"""Spare GPU memory holds the first units whole, so they never cross the bus and the GPU updates them itself.

The host updates a unit while the next forward pass runs the units before it. The first ones have none before them,
so they gain most from being cached.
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
        self.dirty = False

    def __contains__(self, unit: Unit) -> bool:
        return unit in self._units

    def write_back(self) -> None:
        if not self.dirty:
            return
        for unit in self._units:
            for block in unit.trained_blocks:
                for part, array in self._store.arrays[block].present.items():
                    if part != "gradient":
                        array.copy_(self.arrays[block].present[part])
        self.dirty = False

    def _fetch(self, block: Block, streams: Streams) -> Arrays:
        on_host = self._store.arrays[block].present
        if not self._store.disk:
            for array in on_host.values():
                streams.pin(array)  # it goes back at every checkpoint, ten times as fast if pinned
        return Arrays(**{part: array.to(streams.device, copy=True) for part, array in on_host.items()})
