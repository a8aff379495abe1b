"""Writes one attempt's reports to the database, under its lease, which each write renews.

Reports wait in memory and go in batches, so a slow or absent database never holds up training.
"""

import logging
import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from multiprocessing.synchronize import Event
from typing import TypeVar

import psutil
import tenacity
from sqlalchemy.orm import Session

from megatune_core.db.database import OUTAGES, Database, describe_outage, is_full
from megatune_core.db.tables import Job, JobLog, Json, SampleSet
from megatune_core.jobs.results import curves
from megatune_core.jobs.scheduling import leases, lifecycle
from megatune_core.jobs.scheduling.leases import Lease, LeaseLostError
from megatune_core.jobs.scheduling.lifecycle import FINISHED
from megatune_core.processes.redaction import redact
from megatune_engine.reports import Message, Metrics, Planned, Samples

log = logging.getLogger(__name__)

Result = TypeVar("Result")
StoredReport = Message | Metrics | Planned | Samples

_TICK_SECONDS = 0.3
_LOG_CHARS = 2**16
_METRIC_EVENTS = 100  # in a whole job, so that they do not bury its warnings


class Recorder:
    def __init__(self, db: Database, lease: Lease, stopping: Event) -> None:
        self.lease = lease
        # When the lease ends. After the first write, this is never later than the database's time for it.
        self.deadline = time.monotonic() + lease.seconds
        self.pause_requested = False
        self.has_finished = False  # this attempt has written the job's end
        self._db = db
        self._stopping = stopping
        self._pending: deque[StoredReport] = deque()
        self._progress: Json | None = None
        self._log = self._written_log = ""
        self._first_step: tuple[int, float] | None = None  # its number, and when it was reported
        self._seconds_per_step: float | None = None
        self._failure: Exception | None = None
        self._writing = threading.Lock()

    def add(self, report: StoredReport) -> None:
        if isinstance(report, Metrics) and report.step > 0:
            self._first_step = self._first_step or (report.step, time.monotonic())
            step, began = self._first_step
            if report.step > step:
                self._seconds_per_step = (time.monotonic() - began) / (report.step - step)
        self._pending.append(report)

    def open_log(self, session: Session, job: Job) -> None:
        """This attempt's output goes after that of earlier ones."""
        earlier = session.get(JobLog, job.id)
        self._log = self._written_log = earlier.text if earlier else ""
        self.add_output(f"--- Attempt {job.attempt}, on {job.worker_id} ---")

    def add_output(self, line: str) -> None:
        text = f"{self._log}{redact(line)}\n"
        if len(text) > _LOG_CHARS:
            tail = text[-_LOG_CHARS:]
            text = tail.partition("\n")[2] or tail  # from the first whole line, if there is one
        self._log = text

    def unwritten(self) -> tuple[Metrics | Planned | Samples, ...]:
        """The reports that the database lacks, which a checkpoint's manifest keeps in case this worker dies."""
        return tuple(report for report in self._pending.copy() if not isinstance(report, Message))

    def set_progress(self, phase: str, done: int, total: int | None, unit: str = "bytes") -> None:
        self._progress = {"phase": phase, "done": done, "total": total, "unit": unit}

    def check(self) -> None:
        """Raise whatever has stopped the recording: usually `LeaseLostError`."""
        if self._failure:
            raise self._failure

    def flush_periodically(self, until: threading.Event) -> None:
        try:
            while not until.wait(_TICK_SECONDS):
                self.flush()
        except Exception as error:
            self._pending.clear()  # one of them may be the cause, and the job's end must still be written
            self._failure = error

    def write(self, change: Callable[[Session, Job], Result]) -> Result:
        """Write all reports so far and then `change`, in one transaction. It is retried through an outage."""
        outage, pause = tenacity.retry_if_exception_type(OUTAGES), tenacity.wait_fixed(_TICK_SECONDS)
        with self._writing:
            return tenacity.Retrying(retry=outage, wait=pause, after=self._on_outage)(
                self._write_once, change
            )

    def flush(self) -> None:
        self.write(lambda session, job: None)

    def _on_outage(self, state: tenacity.RetryCallState) -> None:
        error = state.outcome.exception() if state.outcome else None
        if is_full(error):
            # The reports must wait, but the lease is renewed in place, which keeps the trainer alive.
            with suppress(*OUTAGES):
                self._write_once(lambda session, job: None, with_reports=False)
                return
        log.warning("The database is out of reach: %s", describe_outage(error))
        if self._stopping.is_set() and time.monotonic() > self.deadline:
            raise LeaseLostError from error

    def _write_once(self, change: Callable[[Session, Job], Result], with_reports: bool = True) -> Result:
        # A worker whose main process is frozen looks dead to everyone else, so it must lose its lease too.
        while psutil.Process(os.getppid()).status() == psutil.STATUS_STOPPED:
            time.sleep(_TICK_SECONDS)
        began = time.monotonic()
        batch = list(self._pending.copy()) if with_reports else []
        output = self._log if with_reports else self._written_log
        with self._db.write() as session:
            job = leases.renew(session, self.lease)
            if with_reports:
                self._apply(session, job, batch)
            if has_new_output := output != self._written_log:
                session.merge(JobLog(job_id=job.id, text=output))
            result = change(session, job)
        for _ in batch:
            self._pending.popleft()
        self.deadline = began + self.lease.seconds
        self.pause_requested, self.has_finished = job.pause_requested, job.status in FINISHED
        if has_new_output:
            self._written_log = output
        return result

    def _apply(self, session: Session, job: Job, batch: list[StoredReport]) -> None:
        for report in batch:
            match report:
                case Message(text, level, data):
                    lifecycle.add_event(session, job, text, level, data)
                case Planned(hyperparameters, steps, revision, memory):
                    job.resolved_hyperparameters = asdict(hyperparameters)
                    job.total_steps, job.revision, job.memory = steps, revision, memory
                case Samples(step, samples):
                    session.merge(SampleSet(job_id=job.id, step=step, samples=[asdict(s) for s in samples]))
                case Metrics():
                    _add_metrics_event(session, job, report)
        if metrics := [report for report in batch if isinstance(report, Metrics)]:
            curves.record(session, job, metrics)
            if self._seconds_per_step and job.total_steps:
                job.estimated_finish = time.time() + (job.total_steps - job.step) * self._seconds_per_step
        job.progress = self._progress or job.progress


def _add_metrics_event(session: Session, job: Job, metrics: Metrics) -> None:
    """OpenAI's clients follow a job by its events, so evenly spaced steps each get an event."""
    total = job.total_steps or metrics.step
    if metrics.step % max(1, math.ceil(total / _METRIC_EVENTS)) and metrics.step != total:
        return
    names = {"train_loss": "training loss", "valid_loss": "validation loss", "train_reward_mean": "reward"}
    figures = [
        f"{names[name]}={value:.4f}" for name in names if (value := metrics.values.get(name)) is not None
    ]
    message = ": ".join(filter(None, [f"Step {metrics.step}/{total}", ", ".join(figures)]))
    data = {"step": metrics.step, "total_steps": total, **metrics.values}
    lifecycle.add_event(session, job, message, data=data, step=metrics.step)
