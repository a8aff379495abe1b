"""Background work that projects take in turns."""

import threading
import time
from collections.abc import Callable, Mapping

from megatune_core.processes.background import log_errors


class Turns:
    """Runs one item of each project at a time, and `at_once` in all. Who has waited longest goes first."""

    def __init__(
        self,
        name: str,
        at_once: int,
        waiting: Callable[[], Mapping[str, str]],
        run: Callable[[str, str], None],
    ) -> None:
        """`waiting` gives each project's next item, and `run` takes a project and its item."""
        self._name, self._at_once, self._waiting, self._run = name, at_once, waiting, run
        self._running: set[str] = set()
        self._served_at: dict[str, float] = {}
        self._lock = threading.Lock()

    def start_next(self) -> None:
        with self._lock:
            waiting = self._waiting()
            in_order = sorted(waiting.keys() - self._running, key=lambda name: self._served_at.get(name, 0))
            for project in in_order[: self._at_once - len(self._running)]:
                self._running.add(project)
                arguments = project, waiting[project]
                threading.Thread(target=self._serve, args=arguments, name=self._name, daemon=True).start()

    def _serve(self, project: str, item: str) -> None:
        """After a failure the next item waits for the next call of `start_next`, as it may be the same one."""
        with log_errors(self._name):
            try:
                self._run(project, item)
            finally:
                with self._lock:
                    self._running.remove(project)
                    self._served_at[project] = time.monotonic()
            self.start_next()
