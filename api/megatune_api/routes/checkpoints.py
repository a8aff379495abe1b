"""Checkpoints and their downloads."""

from fastapi import APIRouter, Request, Response

from megatune_api.dependencies import PagingDep, Project, ServiceDep
from megatune_api.downloads import BINARY, StoredFile, download, tar_of
from megatune_api.schemas.common import Deleted, Page
from megatune_api.schemas.progress import CheckpointFile, CheckpointObject, checkpoint_objects
from megatune_core.db.database import find, find_job
from megatune_core.db.tables import Checkpoint, Job
from megatune_core.errors import NotFoundError
from megatune_core.jobs.results import checkpoints

router = APIRouter(prefix="/v1/fine_tuning", tags=["Checkpoints"])


@router.get("/jobs/{job_id}/checkpoints")
def list_checkpoints(
    service: ServiceDep, project: Project, job_id: str, paging: PagingDep
) -> Page[CheckpointObject]:
    """A job's checkpoints, newest first. The one with `final` is the model that the job ended with."""
    with service.db.read() as session:
        shown = checkpoint_objects(session, find_job(session, project, job_id))
    shown = [each for each in shown if not paging.after or each.id < paging.after]
    return Page(data=shown[: paging.limit], has_more=len(shown) > paging.limit)


@router.get("/checkpoints/{checkpoint_id}")
def get_checkpoint(service: ServiceDep, project: Project, checkpoint_id: str) -> CheckpointObject:
    """One checkpoint of a job or of an export."""
    with service.db.read() as session:
        job = find(session, Job, project, find(session, Checkpoint, project, checkpoint_id).job_id)
        shown = {each.id: each for each in checkpoint_objects(session, job)}
    if checkpoint_id not in shown:
        raise NotFoundError(f"Checkpoint {checkpoint_id} has just been deleted.")
    return shown[checkpoint_id]


@router.delete("/checkpoints/{checkpoint_id}")
def delete_checkpoint(service: ServiceDep, project: Project, checkpoint_id: str) -> Deleted:
    """Delete a checkpoint and its files. It is a 409 while an unfinished job or an adapter needs it."""
    checkpoints.delete(service, project, checkpoint_id)
    return Deleted(id=checkpoint_id, object="fine_tuning.job.checkpoint")


@router.get("/checkpoints/{checkpoint_id}/files")
def list_checkpoint_files(service: ServiceDep, project: Project, checkpoint_id: str) -> Page[CheckpointFile]:
    """The name, size and SHA-256 of each of a checkpoint's files."""
    checkpoint = service.db.find(Checkpoint, project, checkpoint_id)
    return Page(data=[CheckpointFile(**file) for file in checkpoint.files])


@router.head("/checkpoints/{checkpoint_id}/files/{name:path}", include_in_schema=False)
@router.get("/checkpoints/{checkpoint_id}/files/{name:path}", response_class=Response, responses=BINARY)
def download_checkpoint_file(
    request: Request, service: ServiceDep, project: Project, checkpoint_id: str, name: str
) -> Response:
    """One file of a checkpoint. It takes a `Range` header."""
    checkpoint = service.db.find(Checkpoint, project, checkpoint_id)
    for file in checkpoint.files:  # the name picks from this list; it never reaches the storage
        if file["name"] == name:
            return download(request, service.storage, [_stored(checkpoint)[name]], name, file["sha256"])
    raise NotFoundError(f"Checkpoint {checkpoint.id} has no file {name!r}.")


@router.head("/checkpoints/{checkpoint_id}/archive", include_in_schema=False)
@router.get("/checkpoints/{checkpoint_id}/archive", response_class=Response, responses=BINARY)
def download_checkpoint(
    request: Request, service: ServiceDep, project: Project, checkpoint_id: str
) -> Response:
    """The whole checkpoint as one tar, with the model's files at its root. It takes a `Range` header."""
    checkpoint = service.db.find(Checkpoint, project, checkpoint_id)
    tar = tar_of(_stored(checkpoint), checkpoint.created_at)
    return download(request, service.storage, tar, f"{checkpoint.name.replace(':', '_')}.tar", checkpoint.id)


def _stored(checkpoint: Checkpoint) -> dict[str, StoredFile]:
    return {
        file["name"]: StoredFile(f"{checkpoint.key}/model/{file['name']}", file["bytes"])
        for file in checkpoint.files
    }
