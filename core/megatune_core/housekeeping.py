"""Chores that the API does in the background. Any number of processes may do them at once."""

import threading
import time
from contextlib import suppress

from sqlalchemy import delete, select

from megatune_core.data import files
from megatune_core.db.tables import File, Upload
from megatune_core.errors import ConflictError, NotFoundError
from megatune_core.jobs import inferences, leases, validation, workers
from megatune_core.processes.background import repeat
from megatune_core.service import Service
from megatune_core.storage import scratch

_UPLOADS_REMEMBERED_SECONDS = 24 * 3600


def start(service: Service, stop: threading.Event) -> None:
    """Each chore has a thread, as checking a large file must not delay the reaper."""
    repeat("validation", lambda: _validate(service), 1, stop)
    repeat("reaper", lambda: reap(service), min(5, service.settings.lease_seconds / 4), stop)
    repeat("expiry", lambda: expire(service), 60, stop)


def reap(service: Service) -> None:
    if leases.reap(service.db):
        service.doorbell.ring()


def expire(service: Service) -> None:
    now = time.time()
    with service.db.write() as session:
        workers.forget_the_dead(session)
        inferences.forget_the_unwanted(session)
        session.execute(
            delete(Upload).where(
                Upload.expires_at < now - _UPLOADS_REMEMBERED_SECONDS, Upload.status != "pending"
            )
        )
        idle = select(Upload).where(Upload.status == "pending", Upload.expires_at < now)
        uploads = session.scalars(idle.with_for_update(skip_locked=True)).all()
        for upload in uploads:
            upload.status = "expired"
        old_files = session.scalars(select(File).where(File.expires_at < now)).all()
    service.storage.delete(*(upload.key for upload in uploads))
    for file in old_files:
        with suppress(ConflictError, NotFoundError):  # it stays for as long as a job needs it
            files.delete(service, file.project, file.id)
    scratch.remove_abandoned(service.settings.scratch_dir)


def _validate(service: Service) -> None:
    while validation.check_next_file(service) or validation.check_next_job(service):
        pass
