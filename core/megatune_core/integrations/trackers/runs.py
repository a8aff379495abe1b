"""Which process writes to a tracker's run, and what the database remembers of it.

A job's row is always locked before its run's, as in `announce`.
"""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

from sqlalchemy import select
from sqlalchemy.orm import Session

from megatune_core.db.columns import Now
from megatune_core.db.integration_tables import TrackerRun
from megatune_core.db.tables import Job
from megatune_core.integrations.trackers.client_process import TRACKERS, JobState
from megatune_core.jobs.scheduling import lifecycle
from megatune_core.jobs.scheduling.leases import LeaseLostError
from megatune_core.jobs.scheduling.lifecycle import Status
from megatune_core.service import Service

log = logging.getLogger(__name__)

_IS_DUE = TrackerRun.is_pending & TrackerRun.is_due()


def due(service: Service, *, with_running_jobs: bool = True) -> list[str]:
    query = select(TrackerRun.id).where(_IS_DUE)
    if not with_running_jobs:
        query = query.join(Job).where(Job.status != Status.RUNNING)
    with service.db.read() as session:
        return list(session.scalars(query))


def claim(service: Service, run_id: str) -> "RunLease | None":
    began = time.monotonic()
    with service.db.write() as session:
        run = session.scalar(select(TrackerRun).filter_by(id=run_id).where(_IS_DUE).with_for_update())
        if run is None:
            return None
        run.attempt += 1
        run.deferred_until = Now() + service.settings.lease_seconds
        return RunLease(service, run, session.get_one(Job, run.job_id), began)


class RunLease:
    """`run` and `job` are as they were at the claim. Once the job has been deleted, nothing is recorded."""

    def __init__(self, service: Service, run: TrackerRun, job: Job, began: float) -> None:
        self._db, self._settings = service.db, service.settings
        self.run, self.job = run, job
        self.entry = (job.integrations or [])[run.position]
        self.tracker = TRACKERS[self.entry["type"]]
        self._renewed_at = began

    def renew(self) -> float:
        """Returns when the lease ends, by `time.monotonic()`. It writes only once a quarter of it has passed."""
        seconds = self._settings.lease_seconds
        if (now := time.monotonic()) > self._renewed_at + seconds / 4:
            with self._locked() as (_, _, run):
                run.deferred_until = Now() + seconds
            self._renewed_at = now
        return self._renewed_at + seconds

    def note_opened(self, location: str) -> None:
        with self._locked() as (session, job, run):
            if job and not run.has_opened:
                lifecycle.add_event(session, job, f"{self.tracker.title} has this job {location}.")
            run.has_opened = True

    def note_stored(self, step: int, names: list[str]) -> None:
        with self._locked() as (_, _, run):
            run.sent_step, run.sent_names, run.retries = step, names, 0

    def release(self, told: JobState) -> None:
        """The run is closed. It stays pending if its job is still running, or has changed since the state `told`."""
        with self._locked() as (_, job, run):
            is_as_told = job is None or (job.status, job.attempt) == (told.status, told.attempt)
            run.is_pending = told.status == Status.RUNNING or not is_as_told
            run.deferred_until = None

    def fail(self, cause: str) -> None:
        """After `RETRY_CAP` failures in a row, the run waits for its job's next change of status."""
        message = f"Cannot report to {self.tracker.title}. {cause.rstrip('.')}."
        log.warning(message)
        with self._locked() as (session, job, run):
            if job and not run.has_warned:
                outlook = "The job is not affected, and the run will catch up if this is fixed."
                lifecycle.add_event(session, job, f"{message} {outlook}", "warn")
            run.has_warned = True
            run.deferred_until = Now() + self._settings.retry_pause(run.retries)
            run.retries += 1
            run.is_pending = run.retries < lifecycle.RETRY_CAP

    @contextmanager
    def _locked(self) -> Iterator[tuple[Session, Job | None, TrackerRun]]:
        with self._db.write() as session:
            job = session.get(Job, self.job.id, with_for_update=True)
            # A deleted job's run must still be closed in the tracker, so its changes go to the detached row.
            run = session.get(TrackerRun, self.run.id, with_for_update=True) or self.run
            if run.attempt != self.run.attempt:
                raise LeaseLostError
            yield session, job, run
