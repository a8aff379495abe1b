"""Checking a grader and trying it on one reply: the bodies and the replies, in OpenAI's shapes."""

from typing import Any

from pydantic import Field

from megatune_api.schemas.common import RequestModel, ResponseModel
from megatune_core.db.columns import storable
from megatune_core.jobs.checks.data_checks import GraderOutline
from megatune_engine.graders import Grade
from megatune_engine.graders.grades import Failure, Usage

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
    token_usage: int | None = Field(description="The tokens that its judges read and wrote, in all.")
    sampled_model_name: str | None = Field(description="The judge, if the grader has just one.")


class Trial(ResponseModel):
    reward: float
    sub_rewards: dict[str, float]
    metadata: TrialMetadata
    model_grader_token_usage_per_model: Usage


def trial_of(grade: Grade, grader: GraderOutline, grader_type: str, seconds: float) -> Trial:
    flags = {flag: failure in grade.errors for flag, failure in _FLAGS.items()}
    details = {f"{flag}_details": storable(grade.errors.get(_FLAGS[flag])) for flag in _EXPLAINED}
    totals = [counts["total_tokens"] for counts in grade.usage.values()]
    metadata = TrialMetadata(
        name=grader.name,
        type=grader_type,
        errors={**flags, **dict.fromkeys(_NEVER_SET, False), **details},
        error=storable(grade.error),
        execution_time=seconds,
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
