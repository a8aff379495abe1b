"""`/v1/models`, the project that they belong to, and `/v1/judges`."""

from pathlib import Path
from typing import Literal

from fastapi import APIRouter
from sqlalchemy import select

from megatune_api.dependencies import Project, ServiceDep
from megatune_api.schemas.common import Deleted, Page, ResponseModel
from megatune_core.db.tables import Checkpoint
from megatune_core.errors import NotFoundError
from megatune_core.jobs.results import checkpoints
from megatune_core.models import folders, lookup
from megatune_core.service import Service

router = APIRouter(prefix="/v1", tags=["Models"])


class ModelObject(ResponseModel):
    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str
    checkpoint_id: str | None = None


class JudgeObject(ResponseModel):
    id: str
    object: Literal["judge"] = "judge"


class ProjectObject(ResponseModel):
    id: str
    object: Literal["project"] = "project"


@router.get("/project")
def get_project(project: Project) -> ProjectObject:
    """The project that this API key belongs to."""
    return ProjectObject(id=project)


@router.get("/judges")
def list_judges(service: ServiceDep) -> Page[JudgeObject]:
    """The operator's judge servers. A `score_model` or `label_model` grader may name one as its `model`."""
    return Page(data=[JudgeObject(id=name) for name in service.settings.judges])


@router.get("/models")
def list_models(service: ServiceDep, project: Project) -> Page[ModelObject]:
    """The operator's local models, this project's linked folders, then its finished models, newest first."""
    local = _in_folders(service, project)
    finals = (
        select(Checkpoint)
        .filter_by(project=project, final=True)
        .where(Checkpoint.kind.in_(lookup.MODEL_KINDS))
        .order_by(Checkpoint.id.desc())
    )
    with service.db.read() as session:
        return Page(data=local + [_of_checkpoint(checkpoint) for checkpoint in session.scalars(finals)])


@router.get("/models/{name}")
def get_model(service: ServiceDep, project: Project, name: str) -> ModelObject:
    """One model of the list, or a checkpoint by its `ft:` name. Hugging Face ids are not looked up."""
    if local := next((model for model in _in_folders(service, project) if model.id == name), None):
        return local
    return _of_checkpoint(_named(service, project, name))


@router.delete("/models/{name}")
def delete_model(service: ServiceDep, project: Project, name: str) -> Deleted:
    """Delete the checkpoint behind an `ft:` name."""
    checkpoints.delete(service, project, _named(service, project, name).id)
    return Deleted(id=name, object="model")


def _named(service: Service, project: str, name: str) -> Checkpoint:
    with service.db.read() as session:
        if checkpoint := lookup.checkpoint_named(session, project, name):
            return checkpoint
    raise NotFoundError(f"This project has no fine-tuned model named {name!r}.", code="model_not_found")


def _in_folders(service: Service, project: str) -> list[ModelObject]:
    shared = folders.local_models(service.settings).values()
    linked = filter(folders.is_intact, folders.linked_models(service.settings, project).values())
    return [_of_folder(each, "system") for each in shared] + [_of_folder(each, project) for each in linked]


def _of_folder(folder: Path, owner: str) -> ModelObject:
    return ModelObject(id=folder.name, created=int(folder.stat().st_mtime), owned_by=owner)


def _of_checkpoint(checkpoint: Checkpoint) -> ModelObject:
    return ModelObject(
        id=checkpoint.name,
        created=int(checkpoint.created_at),
        owned_by=checkpoint.project,
        checkpoint_id=checkpoint.id,
    )
