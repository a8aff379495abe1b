"""Taking in and deleting the files that users upload."""

import hashlib
import time
from collections.abc import Iterable, Iterator

from sqlalchemy import update

from megatune_core.db.database import find
from megatune_core.db.tables import File, Job, Kind, new_id
from megatune_core.jobs.checks import validation
from megatune_core.jobs.results.dependents import require_unneeded
from megatune_core.processes.forks import Requester
from megatune_core.service import Service
from megatune_core.storage.scratch import write_file


def store(
    service: Service,
    requester: Requester,
    chunks: Iterable[bytes],
    size: int,
    filename: str,
    lifetime: int | None,
    encoding: str | None,
) -> File:
    """Put `chunks` into storage, hashing them on the way. Returns the file's row, for the caller to commit."""
    digest = hashlib.sha256()

    def hashed() -> Iterator[bytes]:
        for chunk in chunks:
            digest.update(chunk)
            yield chunk

    with service.scratch() as folder:
        write_file(path := folder / "upload", hashed(), size, "this upload")
        file = File(
            id=new_id("file-"),
            project=requester.project,
            created_at=time.time(),
            filename=filename,
            encoding=encoding,
            purpose="fine-tune",
            bytes=path.stat().st_size,
            sha256=digest.hexdigest(),
            status="uploaded",
            expires_at=time.time() + lifetime if lifetime else None,
        )
        validation.check_file_if_quick(service, requester, file, path)
        service.storage.put(path, file.key, requester.check)
    return file


def keep(service: Service, project: str, file_id: str) -> File:
    """Cancel the file's expiry."""
    with service.db.write(lock=project) as session:
        file = find(session, File, project, file_id)
        file.expires_at = None
    return file


def delete(service: Service, project: str, file_id: str) -> None:
    with service.db.write(lock=project, frees_space=True) as session:
        file = find(session, File, project, file_id)
        require_unneeded(session, [file.id], file.id)
        session.delete(file)
        if file.purpose != "fine-tune":
            evaluations = update(Job).filter_by(project=project, kind=Kind.EVALUATION, result_file_id=file_id)
            session.execute(evaluations.values(result_file_id=None))
    service.storage.delete(file.key)
