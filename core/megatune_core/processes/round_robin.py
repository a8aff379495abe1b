"""Runs background work on threads, fairly: no one project or webhook endpoint can hold up the others."""

import threading
import time
from collections.abc import Callable, Mapping

from megatune_core.processes.background import log_errors


class RoundRobin:
    """Runs one item of each owner at a time, and `at_once` in all. The owner served least recently goes first.

    `waiting()` gives each owner's next item, such as a project's oldest unchecked file. `run(owner, item)` does it.
    """

    def __init__(
        self,
        name: str,
        at_once: int,
        waiting: Callable[[], Mapping[str, str]],
        run: Callable[[str, str], None],
    ) -> None:
        self.name = name
        self._at_once, self._waiting, self._run = at_once, waiting, run
        self._running: set[str] = set()
        self._served_at: dict[str, float] = {}
        self._lock = threading.Lock()

    def start_next(self) -> None:
        with self._lock:
            waiting = self._waiting()
            in_order = sorted(waiting.keys() - self._running, key=lambda owner: self._served_at.get(owner, 0))
            for owner in in_order[: self._at_once - len(self._running)]:
                self._running.add(owner)
                arguments = owner, waiting[owner]
                threading.Thread(target=self._serve, args=arguments, name=self.name, daemon=True).start()

    def is_idle(self) -> bool:
        """Whether nothing runs and nothing waits."""
        with self._lock:
            return not self._running and not self._waiting()

    def _serve(self, owner: str, item: str) -> None:
        """A failure starts nothing, since the next item may be the same one. The next `start_next` retries it."""
        with log_errors(self.name):
            try:
                self._run(owner, item)
            finally:
                with self._lock:
                    self._running.remove(owner)
                    self._served_at[owner] = time.monotonic()
            self.start_next()
