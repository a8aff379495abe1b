"""Runs a request's engine code in a process of its own, where it cannot stall the API.

The process is forked from a server that has done the slow imports, so it starts in milliseconds. It ends at its
limits, and as soon as its caller stops waiting. See `fork_server` for the other end.
"""

import contextvars
import pickle
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

from megatune_core.processes.children import Child, ChildError
from megatune_core.processes.work import Work

_WATCH_SECONDS = 0.25
# On a busy machine, a project that asks for one thing at a time gets nearly as much of the CPU as the API does.
# One that has lately asked for several at once gets what is left.
_NICENESS, _CROWDING_NICENESS = 1, 19
_CROWDING_SECONDS = 5


class Requester:
    """The project that some work is for. `watch` raises to cancel the work, as when the client has disconnected."""

    def __init__(self, project: str, watch: Callable[[], None]) -> None:
        self.project = project
        self._watch = watch
        self._watched_at = time.monotonic()

    def check(self, *_: object) -> None:
        """Call `watch`, at most four times a second, so that this can serve as a progress callback."""
        if time.monotonic() - self._watched_at >= _WATCH_SECONDS:
            self._watch()
            self._watched_at = time.monotonic()

    def also(self, watch: Callable[[], object]) -> "Requester":
        """The same requester, with a second reason to cancel."""

        def both() -> None:
            self._watch()
            watch()

        return Requester(self.project, both)


class Forks:
    def __init__(self) -> None:
        self._servers: dict[tuple[str, ...], Child] = {}
        self._running: Counter[str] = Counter()  # by project
        self._crowding_until: dict[str, float] = {}
        self._lock = threading.Lock()

    def call(self, work: Work, requester: Requester, *arguments: Any, **keywords: Any) -> Any:
        """The function's result. Raises `ChildError` if it fails, dies or passes a limit."""
        with self._fork(work) as fork, self._niceness(requester.project) as niceness:
            try:
                _receive(fork, requester)  # it has started
                fork.send((work, niceness, pickle.dumps((arguments, keywords))))
                outcome = _receive(fork, requester)
            except (EOFError, ConnectionError):
                raise ChildError(f"{work.what} failed, as its process was lost.", "crashed") from None
        if isinstance(outcome, ChildError):
            raise outcome
        return outcome.value

    def close(self) -> None:
        with self._lock:
            while self._servers:
                self._servers.popitem()[1].close()

    def _fork(self, work: Work) -> Connection:
        ours, theirs = Pipe()
        with theirs, self._lock:
            server = self._servers.get(work.preload)
            if server is None or not server.is_alive:
                if server:
                    server.close()
                # In a context of its own, or its log lines would all bear this request's id.
                server = self._servers[work.preload] = contextvars.Context().run(
                    Child, "megatune_core.processes.fork_server:serve", work.preload, own_session=False
                )
            server.send_connection(theirs)
        return ours

    @contextmanager
    def _niceness(self, project: str) -> Iterator[int]:
        with self._lock:
            self._running[project] += 1
            if self._running[project] > 1:
                self._crowding_until[project] = time.monotonic() + _CROWDING_SECONDS
            is_crowding = time.monotonic() < self._crowding_until.get(project, 0)
        try:
            yield _CROWDING_NICENESS if is_crowding else _NICENESS
        finally:
            with self._lock:
                self._running -= Counter([project])


def _receive(fork: Connection, requester: Requester) -> Any:
    while not fork.poll(_WATCH_SECONDS):
        requester.check()
    return fork.recv()
