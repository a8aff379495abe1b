"""`/v1/fine_tuning/exports`"""

from fastapi import APIRouter

from megatune_api import planning
from megatune_api.dependencies import PagingDep, Project, ServiceDep
from megatune_api.idempotency import Retries
from megatune_api.lanes import LIST_TURN, JobTurn
from megatune_api.routes.queued import QueuedResource
from megatune_api.schemas.common import Page
from megatune_api.schemas.exports import ExportObject, ExportRequest, export_objects
from megatune_core.db.tables import Kind
from megatune_core.jobs import actions
from megatune_core.jobs.scheduling.lifecycle import Status

router = APIRouter(prefix="/v1/fine_tuning", tags=["Exports"])
_EXPORTS = QueuedResource(Kind.EXPORT, ExportObject, export_objects)


@router.post("/checkpoints/{checkpoint_id}/exports")
def create_export(
    service: ServiceDep, requester: JobTurn, checkpoint_id: str, body: ExportRequest, retries: Retries
) -> ExportObject:
    """Queue the merging of a checkpoint, its conversion to GGUF, or its push to Hugging Face."""
    job = actions.submit(
        service,
        requester,
        retries.fingerprint(requester.project, body.model_dump() | {"checkpoint_id": checkpoint_id}),
        lambda: planning.export_recipe(service, requester.project, checkpoint_id, body),
        priority=body.priority or 0,
    )
    return _EXPORTS.show(service, job)


@router.get("/exports", dependencies=[LIST_TURN])
def list_exports(
    service: ServiceDep,
    project: Project,
    paging: PagingDep,
    status: Status | None = None,
    fine_tuning_job_id: str | None = None,
) -> Page[ExportObject]:
    """The project's exports, newest first. With `fine_tuning_job_id`, only those of the model that job trained."""
    return _EXPORTS.page(service, project, paging, status=status, training_job_id=fine_tuning_job_id)


router.include_router(_EXPORTS.router(), prefix="/exports")
