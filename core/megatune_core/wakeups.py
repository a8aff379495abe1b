"""Celery messages that tell workers to look at the database now.

A message carries nothing and starts nothing by itself. Workers also look every few seconds, so one that is
lost, late or repeated costs only time. Each worker has its own queue, so none swallows another's message.
"""

import logging
import threading

from celery import Celery
from sqlalchemy import select

from megatune_core.db.database import Database
from megatune_core.db.tables import Worker
from megatune_core.jobs import workers
from megatune_core.settings import Settings

log = logging.getLogger(__name__)

WAKE_TASK = "megatune.wake"

_REDIS_TIMEOUTS = {"socket_timeout": 5, "socket_connect_timeout": 5, "health_check_interval": 10}


def celery_app(settings: Settings) -> Celery:
    app = Celery("megatune", broker=settings.broker, set_as_current=False, fixups=[])
    app.conf.update(
        broker_connection_max_retries=None,
        broker_connection_retry_on_startup=True,
        broker_transport_options=_REDIS_TIMEOUTS if settings.broker.startswith("redis") else {},
        task_ignore_result=True,
        task_publish_retry=False,
        worker_enable_remote_control=False,
    )
    return app


def queue_of(worker_id: str) -> str:
    return f"megatune.{worker_id}"


class Doorbell:
    """Sends from a thread of its own, so that a frozen broker never holds up a request."""

    def __init__(self, settings: Settings, db: Database) -> None:
        self._app = celery_app(settings)
        self._db = db
        self._pressed = threading.Event()
        threading.Thread(target=self._send_forever, name="doorbell", daemon=True).start()

    def ring(self) -> None:
        self._pressed.set()

    def _send_forever(self) -> None:
        while self._pressed.wait():
            self._pressed.clear()
            try:
                with self._db.read() as session:
                    worker_ids = session.scalars(select(Worker.id).where(workers.ALIVE)).all()
                for worker_id in worker_ids:
                    self._app.send_task(WAKE_TASK, queue=queue_of(worker_id))
            except Exception as error:  # each transport has its own, and the work is already committed
                log.warning("Could not wake the workers, which will find the work shortly: %s", error)
