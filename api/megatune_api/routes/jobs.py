"""`/v1/fine_tuning/jobs`"""

import hashlib
import json
import re
from typing import Annotated

import anyio
from fastapi import APIRouter, Header, Request
from sqlalchemy import select

from megatune_api import planning
from megatune_api.dependencies import PagingDep, Project, ServiceDep
from megatune_api.lanes import LIST_TURN, JobTurn, PreviewTurn
from megatune_api.schemas.common import Deleted, Page
from megatune_api.schemas.job_requests import JobRequest
from megatune_api.schemas.jobs import JobObject, Preview, job_objects
from megatune_core.db.columns import storable
from megatune_core.db.database import find
from megatune_core.db.tables import Job
from megatune_core.jobs import actions
from megatune_core.jobs.idempotency import RequestFingerprint
from megatune_core.jobs.lifecycle import Status
from megatune_core.service import Service

router = APIRouter(prefix="/v1/fine_tuning/jobs", tags=["Jobs"])


@router.post("")
def create_job(
    service: ServiceDep,
    requester: JobTurn,
    body: JobRequest,
    idempotency_key: Annotated[str | None, Header(max_length=255)] = None,
    x_stainless_retry_count: Annotated[int, Header(ge=0, le=1000, include_in_schema=False)] = 0,
    x_stainless_read_timeout: Annotated[str, Header(include_in_schema=False)] = "",
) -> JobObject:
    """Queue a fine-tune. A retry of the same request returns the same job."""
    has_timeout = re.fullmatch(r"[0-9]{1,6}(\.[0-9]+)?", x_stainless_read_timeout)
    fingerprint = RequestFingerprint(
        project=requester.project,
        digest=hashlib.sha256(json.dumps(body.model_dump(), sort_keys=True).encode()).hexdigest(),
        idempotency_key=idempotency_key or None,
        retry_count=x_stainless_retry_count,
        client_timeout=float(x_stainless_read_timeout) if has_timeout else None,
    )
    with service.db.read() as session:
        job = fingerprint.earlier_job(session)
    if job is None:
        with planning.with_wire_params(body):
            recipe = planning.recipe_of(service, requester, body)
            job = actions.submit(
                service,
                requester,
                fingerprint,
                recipe,
                body.suffix,
                body.metadata,
                body.priority or 0,
                [each.model_dump(exclude_none=True) for each in body.integrations or ()] or None,
            )
    return _show(service, job)


@router.post("/preview")
def preview_job(service: ServiceDep, requester: PreviewTurn, body: JobRequest) -> Preview:
    """Show what the job would learn and what it would need. Nothing is trained, and no weights are loaded."""
    return Preview.model_validate(storable(planning.preview(service, requester, body)))


@router.get("", dependencies=[LIST_TURN])
def list_jobs(
    request: Request, service: ServiceDep, project: Project, paging: PagingDep, status: Status | None = None
) -> Page[JobObject]:
    """Newest first. `metadata[KEY]=VALUE` keeps the jobs that have that label."""
    labels = {
        name[len("metadata[") : -1]: value
        for name, value in request.query_params.items()
        if name.startswith("metadata[") and name.endswith("]")
    }
    where = {"project": project} | ({"status": status} if status else {})
    query = select(Job).filter_by(**where).order_by(Job.id.desc())
    if paging.after:
        query = query.where(Job.id < paging.after)
    with service.db.read() as session:
        if labels:  # matched here, as the two databases disagree on keys that need escaping
            labelled = session.execute(query.with_only_columns(Job.id, Job.labels))
            matching = [job_id for job_id, its in labelled if labels.items() <= (its or {}).items()]
            query = query.where(Job.id.in_(matching[: paging.limit + 1]))
        rows = session.scalars(query.limit(paging.limit + 1)).all()
        return Page(data=job_objects(session, rows[: paging.limit]), has_more=len(rows) > paging.limit)


@router.get("/{job_id}")
async def get_job(service: ServiceDep, project: Project, job_id: str) -> JobObject:
    def read() -> JobObject:
        with service.db.read() as session:
            return job_objects(session, [find(session, Job, project, job_id)])[0]

    # Clients poll this route. For a plain function, FastAPI would use a second thread to validate the response.
    return await anyio.to_thread.run_sync(read)


@router.post("/{job_id}/cancel")
def cancel_job(service: ServiceDep, project: Project, job_id: str) -> JobObject:
    return _show(service, actions.cancel(service, project, job_id))


@router.post("/{job_id}/pause")
def pause_job(service: ServiceDep, project: Project, job_id: str) -> JobObject:
    """A running job saves a checkpoint first, and then frees its worker."""
    return _show(service, actions.pause(service, project, job_id))


@router.post("/{job_id}/resume")
def resume_job(service: ServiceDep, project: Project, job_id: str) -> JobObject:
    """Queue a paused or failed job again. It goes on from its newest resumable checkpoint."""
    return _show(service, actions.resume(service, project, job_id))


@router.delete("/{job_id}")
def delete_job(service: ServiceDep, project: Project, job_id: str) -> Deleted:
    """Delete a job with its checkpoints, curves and results."""
    actions.delete(service, project, job_id)
    return Deleted(id=job_id, object="fine_tuning.job")


def _show(service: Service, job: Job) -> JobObject:
    with service.db.read() as session:
        return job_objects(session, [job])[0]
