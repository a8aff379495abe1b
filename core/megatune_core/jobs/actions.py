"""What a user can do to a job: submit it, pause, resume or cancel it, and delete it."""

from collections.abc import Sequence

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from megatune_core.db.database import find
from megatune_core.db.tables import Checkpoint, File, Job, JobInput, Json, new_id
from megatune_core.errors import ConflictError, InvalidRequestError, QueueFullError
from megatune_core.jobs import checkpoints, lifecycle, validation
from megatune_core.jobs.dependents import require_unneeded
from megatune_core.jobs.idempotency import RequestFingerprint
from megatune_core.jobs.lifecycle import Status
from megatune_core.jobs.recipes import Fetcher, Recipe
from megatune_core.models import lookup
from megatune_core.service import Service

_WAITING = (Status.VALIDATING, Status.QUEUED)


def submit(
    service: Service, fingerprint: RequestFingerprint, recipe: Recipe, suffix: str | None, labels: Json | None
) -> Job:
    project = fingerprint.project
    with service.db.read() as session:
        _require_room(service, session, project)
        sizes = [file.bytes for file in usable_files(session, project, recipe)]
    is_checked = max(sizes) <= validation.QUICK_BYTES and _check_if_quick(service, recipe)

    with service.db.write(lock=project) as session:
        if earlier := fingerprint.earlier_job(session):
            return earlier
        _require_room(service, session, project)
        _require_inputs(session, project, recipe)
        job_id = new_id("ftjob-")
        job = Job(
            id=job_id,
            project=project,
            recipe=recipe.to_json(),
            name=lookup.fine_tuned_name(recipe.model.name, project, suffix, job_id),
            suffix=suffix,
            labels=labels,
            idempotency_key=fingerprint.idempotency_key,
            request_digest=fingerprint.digest,
            made_by_retry=fingerprint.retry_count > 0,
            status=Status.QUEUED if is_checked else Status.VALIDATING,
        )
        session.add(job)
        session.flush()
        inputs = {*recipe.file_ids.values(), *recipe.checkpoint_ids}
        session.add_all(JobInput(job_id=job_id, input_id=input_id) for input_id in inputs)
        next_step = "Waiting for a worker." if is_checked else "Checking its files."
        lifecycle.add_event(session, job, f"Created {job_id}. {next_step}", data={"status": job.status})
    if is_checked:
        service.queue.send(job_id)
    return job


def usable_files(session: Session, project: str, recipe: Recipe) -> list[File]:
    found = []
    for param, file_id in recipe.file_ids.items():
        file = session.get(File, file_id)
        if file is None or file.project != project:
            raise InvalidRequestError(f"No file has the id {file_id!r}.", param=param, code="file_not_found")
        validation.require_usable(file, param)
        found.append(file)
    return found


def cancel(service: Service, project: str, job_id: str) -> Job:
    with service.db.write() as session:
        job = find(session, Job, project, job_id, lock=True)
        lifecycle.cancel(session, job)
    checkpoints.prune(service, project, job_id)
    return job


def pause(service: Service, project: str, job_id: str) -> Job:
    with service.db.write() as session:
        job = find(session, Job, project, job_id, lock=True)
        lifecycle.pause(session, job)
    return job


def resume(service: Service, project: str, job_id: str) -> Job:
    with service.db.write(lock=project) as session:
        job = find(session, Job, project, job_id, lock=True)
        if job.status == Status.FAILED:
            _require_inputs(session, project, Recipe.from_json(job.recipe))
        lifecycle.resume(session, job)
    if job.status == Status.QUEUED:
        service.queue.send(job_id)
    return job


def delete(service: Service, project: str, job_id: str) -> None:
    with service.db.write(lock=project) as session:
        job = find(session, Job, project, job_id, lock=True)
        if job.status == Status.RUNNING:
            raise ConflictError(f"Job {job_id} is running. Cancel it first.")
        saved = [checkpoint.id for checkpoint in checkpoints.of_job(session, job_id)]
        require_unneeded(session, saved, f"A checkpoint of job {job_id}")
        keys = [Job.key_of(job_id)]
        if results := job.result_file_id and session.get(File, job.result_file_id):
            keys.append(results.key)
            session.delete(results)
        session.delete(job)
    service.storage.delete(*keys)


def queue_positions(session: Session, jobs: Sequence[Job]) -> dict[str, int]:
    """The place of each queued job, counted among the queued jobs of all projects."""
    queued = [job.id for job in jobs if job.status == Status.QUEUED]
    if not queued:
        return {}
    ahead = session.scalar(select(func.count()).where(Job.status == Status.QUEUED, Job.id < min(queued))) or 0
    among = select(Job.id).where(Job.status == Status.QUEUED, Job.id.between(min(queued), max(queued)))
    return {job_id: place for place, job_id in enumerate(session.scalars(among.order_by(Job.id)), ahead + 1)}


def _check_if_quick(service: Service, recipe: Recipe) -> bool:
    """Check the data now if its files are small. Returns whether they were."""
    with service.scratch() as folder:
        files = Fetcher(service, folder).files(recipe)
        if is_quick := all(validation.is_quick(file.path) for file in files.values()):
            validation.check_data(recipe, files)
    return is_quick


def _require_room(service: Service, session: Session, project: str) -> None:
    waiting = (
        session.scalar(select(func.count()).where(Job.status.in_(_WAITING), Job.project == project)) or 0
    )
    if waiting >= service.settings.max_queued_jobs:
        raise QueueFullError(
            f"This project has {waiting} jobs waiting, which is the limit. Wait, or cancel some."
        )


def _require_inputs(session: Session, project: str, recipe: Recipe) -> None:
    usable_files(session, project, recipe)
    for checkpoint_id in recipe.checkpoint_ids:
        if session.get(Checkpoint, checkpoint_id) is None:
            raise lookup.unknown_model(
                f"The job needs checkpoint {checkpoint_id}, which was deleted.", "model"
            )
