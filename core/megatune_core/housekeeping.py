"""The API's periodic background work. Any number of processes may do it at once."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from sqlalchemy import Select, delete, select

from megatune_core.data import files
from megatune_core.db.tables import File, Job, Upload
from megatune_core.errors import ConflictError, NotFoundError
from megatune_core.integrations.senders import Senders
from megatune_core.integrations.webhooks import deliveries, endpoints
from megatune_core.jobs.checks import validation
from megatune_core.jobs.results import outbox, space
from megatune_core.jobs.scheduling import inferences, leases, workers
from megatune_core.jobs.scheduling.lifecycle import Status
from megatune_core.processes.background import repeat
from megatune_core.processes.round_robin import RoundRobin
from megatune_core.service import Service
from megatune_core.storage import scratch

_Check = Callable[[Service, threading.Event, str, str], None]

_CHECKS_AT_ONCE = 3
_UPLOADS_REMEMBERED_SECONDS = 24 * 3600


def start(service: Service, stop: threading.Event) -> Senders:
    """Start each task on a thread of its own, so that none delays another. After `stop`, call the result's `drain`."""
    _start_checks(service, stop, "file checks", validation.UNCHECKED_FILES, validation.check_file)
    _start_checks(service, stop, "job checks", validation.UNCHECKED_JOBS, validation.check_job)
    repeat("disk space", lambda: _keep_space(service), 5, stop)
    repeat("reaper", lambda: reap(service), service.settings.heartbeat_seconds, stop)
    repeat("sizes", lambda: space.measure_older_states(service), 3600, stop)
    repeat("expiry", lambda: expire(service), 60, stop)
    return Senders(service, stop)


def reap(service: Service) -> None:
    """Requeue the jobs of dead workers, and replace the messages that the broker has lost."""
    leases.reap(service.db)
    with service.db.read() as session:
        due = select(Job.id).where(Job.status == Status.QUEUED, Job.is_due())
        waiting = session.scalars(due.order_by(*leases.QUEUE_ORDER)).all()
    if waiting:
        service.queue.resend_if_empty(waiting)


def expire(service: Service) -> None:
    """Remove what has outlived its time: dead workers, old requests and deliveries, idle uploads and expired files."""
    now = time.time()
    with service.db.write() as session:
        workers.remove_dead(session)
        inferences.remove_expired(session)
        deliveries.remove_old(session)
        endpoints.forget_old_secrets(session)
        is_old = Upload.expires_at < now - _UPLOADS_REMEMBERED_SECONDS
        session.execute(delete(Upload).where(is_old, Upload.status != "pending"))
        idle = select(Upload).where(Upload.status == "pending", Upload.expires_at < now)
        uploads = session.scalars(idle.with_for_update(skip_locked=True)).all()
        for upload in uploads:
            upload.status = "expired"
        old_files = session.scalars(select(File).where(File.expires_at < now)).all()
    service.storage.delete(*(upload.key for upload in uploads))
    for file in old_files:
        with suppress(ConflictError, NotFoundError):  # it stays for as long as a job needs it
            files.delete(service, file.project, file.id)


def _keep_space(service: Service) -> None:
    service.db.reserve.fill()
    outbox.remove_stale(service)
    scratch.remove_abandoned(service.settings.scratch_dir)


def _start_checks(
    service: Service, stop: threading.Event, name: str, waiting: Select[str, str], check: _Check
) -> None:
    def next_by_project() -> dict[str, str]:
        with service.db.read() as session:
            return {} if stop.is_set() else dict(session.execute(waiting).all())

    checks = RoundRobin(name, _CHECKS_AT_ONCE, next_by_project, partial(check, service, stop))
    repeat(name, checks.start_next, 1, stop)
