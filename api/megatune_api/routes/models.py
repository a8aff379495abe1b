"""`/v1/models`"""

from pathlib import Path
from typing import Literal

from fastapi import APIRouter
from sqlalchemy import select

from megatune_api.dependencies import Project, ServiceDep
from megatune_api.schemas.common import Deleted, Page, ResponseModel
from megatune_core.db.tables import Checkpoint
from megatune_core.errors import NotFoundError
from megatune_core.jobs import checkpoints
from megatune_core.models import lookup
from megatune_core.service import Service

router = APIRouter(prefix="/v1/models", tags=["Models"])


class ModelObject(ResponseModel):
    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str
    checkpoint_id: str | None = None


@router.get("")
def list_models(service: ServiceDep, project: Project) -> Page[ModelObject]:
    """The operator's local models, then this project's finished ones, newest first."""
    local = [_of_folder(folder) for folder in lookup.local_models(service.settings).values()]
    finals = select(Checkpoint).filter_by(project=project, final=True).order_by(Checkpoint.id.desc())
    with service.db.read() as session:
        return Page(data=local + [_of_checkpoint(checkpoint) for checkpoint in session.scalars(finals)])


@router.get("/{name}")
def get_model(service: ServiceDep, project: Project, name: str) -> ModelObject:
    """`name` may also be that of a checkpoint."""
    if folder := lookup.local_models(service.settings).get(name):
        return _of_folder(folder)
    return _of_checkpoint(_named(service, project, name))


@router.delete("/{name}")
def delete_model(service: ServiceDep, project: Project, name: str) -> Deleted:
    """Delete the checkpoint behind an `ft:` name."""
    checkpoints.delete(service, project, _named(service, project, name).id)
    return Deleted(id=name, object="model")


def _named(service: Service, project: str, name: str) -> Checkpoint:
    with service.db.read() as session:
        if checkpoint := lookup.checkpoint_named(session, project, name):
            return checkpoint
    raise NotFoundError(f"This project has no fine-tuned model named {name!r}.", code="model_not_found")


def _of_folder(folder: Path) -> ModelObject:
    return ModelObject(id=folder.name, created=int(folder.stat().st_mtime), owned_by="system")


def _of_checkpoint(checkpoint: Checkpoint) -> ModelObject:
    return ModelObject(
        id=checkpoint.name,
        created=int(checkpoint.created_at),
        owned_by=checkpoint.project,
        checkpoint_id=checkpoint.id,
    )
