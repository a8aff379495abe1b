"""Spare GPU memory holds some units with their optimizer state, so they never cross the bus.

Their gradients are not part of it. Those exist only from the backward pass to the update, so they can use the memory
that the activations leave behind.
"""

from collections.abc import Collection

import torch

from megatune_engine.store.host_store import Arrays, HostStore
from megatune_engine.store.units import Block, Unit
from megatune_engine.system.streams import Streams


class DeviceCache:
    def __init__(self, store: HostStore, units: Collection[Unit], streams: Streams, *, fresh: bool) -> None:
        """Before the first update the state is `fresh`: its moments are zeros, and need not be read."""
        self._store, self._units, self._streams = store, units, streams
        self.arrays = {block: self._fetch(block, fresh) for unit in units for block in unit.blocks}
        self.dirty = False

    def __contains__(self, unit: Unit) -> bool:
        return unit in self._units

    def write_back(self) -> None:
        if not self.dirty:
            return
        for block in (block for unit in self._units for block in unit.trained_blocks):
            for part, array in self.arrays[block].present.items():
                on_host = self._store.arrays[block].present[part]
                if not self._store.disk:
                    # It goes back at every checkpoint, ten times as fast if pinned.
                    self._streams.pin(on_host)
                on_host.copy_(array)
        self.dirty = False

    def _fetch(self, block: Block, fresh: bool) -> Arrays:
        device, parts = self._streams.device, {}
        for part, array in self._store.arrays[block].present.items():
            if fresh and part in ("mean", "variance"):
                parts[part] = torch.zeros_like(array, device=device)
            elif part != "gradient":
                parts[part] = array.to(device, copy=True)
        return Arrays(**parts)
