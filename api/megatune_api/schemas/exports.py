"""Exports: the body that asks for one, and how replies show it."""

from collections.abc import Sequence
from typing import Any, Literal

from pydantic import Field
from sqlalchemy.orm import Session

from megatune_api.schemas.common import Priority, RequestModel, ResponseModel
from megatune_api.schemas.queued import QueuedObject, with_queue_fields
from megatune_core.db.tables import Job
from megatune_core.jobs.recipes import ExportFormat, ExportRecipe
from megatune_engine.exporting.spec import DEFAULT_QUANTIZATION, Quantization


class HubRequest(RequestModel):
    repo: str = Field(examples=["my-org/my-model"])
    private: bool = True


class ExportRequest(RequestModel):
    format: ExportFormat
    quantization: Quantization | None = Field(
        None, description=f"For gguf. {DEFAULT_QUANTIZATION} by default."
    )
    push_to_hub: HubRequest | None = None
    priority: Priority | None = None


class ShownHubRepo(ResponseModel):
    repo: str
    private: bool


class ExportObject(QueuedObject):
    object: Literal["fine_tuning.export"] = "fine_tuning.export"
    fine_tuning_job_id: str = Field(description="The job that trained the source.")
    source_checkpoint_id: str
    model: str = Field(description="The name of the checkpoint that is exported.")
    format: ExportFormat
    quantization: Quantization | None
    push_to_hub: ShownHubRepo | None
    checkpoint_id: str | None = Field(
        description="The checkpoint that it made, or the source if nothing had to be converted."
    )
    hub_url: str | None


def export_objects(session: Session, rows: Sequence[Job]) -> list[ExportObject]:
    return [_export_object(job, shared) for job, shared in with_queue_fields(session, rows)]


def _export_object(job: Job, shared: dict[str, Any]) -> ExportObject:
    recipe = ExportRecipe.from_json(job.recipe)
    derived = {
        "fine_tuning_job_id": recipe.source.training_job_id,
        "source_checkpoint_id": recipe.source.checkpoint_id,
        "model": recipe.source.name,
        "checkpoint_id": recipe.checkpoint_id(job),
        "hub_url": (job.outcome or {}).get("hub_url"),
    }
    return ExportObject.model_validate(job.recipe | shared | derived)
