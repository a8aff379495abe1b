"""The work queue of one pass of an update: the windows of host memory that are left. Two threads may take from it."""

import threading
from collections import deque
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from megatune_engine.optimizer.adamw import Writes
from megatune_engine.store.units import Block, Unit


class Window(NamedTuple):
    unit: Unit
    block: Block
    elements: slice
    writes: Writes

    @property
    def size(self) -> int:
        return self.elements.stop - self.elements.start


class Backlog:
    def __init__(self, units: Mapping[Unit, Writes]) -> None:
        self._writes = units
        self._changed = threading.Condition()
        self._untaken = deque((unit, block, 0) for unit in units for block in unit.trained_blocks)
        self._unfinished = {unit: unit.trained_size for unit in units}  # elements
        self._failure: BaseException | None = None

    def take(self, length: int | None) -> Iterator[Window]:
        """The next window that nobody has taken, until none is left. With no `length`, each is a whole block."""
        while True:
            with self._changed:
                if not self._untaken:
                    return
                unit, block, start = self._untaken.popleft()
                stop = min(start + (length or block.size), block.size)
                if stop < block.size:
                    self._untaken.appendleft((unit, block, stop))
            yield Window(unit, block, slice(start, stop), self._writes[unit])

    def finish(self, window: Window) -> None:
        with self._changed:
            self._unfinished[window.unit] -= window.size
            if self.is_done_with(window.unit):
                self._changed.notify_all()

    def fail(self, failure: BaseException) -> None:
        """No more is handed out, and whoever waits gets the failure."""
        with self._changed:
            self._failure = failure
            self._untaken.clear()
            self._changed.notify_all()

    def is_done_with(self, unit: Unit) -> bool:
        return not self._unfinished.get(unit)

    def wait_for(self, unit: Unit) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._failure or self.is_done_with(unit))
        if self._failure:
            raise self._failure
