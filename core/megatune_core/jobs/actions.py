"""What a user can do to a job of any kind: submit it, pause, resume or cancel it, and delete it."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from sqlalchemy import Row, func, select
from sqlalchemy.orm import Session

from megatune_core.db.database import find_job
from megatune_core.db.tables import Checkpoint, File, Job, JobInput, Json, Kind, new_id
from megatune_core.errors import ConflictError, InvalidRequestError, QueueFullError, ServiceError
from megatune_core.jobs.checks import validation
from megatune_core.jobs.idempotency import RequestFingerprint
from megatune_core.jobs.recipes import Recipe, recipe_of
from megatune_core.jobs.results import checkpoints, outbox
from megatune_core.jobs.results.dependents import require_unneeded
from megatune_core.jobs.scheduling import leases, lifecycle
from megatune_core.jobs.scheduling.lifecycle import Status
from megatune_core.models import lookup
from megatune_core.processes.children import ChildError
from megatune_core.processes.forks import Requester
from megatune_core.service import Service

_WAITING = (Status.VALIDATING, Status.QUEUED)
_NEXT_STEP = {
    Status.VALIDATING: "Checking its files.",
    Status.QUEUED: "Waiting for a worker.",
    Status.SUCCEEDED: "The checkpoint has that format already.",
}


def submit(
    service: Service,
    requester: Requester,
    fingerprint: RequestFingerprint,
    make_recipe: Callable[[], Recipe],
    *,
    priority: int,
    suffix: str | None = None,
    labels: Json | None = None,
    integrations: list[Json] | None = None,
) -> Job:
    """Create a job. Small inputs are checked at once, and large ones afterwards, in `validating_files`.

    A retried request gets its earlier job without a call of `make_recipe`, which may be slow, or may fail by now.
    """
    with service.db.read() as session:
        if earlier := fingerprint.earlier_job(session):
            return earlier
    project, recipe = fingerprint.project, make_recipe()
    with service.db.read() as session:
        _require_room(service, session, project)
        sizes = [file.bytes for file in _usable_files(session, project, recipe)]
    with blaming_deleted_inputs(service, project, recipe):
        is_small = sum(sizes) <= validation.QUICK_BYTES
        is_checked = is_small and validation.check_job_if_quick(service, requester, recipe)
    if recipe.has_nothing_to_do:
        status = Status.SUCCEEDED
    elif is_checked:
        status = Status.QUEUED
    else:
        status = Status.VALIDATING

    with service.db.write(lock=project) as session:
        if earlier := fingerprint.earlier_job(session):
            return earlier
        _require_room(service, session, project)
        _require_inputs(session, project, recipe)
        job = Job(
            id=new_id(recipe.id_prefix),
            project=project,
            kind=recipe.kind,
            recipe=recipe.to_json(),
            priority=priority,
            suffix=suffix,
            labels=labels,
            integrations=integrations,
            idempotency_key=fingerprint.idempotency_key,
            request_digest=fingerprint.digest,
            made_by_retry=fingerprint.retry_count > 0,
            status=status,
            is_checked=is_checked,
            finished_at=time.time() if status == Status.SUCCEEDED else None,
        )
        job.name = recipe.name_for(job)
        session.add(job)
        session.flush()
        inputs = {use.file for use in recipe.files.values()} | recipe.checkpoint_ids
        session.add_all(JobInput(job_id=job.id, input_id=input_id) for input_id in inputs)
        lifecycle.add_event(session, job, f"Created {job.id}. {_NEXT_STEP[status]}", data={"status": status})
    if status == Status.QUEUED:
        service.queue.send(job.id)
    return job


@contextmanager
def blaming_deleted_inputs(service: Service, project: str, recipe: Recipe) -> Iterator[None]:
    """If the block fails and an input has been deleted, raise that as the cause. Only a job protects its inputs."""
    try:
        yield
    except (ChildError, OSError, ServiceError):
        require_inputs(service, project, recipe)
        raise


def require_inputs(service: Service, project: str, recipe: Recipe) -> None:
    with service.db.read() as session:
        _require_inputs(session, project, recipe)


def cancel(service: Service, project: str, job_id: str, kind: Kind = Kind.TRAINING) -> Job:
    with service.db.write(frees_space=True) as session:
        job = find_job(session, project, job_id, kind, lock=True)
        lifecycle.cancel(session, job)
    checkpoints.prune(service, project, job_id)
    return job


def pause(service: Service, project: str, job_id: str, kind: Kind = Kind.TRAINING) -> Job:
    with service.db.write() as session:
        job = find_job(session, project, job_id, kind, lock=True)
        lifecycle.pause(session, job)
    return job


def resume(service: Service, project: str, job_id: str, kind: Kind = Kind.TRAINING) -> Job:
    with service.db.write(lock=project) as session:
        job = find_job(session, project, job_id, kind, lock=True)
        # An export that has its result has only the push left, which needs no input.
        if job.status == Status.FAILED and not job.outcome:
            _require_inputs(session, project, recipe_of(job))
        if job.status in (Status.PAUSED, Status.FAILED):
            _require_room(service, session, project)
        lifecycle.resume(session, job)
    if job.status == Status.QUEUED:
        service.queue.send(job_id)
    return job


def delete(service: Service, project: str, job_id: str, kind: Kind = Kind.TRAINING) -> None:
    with service.db.write(lock=project, frees_space=True) as session:
        job = find_job(session, project, job_id, kind, lock=True)
        if job.status == Status.RUNNING:
            raise ConflictError(f"{kind.capitalize()} {job_id} is running. Cancel it first.")
        saved = [checkpoint.id for checkpoint in checkpoints.of_job(session, job_id)]
        require_unneeded(session, saved, f"A checkpoint of {kind} {job_id}", besides=job_id)
        keys = [Job.key_of(job_id)]
        if results := job.result_file_id and session.get(File, job.result_file_id):
            keys.append(results.key)
            session.delete(results)
        session.delete(job)
        # On a full disk the files go before the commit, since deleting a long curve needs room for the journal.
        if service.db.reserve.is_disk_full:
            service.storage.delete(*keys)
    service.storage.delete(*keys)
    outbox.remove_stale(service)


def queue_positions(session: Session, jobs: Sequence[Job | Row[*tuple[Any, ...]]]) -> dict[str, int]:
    """The place of each queued job, counted among the queued work of all kinds and all projects."""
    if not (queued := [job.id for job in jobs if job.status == Status.QUEUED]):
        return {}
    place = func.row_number().over(order_by=leases.QUEUE_ORDER).label("place")
    queue = select(Job.id, place).where(Job.status == Status.QUEUED).subquery()
    return dict(session.execute(select(queue.c.id, queue.c.place).where(queue.c.id.in_(queued))).all())


def _require_room(service: Service, session: Session, project: str) -> None:
    count = select(func.count()).where(Job.status.in_(_WAITING), Job.project == project)
    waiting = session.execute(count).scalar_one()
    if waiting >= service.settings.max_queued_jobs:
        raise QueueFullError(
            f"This project has {waiting} jobs waiting, which is the limit. Wait, or cancel some."
        )


def _usable_files(session: Session, project: str, recipe: Recipe) -> list[File]:
    found = []
    for param, use in recipe.files.items():
        file = session.get(File, use.file)
        if file is None or file.project != project:
            raise InvalidRequestError(f"No file has the id {use.file!r}.", param=param, code="file_not_found")
        validation.require_usable(file, param)
        found.append(file)
    return found


def _require_inputs(session: Session, project: str, recipe: Recipe) -> None:
    _usable_files(session, project, recipe)
    for checkpoint_id in recipe.checkpoint_ids:
        if session.get(Checkpoint, checkpoint_id) is None:
            raise lookup.unknown_model(
                f"The {recipe.kind} needs checkpoint {checkpoint_id}, which was deleted.", "model"
            )
