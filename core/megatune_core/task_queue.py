"""The Celery app, and the messages that ask workers to run its tasks.

A message carries only the id of a row, and the task must claim that row in the database. So a message that
is lost, late or repeated costs only time.
"""

import logging
import threading
from collections.abc import Callable, Sequence
from functools import partial
from queue import SimpleQueue

from celery import Celery

from megatune_core.settings import Settings

log = logging.getLogger(__name__)

JOB_TASK = "megatune.run_job"
INFERENCE_TASK = "megatune.run_inference"
JOB_QUEUE = "megatune.jobs"  # all workers share it; each also has a queue named by its id, for inference

_REDIS_TIMEOUTS = {"socket_timeout": 5, "socket_connect_timeout": 5, "health_check_interval": 10}


def celery_app(settings: Settings) -> Celery:
    is_redis = settings.broker.startswith("redis")
    app = Celery("megatune", broker=settings.broker, set_as_current=False, fixups=[])
    app.conf.update(
        broker_channel_error_retry=True,
        broker_connection_max_retries=None,
        broker_connection_retry_on_startup=True,
        broker_transport_options=_REDIS_TIMEOUTS if is_redis else {},
        task_acks_late=False,  # or a long job would be delivered again at every visibility timeout
        task_ignore_result=True,
        task_publish_retry=False,
        worker_disable_prefetch=is_redis,  # a busy worker leaves messages for the others
        worker_enable_prefetch_count_reduction=False,
        worker_prefetch_multiplier=1,
    )
    return app


class TaskQueue:
    """Publishes from a thread of its own, so that a frozen broker never holds up a request."""

    def __init__(self, settings: Settings) -> None:
        self._app = celery_app(settings)
        self._unsent: SimpleQueue[Callable[[], object]] = SimpleQueue()
        threading.Thread(target=self._publish_forever, name="task queue", daemon=True).start()

    def send(self, row_id: str, task: str = JOB_TASK, queue: str = JOB_QUEUE) -> None:
        """Call this after the row is committed. The row's id is also the task's."""
        self._unsent.put(partial(self._app.send_task, task, [row_id], task_id=row_id, queue=queue))

    def resend_if_empty(self, job_ids: Sequence[str]) -> None:
        """Replace lost messages. A queue that is not empty may still hold the originals, and copies would pile up."""

        def resend() -> None:
            with self._app.connection_or_acquire() as connection:
                if connection.default_channel.queue_declare(JOB_QUEUE).message_count == 0:
                    for job_id in job_ids:
                        self.send(job_id)

        self._unsent.put(resend)

    def _publish_forever(self) -> None:
        while True:
            publish = self._unsent.get()
            try:
                publish()
            except Exception as error:  # each transport has its own
                log.warning("The broker is out of reach, so workers will poll the database: %s", error)
                self._unsent = SimpleQueue()  # drop the rest: each would take as long to fail
