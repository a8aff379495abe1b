"""Who may run a job. A lease is an attempt's number; each write of a worker first proves that it holds it."""

import time
from dataclasses import dataclass

from sqlalchemy import exists, select
from sqlalchemy.orm import Session

from megatune_core.db.columns import Now
from megatune_core.db.database import Database
from megatune_core.db.tables import CapacityFailure, Job, Worker
from megatune_core.jobs import lifecycle, workers
from megatune_core.jobs.lifecycle import Status


class LeaseLostError(Exception):
    """The job was cancelled or deleted, or has been given to another attempt."""


@dataclass(frozen=True)
class Lease:
    job_id: str
    attempt: int
    seconds: float


def claim(db: Database, worker_id: str, seconds: float) -> Lease | None:
    """Start the oldest queued job that this worker has not found too large."""
    misfit = exists().where(CapacityFailure.job_id == Job.id, CapacityFailure.worker_id == worker_id)
    oldest = select(Job).where(Job.status == Status.QUEUED, ~misfit).order_by(Job.id).limit(1)
    with db.read() as session:
        if session.scalar(oldest) is None:
            return None
    with db.write() as session:
        # PostgreSQL tests the status again once it has the row's lock.
        job = session.scalar(oldest.with_for_update(skip_locked=True, of=Job))
        if job is None:
            return None
        job.attempt += 1
        lifecycle.move(session, job, Status.RUNNING, f"Started on {worker_id} (attempt {job.attempt}).")
        job.worker_id = worker_id
        job.lease_expires_at = Now() + seconds
        job.started_at = job.started_at or time.time()
        job.progress = {"phase": "starting", "done": 0, "total": None, "unit": "steps"}
        return Lease(job.id, job.attempt, seconds)


def renew(session: Session, lease: Lease) -> Job:
    """The fence: the job stays locked, and this attempt's, until the transaction ends."""
    job = session.get(Job, lease.job_id, with_for_update=True)
    if job is None or job.status != Status.RUNNING or job.attempt != lease.attempt:
        raise LeaseLostError
    job.lease_expires_at = Now() + lease.seconds
    return job


def reap(db: Database) -> int:
    """Take back the jobs of workers that have stopped renewing. Returns how many."""
    lapsed = select(Job).where(Job.status == Status.RUNNING, Job.lease_expires_at < Now())
    with db.read() as session:
        if session.scalar(lapsed.limit(1)) is None:
            return 0
    with db.write() as session:
        jobs = session.scalars(lapsed.with_for_update(skip_locked=True)).all()
        for job in jobs:
            lapse(session, job)
    return len(jobs)


def lapse(session: Session, job: Job) -> None:
    cause = f"The lease of {job.worker_id} ran out: that worker died, froze or lost the database."
    lifecycle.crash(session, job, "worker_lost", cause)


def pass_on(session: Session, job: Job, code: str, message: str, param: str | None) -> None:
    """The job is too large for its worker. It fails only when no other is left to try, or to wait for."""
    session.merge(CapacityFailure(job_id=job.id, worker_id=job.worker_id))
    tried = select(CapacityFailure.worker_id).where(CapacityFailure.job_id == job.id)
    untried = session.scalar(select(Worker.id).where(workers.ALIVE, Worker.id.not_in(tried)).limit(1))
    if untried or _has_run_on_a_larger_machine(session, job):
        lifecycle.release(session, job, f"Too large for {job.worker_id}: {message}", "warn")
    else:
        lifecycle.fail(session, job, code, message, param)


def _has_run_on_a_larger_machine(session: Session, job: Job) -> bool:
    """That machine's worker may only be restarting."""
    worker, planned = session.get(Worker, job.worker_id), job.memory or {}
    return bool(
        worker and any(planned.get(kind, 0) > worker.machine[kind] for kind in ("gpu_bytes", "host_bytes"))
    )
