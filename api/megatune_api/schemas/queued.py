"""What a job, an evaluation and an export all show."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any

from pydantic import BeforeValidator, Field
from sqlalchemy.orm import Session

from megatune_api.schemas.common import ResponseModel, Timestamp
from megatune_core.db.tables import Job
from megatune_core.jobs import actions
from megatune_core.jobs.results import space
from megatune_core.jobs.scheduling.lifecycle import Status


class JobError(ResponseModel):
    code: str
    message: str
    param: str | None


class JobProgress(ResponseModel):
    phase: str
    done: int
    total: int | None
    unit: str


class QueuedObject(ResponseModel):
    id: str
    status: Status
    error: JobError | None
    priority: int
    created_at: Timestamp
    started_at: Timestamp | None
    finished_at: Timestamp | None
    running_seconds: Annotated[int, BeforeValidator(round)] = Field(
        description="The time that it has spent running, in the attempts that have ended."
    )
    queue_position: int | None
    worker_id: str | None
    progress: JobProgress | None
    bytes: int = Field(description="The storage that deleting it would free.")


_AS_STORED = [name for name in QueuedObject.model_fields if name in Job.__table__.columns]


def with_queue_fields(session: Session, jobs: Sequence[Job]) -> Iterator[tuple[Job, dict[str, Any]]]:
    """Each job, with the fields of `QueuedObject`."""
    positions, sizes = actions.queue_positions(session, jobs), space.stored_bytes(session, jobs)
    for job in jobs:
        stored = {name: getattr(job, name) for name in _AS_STORED}
        yield job, stored | {"queue_position": positions.get(job.id), "bytes": sizes[job.id]}
