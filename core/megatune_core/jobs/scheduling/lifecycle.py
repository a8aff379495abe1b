"""The one place where a job's status changes, whatever its kind. Callers hold the job's row lock."""

import logging
import time
from enum import StrEnum
from typing import Any

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from megatune_core.db.columns import Now
from megatune_core.db.tables import CapacityFailure, Event, Job, Kind
from megatune_core.errors import InvalidRequestError
from megatune_core.jobs.scheduling.announcements import announce
from megatune_core.processes.redaction import redact
from megatune_engine.system.wording import duration

log = logging.getLogger(__name__)

CRASH_CAP = 3  # a job fails at this many crashes with no checkpoint between them
RETRY_CAP = 40  # or at this many transient faults, which is about 9 hours of trying


class Status(StrEnum):
    VALIDATING = "validating_files"
    QUEUED = "queued"
    RUNNING = "running"
    PAUSED = "paused"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"


TRANSITIONS: dict[str, set[Status]] = {
    Status.VALIDATING: {Status.QUEUED, Status.PAUSED, Status.FAILED, Status.CANCELLED},
    Status.QUEUED: {Status.RUNNING, Status.PAUSED, Status.CANCELLED},
    Status.RUNNING: {Status.SUCCEEDED, Status.FAILED, Status.CANCELLED, Status.PAUSED, Status.QUEUED},
    Status.PAUSED: {Status.VALIDATING, Status.QUEUED, Status.CANCELLED},
    Status.FAILED: {Status.VALIDATING, Status.QUEUED},
    Status.SUCCEEDED: set(),
    Status.CANCELLED: set(),
}
FINISHED = (Status.SUCCEEDED, Status.FAILED, Status.CANCELLED)
TERMINAL = (Status.SUCCEEDED, Status.CANCELLED)  # unlike a failed job, these can never be resumed


def add_event(
    session: Session,
    job: Job,
    message: str,
    level: str = "info",
    data: dict[str, Any] | None = None,
    step: int | None = None,
) -> None:
    session.add(Event(job_id=job.id, level=level, message=redact(message), data=data or {}, step=step))


def move(session: Session, job: Job, status: Status, message: str, level: str = "info") -> None:
    if status not in TRANSITIONS[job.status]:
        raise _refusal(f"{job.kind.capitalize()} {job.id} is {job.status}, so it cannot become {status}.")
    if Status.RUNNING in (job.status, status):
        _time_the_attempt(session, job, is_starting=status == Status.RUNNING)
    job.status = status
    job.finished_at = time.time() if status in FINISHED else None
    job.worker_id = job.lease_expires_at = job.progress = job.estimated_finish = job.error = None
    job.deferred_until = None
    job.pause_requested = job.pause_requested and status in (Status.QUEUED, Status.RUNNING)
    job.is_checked = job.is_checked or status == Status.QUEUED
    add_event(session, job, message, level, {"status": status})
    announce(session, job)
    log.info(message, extra={"fields": {"job_id": job.id, "status": status}})


def fail(session: Session, job: Job, code: str, message: str, param: str | None = None) -> None:
    move(session, job, Status.FAILED, message, "error")
    job.error = {"code": code, "message": redact(message), "param": param}


def cancel(session: Session, job: Job) -> None:
    """Takes the lease away, which is what makes a worker kill the training process."""
    if job.status != Status.CANCELLED:
        move(session, job, Status.CANCELLED, "Cancelled.")


def pause(session: Session, job: Job) -> None:
    if job.status == Status.PAUSED or job.pause_requested:
        return
    if job.status != Status.RUNNING:
        move(session, job, Status.PAUSED, "Paused.")
    elif job.kind != Kind.TRAINING:
        job.pause_requested = True
        add_event(session, job, "Pausing once what can be kept is saved.")
    elif job.recipe["hyperparameters"].get("resumable", True):
        job.pause_requested = True
        add_event(session, job, "Pausing once this step is done and saved.")
    else:
        raise _refusal(f"Job {job.id} has resumable: false, so pausing would lose its training.")


def resume(session: Session, job: Job) -> None:
    if job.pause_requested:
        job.pause_requested = False
        add_event(session, job, "The pause was called off.")
    elif job.status not in (Status.VALIDATING, Status.QUEUED, Status.RUNNING):
        if job.is_checked:
            move(session, job, Status.QUEUED, "Resumed, and waiting for a worker.")
        else:
            move(session, job, Status.VALIDATING, "Resumed. Checking its files.")
        reset_failure_counts(job)
        session.execute(delete(CapacityFailure).where(CapacityFailure.job_id == job.id))


def reset_failure_counts(job: Job) -> None:
    """Once the job has saved some progress, or a user has resumed it, its earlier faults stop counting."""
    job.crashes = job.retries = 0


def release(session: Session, job: Job, reason: str, level: str = "info") -> None:
    """A running job has stopped before its end. It waits for a worker, or for `resume` if a pause was asked for."""
    if job.pause_requested:
        move(session, job, Status.PAUSED, f"{reason} The {job.kind} is paused.", level)
    else:
        move(session, job, Status.QUEUED, f"{reason} The {job.kind} is back in the queue.", level)


def crash(session: Session, job: Job, code: str, cause: str) -> None:
    """An attempt died in a way that may not be the job's fault, so it gets a few more."""
    job.crashes += 1
    if job.crashes < CRASH_CAP:
        release(session, job, cause, "warn")
    else:
        fail(session, job, code, f"{cause} That makes {CRASH_CAP} crashes with no checkpoint between them.")


def retry_later(session: Session, job: Job, code: str, cause: str, seconds: float) -> None:
    """An attempt met a transient fault, such as an outage of the hub. Other jobs get the worker meanwhile."""
    job.retries += 1
    if job.retries >= RETRY_CAP:
        fail(session, job, code, f"{cause} That makes {RETRY_CAP} tries.")
    elif job.pause_requested:
        release(session, job, cause, "warn")
    else:
        message = f"{cause} The {job.kind} is back in the queue, to try again in {duration(seconds)}."
        defer(session, job, message, seconds)


def defer(session: Session, job: Job, message: str, seconds: float) -> None:
    """Requeue the job. For `seconds`, only a worker that holds a checkpoint of the job in its outbox may start it."""
    move(session, job, Status.QUEUED, message, "warn")
    job.deferred_until = Now() + seconds


def _time_the_attempt(session: Session, job: Job, *, is_starting: bool) -> None:
    """Add up the job's running time. An attempt counts until its lease ends, however late a dead worker is noticed."""
    now = session.execute(select(Now())).scalar_one()
    if not is_starting and job.running_since is not None:
        job.running_seconds += max(0, min(now, job.lease_expires_at or now) - job.running_since)
    job.running_since = now if is_starting else None


def _refusal(message: str) -> InvalidRequestError:
    return InvalidRequestError(message, code="invalid_status")
