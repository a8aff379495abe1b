"""A job and its preview, as replies show them."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field
from sqlalchemy.orm import Session

from megatune_api.schemas.common import OMIT_IF_NONE, ResponseModel, Timestamp, with_methods
from megatune_api.schemas.job_requests import wire_param
from megatune_api.schemas.queued import QueuedObject, with_queue_fields
from megatune_core.db.tables import Job
from megatune_core.jobs.recipes import shown_hyperparameters
from megatune_core.jobs.scheduling.lifecycle import Status
from megatune_engine.spec import Environment, Method


class ShownHyperparameters(ResponseModel):
    model_config = ConfigDict(extra="allow")

    batch_size: int | Literal["auto"] = "auto"
    learning_rate_multiplier: float | Literal["auto"] = "auto"
    n_epochs: int | Literal["auto"] = "auto"


class ShownSettings(ResponseModel):
    hyperparameters: ShownHyperparameters


class ShownReinforcement(ShownSettings):
    grader: dict[str, Any]
    environment: Annotated[Environment | None, OMIT_IF_NONE] = None


class ShownDistillation(ShownSettings):
    teacher: str


@with_methods(ShownSettings, graded=ShownReinforcement, taught=ShownDistillation)
class ShownMethod(ResponseModel):
    type: Method


class ShownFile(ResponseModel):
    file: str
    repeat: float
    columns: dict[str, str] | None


class JobObject(QueuedObject):
    object: Literal["fine_tuning.job"] = "fine_tuning.job"
    organization_id: str = Field(description="The project.")
    model: str
    model_revision: str | None
    fine_tuned_model: str | None
    training_file: str = Field(description="If it has several training files, the first.")
    training_files: list[ShownFile] | None
    validation_file: str | None
    validation_split: float | None
    chat_template: str | None
    new_tokens: list[str]
    result_files: list[str]
    method: ShownMethod
    hyperparameters: ShownHyperparameters
    columns: dict[str, str]
    seed: int
    suffix: str | None
    metadata: dict[str, str] | None
    integrations: list[dict[str, Any]]
    estimated_finish: Timestamp | None
    pause_requested: bool
    step: int
    total_steps: int | None
    trained_tokens: int | None
    latest_metrics: dict[str, float | None]
    memory: dict[str, Any] | None


_AS_ASKED = ("validation_file", "validation_split", "chat_template", "columns", "seed")
_AS_STORED = [name for name in JobObject.model_fields if name in Job.__table__.columns]


def job_objects(session: Session, rows: Sequence[Job]) -> list[JobObject]:
    return [_job_object(job, shared) for job, shared in with_queue_fields(session, rows)]


def _job_object(job: Job, shared: dict[str, Any]) -> JobObject:
    recipe, method = job.recipe, job.recipe["method"]
    values = shown_hyperparameters(job)
    hyperparameters = {name: value for name, value in values.items() if value is not None}
    if job.resolved_hyperparameters and (asked := recipe["hyperparameters"]).get("learning_rate") is None:
        hyperparameters["learning_rate_multiplier"] = asked.get("learning_rate_multiplier") or 1
    settings = {
        "hyperparameters": hyperparameters,
        "grader": recipe["grader"],
        "environment": recipe.get("environment"),
        "teacher": (recipe.get("teacher") or {}).get("name"),
    }
    stored = {name: getattr(job, name) for name in _AS_STORED}
    stored |= {name: recipe.get(name) for name in _AS_ASKED}
    derived = {
        "training_file": recipe["training_file"] or recipe["training_files"][0]["file"],
        "training_files": recipe.get("training_files") or None,
        "new_tokens": recipe.get("new_tokens", []),
        "integrations": job.integrations or [],
        "organization_id": job.project,
        "error": job.error and job.error | {"param": wire_param(job.error["param"], method)},
        "model": recipe["model"]["name"],
        "model_revision": job.revision,
        "fine_tuned_model": job.name if job.status == Status.SUCCEEDED else None,
        "result_files": [job.result_file_id] if job.result_file_id else [],
        "method": {"type": method, method: settings},
        "hyperparameters": {
            key: hyperparameters.get(key, "auto") for key in ShownHyperparameters.model_fields
        },
        "metadata": job.labels,
    }
    return JobObject.model_validate(shared | stored | derived)


class Segment(ResponseModel):
    text: str
    trained: bool
    row: int = Field(
        description="Which of its sample's sequences it is in, from 0. In a pair, 0 is chosen and 1 rejected."
    )


class PreviewSample(ResponseModel):
    model_config = ConfigDict(extra="allow")

    segments: list[Segment]
    label: Annotated[
        bool | None, Field(description="In kto: whether the reply is desirable."), OMIT_IF_NONE
    ] = None


class Preview(ResponseModel):
    model_config = ConfigDict(extra="allow")

    examples: int = Field(description="The training examples in one epoch, counting repeats.")
    validation_examples: int
    tokens: int
    trained_tokens: int = Field(description="The tokens that carry loss, in one epoch.")
    truncated: int
    dropped: int
    steps: int
    memory: dict[str, Any] | None
    estimated_seconds: int | None = Field(
        description="The time from loading the weights to the last checkpoint."
    )
    warnings: list[str]
    samples: list[PreviewSample]
