"""`/v1/files`"""

from dataclasses import asdict
from typing import Annotated, Literal

from fastapi import APIRouter, Form, Query, Request, Response, UploadFile
from sqlalchemy import select

from megatune_api.dependencies import After, Limit, Project, ServiceDep
from megatune_api.downloads import BINARY, StoredFile, download
from megatune_api.forms import SmallFormRoute, chunks_of
from megatune_api.lanes import LIST_TURN, FieldsTurn, FileTurn
from megatune_api.schemas.common import Deleted, Page, page_of
from megatune_api.schemas.files import LONGEST_FILENAME, Encoding, FileFields, FileObject, Lifetime, Sha256
from megatune_core.data import fields, files
from megatune_core.db.columns import storable
from megatune_core.db.tables import File
from megatune_core.errors import InvalidRequestError, TooLargeError
from megatune_engine.catalog import DEFAULT_METHOD
from megatune_engine.spec import Method

router = APIRouter(prefix="/v1/files", tags=["Files"], route_class=SmallFormRoute)


@router.post("")
def create_file(
    service: ServiceDep,
    requester: FileTurn,
    file: UploadFile,
    purpose: Annotated[Literal["fine-tune"], Form()],
    lifetime: Annotated[Lifetime | None, Form(alias="expires_after[seconds]")] = None,
    encoding: Annotated[Encoding | None, Form()] = None,
) -> FileObject:
    """Upload training data. Its syntax is checked now, and its layout when a job or a preview names it."""
    filename = storable(file.filename or "upload")  # no middleware checks a form's text
    if len(filename) > LONGEST_FILENAME:
        raise InvalidRequestError(
            f"A file's name may have at most {LONGEST_FILENAME} characters.", param="file"
        )
    if (file.size or 0) > service.settings.max_upload_bytes:
        raise TooLargeError(f"A file may have at most {service.settings.max_upload_bytes} bytes.")
    row = files.store(service, requester, chunks_of(file), file.size or 0, filename, lifetime, encoding)
    with service.db.write() as session:
        session.add(row)
    return FileObject.model_validate(row)


@router.get("", dependencies=[LIST_TURN])
def list_files(
    service: ServiceDep,
    project: Project,
    after: After = None,
    limit: Limit = 10_000,
    order: Literal["asc", "desc"] = "desc",
    purpose: str | None = None,
    sha256: Annotated[Sha256 | None, Query(description="Only files whose content has this SHA-256.")] = None,
) -> Page[FileObject]:
    """The project's uploads and result files, newest first by default."""
    query = select(File).filter_by(project=project).order_by(File.id if order == "asc" else File.id.desc())
    if after:
        query = query.where(File.id > after if order == "asc" else File.id < after)
    if purpose:
        query = query.filter_by(purpose=purpose)
    if sha256:
        query = query.filter_by(sha256=sha256.lower())
    with service.db.read() as session:
        return page_of(session.scalars(query.limit(limit + 1)).all(), limit, FileObject.model_validate)


@router.get("/{file_id}")
def get_file(service: ServiceDep, project: Project, file_id: str) -> FileObject:
    """A file's details. Its `status` is `uploaded` until its syntax has been checked."""
    return FileObject.model_validate(service.db.find(File, project, file_id))


@router.get("/{file_id}/fields")
def get_file_fields(
    service: ServiceDep, requester: FieldsTurn, file_id: str, method: Method = DEFAULT_METHOD
) -> FileFields:
    """The fields of the file's first rows, and the part that each plays in a job of that method."""
    return FileFields.model_validate(storable(asdict(fields.of_file(service, requester, file_id, method))))


@router.post("/{file_id}/keep")
def keep_file(service: ServiceDep, project: Project, file_id: str) -> FileObject:
    """Remove a file's expiry, so that it stays until it is deleted."""
    return FileObject.model_validate(files.keep(service, project, file_id))


@router.head("/{file_id}/content", include_in_schema=False)
@router.get("/{file_id}/content", response_class=Response, responses=BINARY)
def download_file(request: Request, service: ServiceDep, project: Project, file_id: str) -> Response:
    """A file's bytes, as they were uploaded. It takes a `Range` header."""
    file = service.db.find(File, project, file_id)
    return download(request, service.storage, [StoredFile(file.key, file.bytes)], file.filename, file.id)


@router.delete("/{file_id}")
def delete_file(service: ServiceDep, project: Project, file_id: str) -> Deleted:
    """Delete a file. It is a 409 while an unfinished job or evaluation needs it."""
    files.delete(service, project, file_id)
    return Deleted(id=file_id, object="file")
