"""Publishing, keeping and deleting checkpoints. A row is added after its files, and deleted before them."""

from collections.abc import Iterable
from dataclasses import asdict

from sqlalchemy import select
from sqlalchemy.orm import Session

from megatune_core.db.database import find
from megatune_core.db.tables import Checkpoint, Job, Kind, new_id
from megatune_core.errors import ConflictError
from megatune_core.jobs.results.dependents import dependent_of, require_unneeded
from megatune_core.jobs.scheduling import lifecycle
from megatune_core.jobs.scheduling.leases import Lease
from megatune_core.jobs.scheduling.lifecycle import FINISHED, TERMINAL, Status
from megatune_core.models.lookup import ModelRef, checkpoint_named
from megatune_core.service import Service
from megatune_engine.ranking import merit
from megatune_engine.reports import Saved


def key_for(lease: Lease, saved: Saved) -> str:
    """Each attempt has keys of its own, so that a stale one can overwrite nothing."""
    return f"{Job.key_of(lease.job_id)}/{lease.attempt}-{'final' if saved.final else saved.step}"


def publish(session: Session, job: Job, saved: Saved, key: str) -> Checkpoint:
    """Add the row that makes stored files a checkpoint. The caller has renewed its lease in this transaction."""
    if earlier := session.scalar(select(Checkpoint).filter_by(job_id=job.id, key=key)):
        return earlier  # a commit that seemed to fail had gone through
    name = job.name if saved.final else f"{job.name}:ckpt-step-{saved.step}"
    if checkpoint_named(session, job.project, name):
        name += f"-attempt-{job.attempt}"
    checkpoint = Checkpoint(
        id=new_id("ftckpt_"),
        project=job.project,
        job_id=job.id,
        name=name,
        step=saved.step,
        key=key,
        kind=saved.kind,
        base_id=ModelRef(**job.recipe["model"]).base_id if saved.kind == "adapter" else None,
        final=saved.final,
        resumable=saved.resumable,
        files=[asdict(file) for file in saved.files],
        state_bytes=sum(path.stat().st_size for path in saved.folder.glob("state/**/*") if path.is_file()),
        metrics=saved.metrics,
    )
    session.add(checkpoint)
    if saved.resumable:
        lifecycle.reset_failure_counts(job)
    if job.kind != Kind.EVALUATION:  # whose checkpoints hold only its replies so far
        message = f"Saved step {saved.step} as {name}."
        lifecycle.add_event(session, job, message, data={"checkpoint_id": checkpoint.id})
    return checkpoint


def is_published(session: Session, job_id: str, saved: Saved) -> bool:
    files = [asdict(file) for file in saved.files]
    return any((each.step, each.files) == (saved.step, files) for each in of_job(session, job_id))


def of_job(session: Session, job_id: str) -> list[Checkpoint]:
    """Newest first."""
    query = select(Checkpoint).filter_by(job_id=job_id)
    return list(session.scalars(query.order_by(Checkpoint.id.desc())))


def resume_point(session: Session, job_id: str) -> Checkpoint | None:
    return next((checkpoint for checkpoint in of_job(session, job_id) if checkpoint.resumable), None)


def best_of(checkpoints: Iterable[Checkpoint]) -> Checkpoint | None:
    """The one that validated best, if any was validated. The earliest step wins a tie, as it does in training."""
    validated = [checkpoint for checkpoint in checkpoints if merit(checkpoint.metrics) is not None]
    oldest_first = sorted(validated, key=lambda each: (each.step, each.id))
    return max(oldest_first, key=lambda each: merit(each.metrics) or 0, default=None)


def prune(service: Service, project: str, job_id: str) -> None:
    """Delete all of a job's checkpoints but the best and the newest, and all resumable states but one.

    Also delete what dead attempts stored but never published.
    """
    stored = service.storage.children(Job.key_of(job_id))
    with service.db.write(lock=project, frees_space=True) as session:
        job = session.get(Job, job_id, with_for_update=True)
        if job is None:
            unwanted = [Job.key_of(job_id)]
        else:
            stale_states = _apply_retention(session, job, service.settings.keep_checkpoints)
            published = {checkpoint.key for checkpoint in of_job(session, job_id)}
            being_uploaded = {key for key in stored if _is_of_live_attempt(job, key)} - published
            unwanted = [*stale_states, *(set(stored) - published - being_uploaded)]
            if not published and job.status in TERMINAL:
                unwanted = [Job.key_of(job_id)]  # with its folder
    service.storage.delete(*unwanted)


def delete(service: Service, project: str, checkpoint_id: str) -> None:
    with service.db.write(lock=project, frees_space=True) as session:
        checkpoint = find(session, Checkpoint, project, checkpoint_id)
        job = session.get_one(Job, checkpoint.job_id, with_for_update=True)
        # The checkpoint that a job would resume from is protected, unless newer weights are waiting for its space.
        makes_way = job.step > checkpoint.step and job.phase == "waiting_for_space"
        if job.status not in FINISHED and not makes_way and checkpoint is resume_point(session, job.id):
            raise ConflictError(f"Job {job.id} is {job.status}, and would resume from this checkpoint.")
        require_unneeded(session, [checkpoint.id], checkpoint.name)
        session.delete(checkpoint)
        if job.kind == Kind.EXPORT:
            job.outcome = {
                name: value for name, value in (job.outcome or {}).items() if name != "checkpoint_id"
            }
        lifecycle.add_event(session, job, f"Deleted {checkpoint.name}.")
    service.storage.delete(checkpoint.key)


def _apply_retention(session: Session, job: Job, keep: int) -> list[str]:
    """Delete or update the rows that `prune` does not keep. Returns the storage keys to delete after the commit."""
    needed = None if job.status in TERMINAL else resume_point(session, job.id)
    saved, keys = of_job(session, job.id), []
    best = best_of(saved)
    for age, checkpoint in enumerate(saved):
        if checkpoint is needed:
            continue
        if job.kind == Kind.EVALUATION:
            session.delete(checkpoint)
            keys.append(checkpoint.key)
        elif age >= keep and checkpoint is not best and not dependent_of(session, [checkpoint.id]):
            session.delete(checkpoint)
            keys.append(checkpoint.key)
            kept = f"its newest {keep}{' and its best' if best else ''}"
            message = f"Deleted the checkpoint of step {checkpoint.step}, as a job keeps {kept}."
            lifecycle.add_event(session, job, message, data={"deleted_checkpoint_id": checkpoint.id})
        elif checkpoint.resumable:
            checkpoint.resumable, checkpoint.state_bytes = False, 0
            keys.append(f"{checkpoint.key}/state")
    return keys


def _is_of_live_attempt(job: Job, key: str) -> bool:
    return job.status == Status.RUNNING and key.startswith(f"{Job.key_of(job.id)}/{job.attempt}-")
