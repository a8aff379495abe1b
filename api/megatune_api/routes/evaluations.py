"""`/v1/evaluations`"""

from fastapi import APIRouter

from megatune_api import planning
from megatune_api.dependencies import PagingDep, Project, ServiceDep
from megatune_api.idempotency import Retries
from megatune_api.lanes import LIST_TURN, JobTurn
from megatune_api.routes.queued import QueuedResource
from megatune_api.schemas.common import Page
from megatune_api.schemas.evaluations import EvaluationObject, EvaluationRequest, evaluation_objects
from megatune_core.db.tables import Kind
from megatune_core.jobs import actions
from megatune_core.jobs.scheduling.lifecycle import Status

router = APIRouter(prefix="/v1/evaluations", tags=["Evaluations"])
_EVALUATIONS = QueuedResource(Kind.EVALUATION, EvaluationObject, evaluation_objects)


@router.post("")
def create_evaluation(
    service: ServiceDep, requester: JobTurn, body: EvaluationRequest, retries: Retries
) -> EvaluationObject:
    """Queue a comparison of models on one file."""
    job = actions.submit(
        service,
        requester,
        retries.fingerprint(requester.project, body.model_dump()),
        lambda: planning.evaluation_recipe(service, requester, body),
        priority=body.priority or 0,
    )
    return _EVALUATIONS.show(service, job)


@router.get("", dependencies=[LIST_TURN])
def list_evaluations(
    service: ServiceDep, project: Project, paging: PagingDep, status: Status | None = None
) -> Page[EvaluationObject]:
    """The project's evaluations, newest first."""
    return _EVALUATIONS.page(service, project, paging, status=status)


router.include_router(_EVALUATIONS.router())
