"""Keeps one run in a tracker up to date with its job, for as long as that job runs.

The database is the only source, so a tracker that fails or hangs costs the job nothing, and catches up later.
"""

import math
import threading
import time
from contextlib import closing, suppress
from typing import Any

from megatune_core.integrations.trackers import client_process, runs
from megatune_core.integrations.trackers.client_process import JobState, RunSpec
from megatune_core.integrations.trackers.runs import RunLease
from megatune_core.integrations.trackers.updates import Updates
from megatune_core.jobs.scheduling.leases import LeaseLostError
from megatune_core.processes.children import Child, ChildDiedError, ChildError
from megatune_core.processes.logs import log_context
from megatune_core.processes.redaction import tracker_variables
from megatune_core.service import Service
from megatune_engine.system.wording import duration

ANSWER_SECONDS = 120
STOPPING_SECONDS = 30  # for all that is left, once the service stops
_POLL_SECONDS = 1
_NICENESS = 5


def sync(service: Service, stop: threading.Event, run_id: str) -> None:
    if (lease := runs.claim(service, run_id)) is None:
        return
    kind = lease.entry["type"]
    spec = RunSpec(run_id, lease.job.id, kind, lease.entry[kind], service.settings.data_dir)
    with log_context(job_id=lease.job.id), suppress(LeaseLostError):
        try:
            with closing(_Client(spec, lease, stop)) as client:
                told = _follow(client, lease, Updates(service.db, lease.run, lease.job), stop)
        except ChildDiedError as error:
            lease.fail(f"Its client {error}")
        except ChildError as error:
            lease.fail(str(error))
        else:
            lease.release(told)


class _Client:
    """The child process. It dies with the lease, so two never write to one run."""

    def __init__(self, spec: RunSpec, lease: RunLease, stop: threading.Event) -> None:
        self._lease, self._stop = lease, stop
        self._stop_deadline = math.inf
        variables, required = tracker_variables(), lease.tracker.required_variable
        if required and required not in variables:
            raise ChildError(f"The operator has not set {required}.")
        self.child = Child(f"{client_process.__name__}:serve", spec, variables)
        self.child.lower_priority(_NICENESS)

    def keep_alive(self) -> None:
        self.child.allow_until(self._lease.renew())

    def answer(self) -> Any:
        deadline = time.monotonic() + ANSWER_SECONDS
        while (now := time.monotonic()) < deadline:
            if self._stop.is_set():
                self._stop_deadline = min(self._stop_deadline, now + STOPPING_SECONDS)
            if now > self._stop_deadline:
                raise ChildError("The service stopped before it had answered.")
            self.keep_alive()
            if (answer := self.child.receive(_POLL_SECONDS / 4)) is not None:
                return answer
        raise ChildError(f"It did not answer in {duration(ANSWER_SECONDS)}.")

    def close(self) -> None:
        self.child.close()


def _follow(client: _Client, lease: RunLease, updates: Updates, stop: threading.Event) -> JobState:
    """Returns the state in which the run was closed."""
    lease.note_opened(client.answer())
    while True:
        if (update := updates.next(stop.is_set())) is None:
            client.keep_alive()
            stop.wait(_POLL_SECONDS / 2)
            continue
        client.child.send(update)
        client.answer()
        if update.is_last or not lease.tracker.buffers:
            lease.note_stored(updates.step, updates.names)
        if update.is_last:
            return update.job
