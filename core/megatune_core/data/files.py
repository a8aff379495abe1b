"""Taking in and deleting the files that users upload."""

import time
from pathlib import Path

from megatune_core.db.database import find
from megatune_core.db.tables import File, new_id
from megatune_core.jobs import validation
from megatune_core.jobs.dependents import require_unneeded
from megatune_core.processes.forks import Requester
from megatune_core.service import Service


def store(
    service: Service,
    requester: Requester,
    path: Path,
    filename: str,
    lifetime: int | None,
    encoding: str | None,
) -> File:
    """Put `path` into storage. Returns its row, for the caller to commit."""
    file = File(
        id=new_id("file-"),
        project=requester.project,
        created_at=time.time(),
        filename=filename,
        encoding=encoding,
        purpose="fine-tune",
        bytes=path.stat().st_size,
        status="uploaded",
        expires_at=time.time() + lifetime if lifetime else None,
    )
    validation.check_file_if_quick(service, requester, file, path)
    service.storage.put(path, file.key, requester.check)
    return file


def delete(service: Service, project: str, file_id: str) -> None:
    with service.db.write(lock=project, frees_space=True) as session:
        file = find(session, File, project, file_id)
        require_unneeded(session, [file.id], file.id)
        session.delete(file)
    service.storage.delete(file.key)
