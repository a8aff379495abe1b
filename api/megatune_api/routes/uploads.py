"""`/v1/uploads`"""

import time

from fastapi import APIRouter, UploadFile

from megatune_api.dependencies import Project, ServiceDep
from megatune_api.forms import SmallFormRoute, chunks_of
from megatune_api.lanes import CompletionTurn, FileTurn
from megatune_api.schemas.files import CompletionOfUpload, FileObject, PartObject, UploadObject, UploadRequest
from megatune_core.data import uploads
from megatune_core.db.tables import File
from megatune_core.storage.scratch import write_file

router = APIRouter(prefix="/v1/uploads", tags=["Files"], route_class=SmallFormRoute)


@router.post("")
def create_upload(service: ServiceDep, project: Project, body: UploadRequest) -> UploadObject:
    """Begin a file that will come in parts. The upload expires after an hour with no new part."""
    lifetime = body.expires_after.seconds if body.expires_after else None
    upload = uploads.begin(service, project, body.filename, body.bytes, lifetime, body.encoding)
    return UploadObject.model_validate(upload)


@router.post("/{upload_id}/parts")
def add_upload_part(service: ServiceDep, requester: FileTurn, upload_id: str, data: UploadFile) -> PartObject:
    """Add one part. Parts may be sent in any order, and at the same time."""
    with service.scratch() as folder:
        write_file(path := folder / "part", chunks_of(data), data.size or 0, "this upload")
        part_id = uploads.add_part(service, requester.project, upload_id, path)
    return PartObject(id=part_id, created_at=int(time.time()), upload_id=upload_id)


@router.post("/{upload_id}/complete")
def complete_upload(
    service: ServiceDep, requester: CompletionTurn, upload_id: str, body: CompletionOfUpload
) -> UploadObject:
    """Join the parts, in the order given, into a file."""
    upload = uploads.complete(service, requester, upload_id, body.part_ids, body.md5)
    shown = UploadObject.model_validate(upload)
    if upload.file_id:
        shown.file = FileObject.model_validate(service.db.find(File, requester.project, upload.file_id))
    return shown


@router.post("/{upload_id}/cancel")
def cancel_upload(service: ServiceDep, project: Project, upload_id: str) -> UploadObject:
    """Give up an upload, and delete its parts."""
    return UploadObject.model_validate(uploads.cancel(service, project, upload_id))
