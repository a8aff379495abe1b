"""A large file that arrives in parts."""

import hashlib
import time
from collections.abc import Iterator
from pathlib import Path

from megatune_core.data import files
from megatune_core.db.database import find
from megatune_core.db.tables import Upload, new_id
from megatune_core.errors import InvalidRequestError, ServiceError, TooLargeError
from megatune_core.processes.forks import Requester
from megatune_core.service import Service
from megatune_core.storage.scratch import require_space

_IDLE_SECONDS = 3600
_MOST_PARTS = 10_000


def begin(
    service: Service, project: str, filename: str, size: int, file_lifetime: int | None, encoding: str | None
) -> Upload:
    if size > service.settings.max_upload_bytes:
        raise TooLargeError(
            f"A file may have at most {service.settings.max_upload_bytes} bytes.", param="bytes"
        )
    require_space(service.settings.scratch_dir, 2 * size, "this upload's parts and the file that they make")
    upload = Upload(
        id=new_id("upload_"),
        project=project,
        filename=filename,
        bytes=size,
        status="pending",
        expires_at=time.time() + _IDLE_SECONDS,
        file_lifetime=file_lifetime,
        encoding=encoding,
    )
    with service.db.write() as session:
        session.add(upload)
    return upload


def add_part(service: Service, project: str, upload_id: str, path: Path) -> str:
    part_id, size = new_id("part_"), path.stat().st_size
    upload = _pending(service.db.find(Upload, project, upload_id))
    # Twice the size leaves room for parts that were sent again after a lost reply.
    if sum(upload.parts.values()) + size > 2 * upload.bytes or len(upload.parts) >= _MOST_PARTS:
        raise TooLargeError(f"The parts are too many, or too large for the {upload.bytes} bytes announced.")
    try:
        service.storage.put(path, f"{upload.key}/{part_id}")
        with service.db.write() as session:
            upload = _pending(find(session, Upload, project, upload_id, lock=True))
            upload.parts = {**upload.parts, part_id: size}
            upload.expires_at = time.time() + _IDLE_SECONDS
    except (OSError, ServiceError):
        if (upload := service.db.find(Upload, project, upload_id)).status != "pending":
            service.storage.delete(upload.key)  # it ended while this part was on its way
        _pending(upload)
        raise
    return part_id


def complete(
    service: Service, requester: Requester, upload_id: str, part_ids: list[str], md5: str | None
) -> Upload:
    """A request that is repeated, even while the first is still at work, gets the same file."""
    project = requester.project

    def require_pending() -> Upload:
        return _pending(service.db.find(Upload, project, upload_id))

    requester = requester.also(require_pending)
    try:
        upload = require_pending()
        _require_whole(upload, part_ids)
        chunks = _joined(service, requester, upload, part_ids, md5)
        file = files.store(
            service, requester, chunks, upload.bytes, upload.filename, upload.file_lifetime, upload.encoding
        )
    except (OSError, ServiceError):  # the parts are deleted when the upload is completed or cancelled
        if (upload := service.db.find(Upload, project, upload_id)).status == "completed":
            return upload
        _pending(upload)
        raise
    with service.db.write() as session:
        upload = find(session, Upload, project, upload_id, lock=True)
        if upload.status == "pending":
            upload.status, upload.file_id = "completed", file.id
            session.add(file)
    service.storage.delete(upload.key if upload.file_id == file.id else file.key)
    return upload if upload.status == "completed" else _pending(upload)


def cancel(service: Service, project: str, upload_id: str) -> Upload:
    with service.db.write(frees_space=True) as session:
        upload = find(session, Upload, project, upload_id, lock=True)
        if upload.status != "cancelled":
            _pending(upload).status = "cancelled"
    service.storage.delete(upload.key)
    return upload


def _pending(upload: Upload) -> Upload:
    if upload.status != "pending":
        raise InvalidRequestError(f"Upload {upload.id} is {upload.status}.", code="invalid_status")
    return upload


def _require_whole(upload: Upload, part_ids: list[str]) -> None:
    if unknown := [part_id for part_id in part_ids if part_id not in upload.parts]:
        raise InvalidRequestError(f"{unknown[0]!r} is not a part of this upload.", param="part_ids")
    if (size := sum(upload.parts[part_id] for part_id in part_ids)) != upload.bytes:
        raise InvalidRequestError(
            f"The parts have {size} bytes, not the {upload.bytes} announced.", param="part_ids"
        )


def _joined(
    service: Service, requester: Requester, upload: Upload, part_ids: list[str], md5: str | None
) -> Iterator[bytes]:
    """Raises after the last chunk if the sum is not `md5`."""
    digest = hashlib.md5(usedforsecurity=False)
    for part_id in part_ids:
        for chunk in service.storage.read(f"{upload.key}/{part_id}", 0, upload.parts[part_id]):
            requester.check()
            digest.update(chunk)
            yield chunk
    if md5 is not None and md5.lower() != digest.hexdigest():
        raise InvalidRequestError(f"The parts have the MD5 {digest.hexdigest()}, not {md5}.", param="md5")
