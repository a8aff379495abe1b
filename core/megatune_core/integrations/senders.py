"""The API's threads that send the webhooks and tracker updates which `jobs.scheduling.announcements` has stored."""

import threading
import time

from megatune_core.integrations.trackers import runs, sync
from megatune_core.integrations.webhooks import deliveries
from megatune_core.processes.background import log_errors, repeat
from megatune_core.processes.round_robin import RoundRobin
from megatune_core.service import Service

# An endpoint has one thread at a time, so it takes this many slow ones to delay another.
_ENDPOINTS_AT_ONCE = 256
_RUNS_AT_ONCE = 16  # each is a process of up to 250 MB


class Senders:
    def __init__(self, service: Service, stop: threading.Event) -> None:
        def due_runs() -> dict[str, str]:
            return {run_id: run_id for run_id in runs.due(service, with_running_jobs=not stop.is_set())}

        webhooks = RoundRobin(
            "webhooks",
            _ENDPOINTS_AT_ONCE,
            waiting=lambda: deliveries.due(service),
            run=lambda _, delivery_id: deliveries.attempt(service, delivery_id),
        )
        trackers = RoundRobin(
            "trackers",
            _RUNS_AT_ONCE,
            waiting=due_runs,
            run=lambda _, run_id: sync.sync(service, stop, run_id),
        )
        self._senders = webhooks, trackers
        for sender in self._senders:
            repeat(sender.name, sender.start_next, 1, stop)

    def drain(self) -> None:
        """After `stop`, send what is still due, for a limited time.

        `megatune train` stops its own service as soon as the job ends, and that end must still be reported.
        """
        deadline = time.monotonic() + sync.STOPPING_SECONDS + 2  # for a run to record that it was cut short
        with log_errors("integrations"):
            while time.monotonic() < deadline and not all(sender.is_idle() for sender in self._senders):
                for sender in self._senders:
                    sender.start_next()
                time.sleep(0.1)
