"""What a job leaves behind as it runs: events, curves, samples and checkpoints."""

import operator
from typing import Any, Literal

from pydantic import ConfigDict, Field
from sqlalchemy.orm import Session

from megatune_api.schemas.common import ResponseModel, Timestamp
from megatune_core.db.tables import Checkpoint, Event, Job, Kind
from megatune_core.jobs.recipes import training_job_id
from megatune_core.jobs.results import checkpoints

EVENT_PREFIX = "ftevent-"
_VALIDATED = ("valid_loss", "valid_mean_token_accuracy")


class EventObject(ResponseModel):
    id: str
    object: Literal["fine_tuning.job.event"] = "fine_tuning.job.event"
    created_at: Timestamp
    type: Literal["message", "metrics"]
    level: str
    message: str
    data: dict[str, Any]

    @staticmethod
    def of(event: Event) -> "EventObject":
        return EventObject(
            id=f"{EVENT_PREFIX}{event.id}",
            created_at=int(event.created_at),
            type="message" if event.step is None else "metrics",
            level=event.level,
            message=event.message,
            data=event.data,
        )


class MetricRow(ResponseModel):
    """`train_loss`, `valid_loss`, `learning_rate` and the rest are present at the steps that measure them."""

    model_config = ConfigDict(
        extra="allow", json_schema_extra={"examples": [{"step": 1, "train_loss": 1.47}]}
    )

    step: int


class SampleObject(ResponseModel):
    prompt: str
    reply: str = Field(description="The answer, without the reasoning or the calls.")
    reward: float | None
    reasoning: str = Field("", exclude_if=operator.not_)
    tool_calls: list[dict[str, Any]] = Field(default_factory=list, exclude_if=operator.not_)
    messages: list[dict[str, Any]] = Field(
        default_factory=list,
        exclude_if=operator.not_,
        description="For a rollout of several turns: every message after the prompt, with the tools' results.",
    )


class SamplesOfStep(ResponseModel):
    step: int
    samples: list[SampleObject]


class CheckpointFile(ResponseModel):
    name: str
    bytes: int
    sha256: str


class CheckpointObject(ResponseModel):
    id: str
    object: Literal["fine_tuning.job.checkpoint"] = "fine_tuning.job.checkpoint"
    created_at: Timestamp
    fine_tuning_job_id: str
    fine_tuned_model_checkpoint: str
    step_number: int
    metrics: dict[str, float | None]
    kind: str
    final: bool
    resumable: bool
    best: bool = Field(description="It has the best validation result of its job's checkpoints.")
    bytes: int

    @staticmethod
    def of(checkpoint: Checkpoint, job: Job, is_best: bool) -> "CheckpointObject":
        # Validation always covers the whole set, which OpenAI calls the full validation.
        full = {f"full_{name}": checkpoint.metrics[name] for name in _VALIDATED if name in checkpoint.metrics}
        return CheckpointObject(
            id=checkpoint.id,
            created_at=int(checkpoint.created_at),
            fine_tuning_job_id=training_job_id(job),
            fine_tuned_model_checkpoint=checkpoint.name,
            step_number=checkpoint.step,
            metrics={"step": checkpoint.step, **checkpoint.metrics, **full},
            kind=checkpoint.kind,
            final=checkpoint.final,
            resumable=checkpoint.resumable,
            best=is_best,
            bytes=sum(file["bytes"] for file in checkpoint.files),
        )


def checkpoint_objects(session: Session, job: Job) -> list[CheckpointObject]:
    """Newest first."""
    rows = checkpoints.of_job(session, job.id)
    best = checkpoints.best_of(rows) if job.kind == Kind.TRAINING else None
    return [CheckpointObject.of(row, job, row is best) for row in rows]
