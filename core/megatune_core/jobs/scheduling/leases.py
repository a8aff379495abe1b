"""Who may run a job: the worker that holds its lease, a claim that expires unless it is renewed.

The attempt number is a fencing token. Each write of a worker first checks that the job's number is still its own.
"""

import time
from collections.abc import Collection
from dataclasses import dataclass

from sqlalchemy import ColumnElement, Select, exists, select
from sqlalchemy.orm import Session

from megatune_core.db.columns import Now
from megatune_core.db.database import Database
from megatune_core.db.tables import CapacityFailure, Job, Worker
from megatune_core.jobs.scheduling import lifecycle, workers
from megatune_core.jobs.scheduling.lifecycle import Status

QUEUE_ORDER = (Job.priority.desc(), Job.created_at, Job.id)


class LeaseLostError(Exception):
    """The job was cancelled or deleted, or has been given to another attempt."""


@dataclass(frozen=True)
class Lease:
    job_id: str
    project: str
    attempt: int
    seconds: float
    kind: str


def next_job_id(session: Session, worker_id: str, held: Collection[str] = ()) -> str | None:
    """`held` are the jobs with checkpoints in this machine's outbox, which it may start even if they are deferred."""
    return session.scalar(_next_job(worker_id, held).with_only_columns(Job.id))


def claim(
    db: Database, job_id: str, worker_id: str, seconds: float, held: Collection[str] = ()
) -> Lease | None:
    """Start the job, but only if it is the first in the database's queue that this worker can take.

    The order of the broker's messages would not do: it ignores priorities, and puts a resumed job last.
    """
    with db.write() as session:
        # PostgreSQL tests the status again once it has the row's lock.
        job = session.scalar(_next_job(worker_id, held).with_for_update(skip_locked=True, of=Job))
        if job is None or job.id != job_id:
            return None
        job.attempt += 1
        lifecycle.move(session, job, Status.RUNNING, f"Started on {worker_id} (attempt {job.attempt}).")
        job.worker_id = worker_id
        job.lease_expires_at = Now() + seconds
        job.started_at = job.started_at or time.time()
        job.progress = {"phase": "starting", "done": 0, "total": None, "unit": "steps"}
        return Lease(job.id, job.project, job.attempt, seconds, job.kind)


def renew(session: Session, lease: Lease) -> Job:
    """Prove that this attempt still holds the job, whose row then stays locked until the transaction ends."""
    job = session.get(Job, lease.job_id, with_for_update=True)
    if job is None or job.status != Status.RUNNING or job.attempt != lease.attempt:
        raise LeaseLostError
    job.lease_expires_at = Now() + lease.seconds
    return job


def can_start_now(db: Database, job_id: str) -> bool:
    """Whether the job is queued and due, and some idle worker has not found it too large."""
    with db.read() as session:
        is_queued = (
            session.scalar(select(Job.status).filter_by(id=job_id).where(Job.is_due())) == Status.QUEUED
        )
        return is_queued and bool(workers.idle_ids(session, _has_not_rejected(job_id)))


def reap(db: Database) -> None:
    """Take back the jobs of workers that have stopped renewing their leases."""
    expired = select(Job).where(Job.status == Status.RUNNING, Job.lease_expires_at < Now())
    with db.write() as session:
        for job in session.scalars(expired.with_for_update(skip_locked=True)).all():
            expire(session, job)


def expire(session: Session, job: Job) -> None:
    cause = f"The lease of {job.worker_id} ran out: that worker died, froze or lost the database."
    lifecycle.crash(session, job, "worker_lost", cause)


def reject_as_too_large(session: Session, job: Job, code: str, message: str, param: str | None) -> None:
    """Requeue the job for another worker. It fails if every live one has rejected it, and it never ran on a larger."""
    session.merge(CapacityFailure(job_id=job.id, worker_id=job.worker_id))
    untried = session.scalar(select(Worker.id).where(workers.ALIVE, _has_not_rejected(job.id)).limit(1))
    if untried or _has_run_on_a_larger_machine(session, job):
        lifecycle.release(session, job, f"Too large for {job.worker_id}: {message}", "warn")
    else:
        lifecycle.fail(session, job, code, message, param)


def _next_job(worker_id: str, held: Collection[str]) -> Select[Job]:
    """The first queued job that is due, and that this worker has not found too large."""
    rejected = exists().where(CapacityFailure.job_id == Job.id, CapacityFailure.worker_id == worker_id)
    is_due = Job.is_due() | Job.id.in_(held)
    return select(Job).where(Job.status == Status.QUEUED, is_due, ~rejected).order_by(*QUEUE_ORDER).limit(1)


def _has_not_rejected(job_id: str) -> ColumnElement[bool]:
    return Worker.id.not_in(select(CapacityFailure.worker_id).filter_by(job_id=job_id))


def _has_run_on_a_larger_machine(session: Session, job: Job) -> bool:
    """If so the job should wait, because that machine's worker may only be restarting."""
    share, planned = workers.share_of(session, job.worker_id), job.memory or {}
    kinds = ("gpu_bytes", "host_bytes")
    return share is not None and any(planned.get(kind, 0) > getattr(share.machine, kind) for kind in kinds)
