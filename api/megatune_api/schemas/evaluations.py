"""Evaluations: the body that asks for one, and how replies show it."""

from collections.abc import Sequence
from typing import Any, Literal

from pydantic import ConfigDict, Field, field_validator
from sqlalchemy.orm import Session

from megatune_api.schemas.common import Columns, ModelName, Priority, RequestModel, ResponseModel, Seed
from megatune_api.schemas.queued import QueuedObject, with_queue_fields
from megatune_core.db.tables import Job
from megatune_engine.evaluation.spec import MOST_ROWS
from megatune_engine.rules import LARGEST_COUNT

_EXAMPLE = {
    "models": ["HuggingFaceTB/SmolLM2-135M-Instruct", "ft:SmolLM2-135M-Instruct:default:support:5a1c9f04d2"],
    "file": "file-064f1c2a9d3b7e5a1c9f04d2",
}


class EvaluationRequest(RequestModel):
    model_config = ConfigDict(json_schema_extra={"examples": [_EXAMPLE]})  # type: ignore[list-item]

    models: list[ModelName] = Field(min_length=1, max_length=16)
    file: str
    grader: dict[str, Any] | None = Field(
        None, description="Without one, a reply scores 1 if it equals the row's own reply."
    )
    columns: Columns | None = None
    max_new_tokens: int | None = Field(None, ge=1, le=LARGEST_COUNT, description="256 by default.")
    temperature: float | None = Field(None, ge=0, description="0 by default.")
    limit: int | None = Field(None, ge=1, le=MOST_ROWS, description="Only the first so many rows.")
    seed: Seed | None = None
    priority: Priority | None = None

    @field_validator("models")
    @classmethod
    def _require_distinct(cls, names: list[str]) -> list[str]:
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise ValueError(f"{twice} is listed twice")
        return names


class ModelResult(ResponseModel):
    model: str
    rows: int
    loss: float | None = Field(
        description="The mean loss per token on the rows' own replies. Null if they have none."
    )
    score: float | None = Field(
        description="The mean over the rows. Null for plain text, which has no prompts."
    )
    score_low: float | None = Field(description="The low end of the score's 95% confidence interval.")
    score_high: float | None


class EvaluationObject(QueuedObject):
    object: Literal["evaluation"] = "evaluation"
    models: list[str]
    file: str
    grader: dict[str, Any] | None
    columns: dict[str, str]
    max_new_tokens: int
    temperature: float
    limit: int | None
    seed: int
    results: list[ModelResult] | None
    result_file: str | None = Field(description="JSONL, with each row's replies and scores.")


def evaluation_objects(session: Session, rows: Sequence[Job]) -> list[EvaluationObject]:
    return [_evaluation_object(job, shared) for job, shared in with_queue_fields(session, rows)]


def _evaluation_object(job: Job, shared: dict[str, Any]) -> EvaluationObject:
    derived = {
        "models": [ref["name"] for ref in job.recipe["models"]],
        "results": (job.outcome or {}).get("results"),
        "result_file": job.result_file_id,
    }
    return EvaluationObject.model_validate(job.recipe | shared | derived)
