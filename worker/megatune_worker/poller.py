"""Starts the tasks whose messages have not arrived, as when the broker is down or was restarted empty.

They go through the same one-slot pool as a message's task. So two never share the GPU, and
`celery inspect active` lists them.
"""

from celery.worker import WorkController, state
from celery.worker.request import Request
from kombu import Message, serialization

from megatune_core.jobs.results import outbox
from megatune_core.jobs.scheduling import inferences, leases, workers
from megatune_core.service import Service
from megatune_core.task_queue import INFERENCE_TASK, JOB_TASK


def run_waiting_task(service: Service, worker_id: str, celery_worker: WorkController) -> None:
    with service.db.read() as session:
        if worker_id not in workers.idle_ids(session):
            return
        if row_id := leases.next_job_id(session, worker_id, outbox.held_jobs(service.settings)):
            task = JOB_TASK
        elif row_id := next(iter(inferences.next_by_project(session, worker_id).values()), None):
            task = INFERENCE_TASK
        else:
            return

    headers, _, body, _ = celery_worker.app.amqp.as_task_v2(row_id, task, [row_id])
    content_type, encoding, data = serialization.dumps(body, "json")
    message = Message(data, headers=headers, content_type=content_type, content_encoding=encoding)
    request = Request(message, app=celery_worker.app, hostname=celery_worker.hostname)
    state.revoked.discard(row_id)  # only the database can cancel a job
    state.task_reserved(request)
    if result := request.execute_using_pool(celery_worker.pool):
        result.wait()
