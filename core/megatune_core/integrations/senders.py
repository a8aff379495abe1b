"""The API's threads that send what `announce` has stored."""

import threading
import time
from collections.abc import Callable

from megatune_core.integrations.trackers import runs, sync
from megatune_core.integrations.webhooks import deliveries
from megatune_core.processes.background import log_errors, repeat
from megatune_core.processes.turns import Turns
from megatune_core.service import Service

# An endpoint has one thread at a time, so it takes this many slow ones to delay another.
_ENDPOINTS_AT_ONCE = 256
_RUNS_AT_ONCE = 16  # each is a process of up to 250 MB


class Senders:
    def __init__(self, service: Service, stop: threading.Event) -> None:
        def due_runs() -> dict[str, str]:
            return {run_id: run_id for run_id in runs.due(service, with_running_jobs=not stop.is_set())}

        self._senders = (
            _Sender(
                "webhooks",
                _ENDPOINTS_AT_ONCE,
                lambda: deliveries.due(service),
                lambda delivery_id: deliveries.attempt(service, delivery_id),
            ),
            _Sender("trackers", _RUNS_AT_ONCE, due_runs, lambda run_id: sync.sync(service, stop, run_id)),
        )
        for sender in self._senders:
            repeat(sender.name, sender.turns.start_next, 1, stop)

    def drain(self) -> None:
        """After `stop`, send what is due, for a limited time. A command's own service ends as soon as its job has."""
        deadline = time.monotonic() + sync.STOPPING_SECONDS + 2  # for a run to record that it was cut short
        with log_errors("integrations"):
            while time.monotonic() < deadline and not all(sender.is_idle() for sender in self._senders):
                for sender in self._senders:
                    sender.turns.start_next()
                time.sleep(0.1)


class _Sender:
    def __init__(
        self, name: str, at_once: int, due: Callable[[], dict[str, str]], send: Callable[[str], None]
    ) -> None:
        self.name, self._due, self._send = name, due, send
        self.turns = Turns(name, at_once, due, self._run)
        self._sending: set[str] = set()

    def is_idle(self) -> bool:
        """In this order, since an item stops being due only after it is in `_sending`."""
        return not self._due() and not self._sending

    def _run(self, key: str, item: str) -> None:
        self._sending.add(key)
        try:
            self._send(item)
        finally:
            self._sending.remove(key)
