"""What still needs a file or checkpoint. Adding a dependent and deleting both take the project's lock."""

from collections.abc import Collection

from sqlalchemy import select
from sqlalchemy.orm import Session

from megatune_core.db.tables import Checkpoint, Job, JobInput
from megatune_core.errors import ConflictError
from megatune_core.jobs.scheduling.lifecycle import FINISHED


def dependent_of(session: Session, input_ids: Collection[str], besides: str = "") -> str | None:
    """Describe the first job or adapter that needs one of them, other than the job `besides`."""
    unfinished = (
        select(Job.kind, Job.id)
        .join(JobInput)
        .where(JobInput.input_id.in_(input_ids), Job.status.not_in(FINISHED))
    )
    if job := session.execute(unfinished.where(Job.id != besides).limit(1)).first():
        return f"{job.kind} {job.id}, which has not finished. Cancel it, or wait"
    if name := session.scalar(select(Checkpoint.name).where(Checkpoint.base_id.in_(input_ids)).limit(1)):
        return f"the adapter {name}, as its base. Delete that first"
    return None


def require_unneeded(session: Session, input_ids: Collection[str], what: str, besides: str = "") -> None:
    if dependent := dependent_of(session, input_ids, besides):
        raise ConflictError(f"{what} is needed by {dependent}.")
