"""`/v1/fine_tuning/jobs`"""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import JSONResponse

from megatune_api import planning
from megatune_api.dependencies import PagingDep, Project, ServiceDep
from megatune_api.idempotency import Retries
from megatune_api.lanes import LIST_TURN, JobTurn, PreviewTurn
from megatune_api.routes.queued import QueuedResource
from megatune_api.schemas.asked_requests import asked_request
from megatune_api.schemas.common import Page
from megatune_api.schemas.job_requests import JobRequest
from megatune_api.schemas.jobs import JobObject, Preview, job_objects
from megatune_core.db.columns import storable
from megatune_core.db.database import find_job
from megatune_core.db.tables import Kind
from megatune_core.jobs import actions
from megatune_core.jobs.scheduling.lifecycle import Status

router = APIRouter(prefix="/v1/fine_tuning/jobs", tags=["Jobs"])
_JOBS = QueuedResource(Kind.TRAINING, JobObject, job_objects)
# As a `response_model`, JobRequest would be split into -Input and -Output schemas, renaming generated clients' types.
_A_JOB_REQUEST = {"content": {"application/json": {"schema": {"$ref": "#/components/schemas/JobRequest"}}}}


@router.post("")
def create_job(service: ServiceDep, requester: JobTurn, body: JobRequest, retries: Retries) -> JobObject:
    """Queue a fine-tune. With an `Idempotency-Key`, a retry returns the same job."""
    with planning.with_wire_params(body):
        job = actions.submit(
            service,
            requester,
            retries.fingerprint(requester.project, body.model_dump()),
            lambda: planning.training_recipe(service, requester, body),
            priority=body.priority or 0,
            suffix=body.suffix,
            labels=body.metadata,
            integrations=[each.model_dump(exclude_none=True) for each in body.integrations or ()] or None,
        )
    return _JOBS.show(service, job)


@router.post("/preview")
def preview_job(service: ServiceDep, requester: PreviewTurn, body: JobRequest) -> Preview:
    """Show what the job would learn and what it would need. Nothing is trained, and no weights are loaded."""
    return Preview.model_validate(storable(planning.preview(service, requester, body)))


@router.get("", dependencies=[LIST_TURN])
def list_jobs(
    request: Request,
    service: ServiceDep,
    project: Project,
    paging: PagingDep,
    status: Status | None = None,
    search: Annotated[
        str | None,
        Query(max_length=200, description="Each word must be part of the job's id, suffix or model names."),
    ] = None,
) -> Page[JobObject]:
    """The project's jobs, newest first. With `metadata[KEY]=VALUE`, only those that have that entry in `metadata`."""
    labels = {
        name.removeprefix("metadata[").removesuffix("]"): value
        for name, value in request.query_params.items()
        if name.startswith("metadata[") and name.endswith("]")
    }
    return _JOBS.page(service, project, paging, status=status, labels=labels, search=search)


@router.get("/{job_id}/request", response_class=Response, responses={200: _A_JOB_REQUEST})
def get_job_request(service: ServiceDep, project: Project, job_id: str) -> Response:
    """The body that would create the same job again. What was left to `auto` is left out."""
    with service.db.read() as session:
        return JSONResponse(asked_request(find_job(session, project, job_id)))


router.include_router(_JOBS.router())
