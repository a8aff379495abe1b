"""`/v1/fine_tuning/alpha/graders`"""

import time
from dataclasses import asdict
from typing import Any

from fastapi import APIRouter, Request
from pydantic import Field
from starlette.concurrency import run_in_threadpool

from megatune_api import replies
from megatune_api.dependencies import ServiceDep
from megatune_api.lanes import GraderTurn
from megatune_api.planning import checked_grader, parse_sample
from megatune_api.schemas.common import RequestModel, ResponseModel
from megatune_core.db.columns import storable
from megatune_core.processes import work
from megatune_engine.generation.parsing import ParsedReply
from megatune_engine.graders import Grade, GradingContext
from megatune_engine.graders.grades import Failure, Usage

router = APIRouter(prefix="/v1/fine_tuning/alpha/graders", tags=["Graders"])

_EXAMPLE = {
    "type": "string_check",
    "input": "{{sample.output_text}}",
    "reference": "{{item.answer}}",
    "operation": "eq",
}

# OpenAI's flags, each with the kind of failure that sets it here.
_FLAGS: dict[str, Failure] = {
    "formula_parse_error": "formula",
    "invalid_variable_error": "invalid_variable",
    "model_grader_parse_error": "model_parse",
    "model_grader_refusal_error": "model_refusal",
    "model_grader_server_error": "model_server",
    "other_error": "other",
    "python_grader_runtime_error": "python_runtime",
    "sample_parse_error": "sample_parse",
}
_EXPLAINED = ("model_grader_server_error", "python_grader_runtime_error")  # each also has its `_details`
_NEVER_SET = ("python_grader_server_error", "truncated_observation_error", "unresponsive_reward_error")


class GraderRequest(RequestModel):
    grader: dict[str, Any] = Field(examples=[_EXAMPLE])


class ValidGrader(ResponseModel):
    grader: dict[str, Any]


class TrialRequest(GraderRequest):
    model_sample: str = Field(examples=["42"])
    item: dict[str, Any] | None = Field(None, examples=[{"answer": "42"}])
    model: str | None = Field(
        None,
        max_length=512,
        description="Split `model_sample` into reasoning, answer and calls, as this model writes them.",
    )


class TrialMetadata(ResponseModel):
    name: str
    type: str
    errors: dict[str, bool | str | None]
    error: str | None = Field(description="Why the reply could not be graded, in words.")
    execution_time: float
    scores: dict[str, float] = Field(description="The probability of each of a judge's labels.")
    token_usage: int | None = Field(description="All that the judges read and wrote.")
    sampled_model_name: str | None = Field(description="The judge, if the grader has just one.")


class Trial(ResponseModel):
    reward: float
    sub_rewards: dict[str, float]
    metadata: TrialMetadata
    model_grader_token_usage_per_model: Usage


@router.post("/validate")
def validate_grader(service: ServiceDep, requester: GraderTurn, body: GraderRequest) -> ValidGrader:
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
            parse_sample, service, requester, body.model, body.model_sample, item, grader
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
    flags = {flag: failure in grade.errors for flag, failure in _FLAGS.items()}
    details = {f"{flag}_details": storable(grade.errors.get(_FLAGS[flag])) for flag in _EXPLAINED}
    totals = [counts["total_tokens"] for counts in grade.usage.values()]
    metadata = TrialMetadata(
        name=grader.name,
        type=body.grader["type"],
        errors={**flags, **dict.fromkeys(_NEVER_SET, False), **details},
        error=storable(grade.error),
        execution_time=time.perf_counter() - began,
        scores=grade.scores,
        token_usage=sum(totals) if totals else None,
        sampled_model_name=next(iter(grader.judge_names)) if len(grader.judge_names) == 1 else None,
    )
    return Trial(
        reward=grade.reward,
        sub_rewards=grade.sub_rewards,
        metadata=metadata,
        model_grader_token_usage_per_model=grade.usage,
    )
