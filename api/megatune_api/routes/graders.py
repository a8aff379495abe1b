"""`/v1/fine_tuning/alpha/graders`"""

import time
from dataclasses import asdict

from fastapi import APIRouter, Request
from starlette.concurrency import run_in_threadpool

from megatune_api import replies
from megatune_api.dependencies import ServiceDep
from megatune_api.lanes import GraderTurn
from megatune_api.model_lookup import checked_grader, find_model
from megatune_api.schemas.graders import GraderRequest, Trial, TrialRequest, ValidGrader, trial_of
from megatune_core.db.tables import Json
from megatune_core.jobs.checks.data_checks import GraderOutline
from megatune_core.jobs.fetcher import Fetcher
from megatune_core.processes import work
from megatune_core.processes.forks import Requester
from megatune_core.service import Service
from megatune_engine.generation.parsing import ParsedReply
from megatune_engine.graders import Grade, GradingContext

router = APIRouter(prefix="/v1/fine_tuning/alpha/graders", tags=["Graders"])


@router.post("/validate")
def validate_grader(service: ServiceDep, requester: GraderTurn, body: GraderRequest) -> ValidGrader:
    """Check a grader's configuration, and the names of any models in it. Nothing is graded."""
    grader, _ = checked_grader(service, requester, body.grader)
    return ValidGrader(grader={"name": grader.name, **body.grader})


@router.post("/run")
async def try_grader(
    request: Request, service: ServiceDep, requester: GraderTurn, body: TrialRequest
) -> Trial:
    """Grade one reply. A grader with a reward model or a local judge needs a free worker."""
    grader, models = await run_in_threadpool(checked_grader, service, requester, body.grader)
    item = body.item or {}
    reply = ParsedReply.of_text(body.model_sample)
    if body.model is not None:
        reply = await run_in_threadpool(
            _parse_sample, service, requester, body.model, body.model_sample, item, grader
        )
    began = time.perf_counter()
    arguments = {"grader": body.grader, "item": item, "reply": asdict(reply)}
    if models:
        answer = await replies.final(replies.follow(request, "grade", models, arguments))
        grade = Grade(**answer.result or {})
    else:
        context = GradingContext({}, "cpu", judges=service.settings.judges, is_trial=True)
        grade = await run_in_threadpool(
            service.forks.call, work.GRADER_TRIAL, requester, **arguments, context=context
        )
    return trial_of(grade, grader, body.grader["type"], seconds=time.perf_counter() - began)


def _parse_sample(
    service: Service, requester: Requester, model: str, text: str, item: Json, grader: GraderOutline
) -> ParsedReply:
    """Split `text` into reasoning, answer and tool calls. That needs the model's tokenizer, so it runs in a fork."""
    with service.scratch() as folder:
        fetcher = Fetcher(service, folder, requester.check, weights=False)
        source = fetcher.model(find_model(service, requester, model))
        return service.forks.call(work.SAMPLE_PARSE, requester, source, text, item, grader.sample_fields)
