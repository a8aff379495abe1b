"""The Celery tasks. They run one at a time, in the worker's single pool process."""

import signal
import threading
import time
from dataclasses import dataclass
from multiprocessing.synchronize import Event

from celery import Celery, signals

from megatune_core.jobs.results import outbox
from megatune_core.jobs.scheduling import leases
from megatune_core.processes.background import log_errors, repeat
from megatune_core.processes.logs import log_context
from megatune_core.service import Service
from megatune_core.settings import Settings
from megatune_core.storage import scratch
from megatune_core.task_queue import INFERENCE_TASK, JOB_TASK
from megatune_worker.attempt import Attempt
from megatune_worker.inference_runner import InferenceRunner

_KEEP_LOADED_SECONDS = 300


@dataclass(eq=False)
class Tasks:
    settings: Settings
    worker_id: str
    device: str
    trainer: str
    stopping: Event

    def register(self, app: Celery) -> None:
        app.task(name=JOB_TASK, shared=False)(self.run_job)
        app.task(name=INFERENCE_TASK, shared=False)(self.run_inference)
        signals.worker_process_init.connect(self._on_process_start, weak=False)
        signals.worker_process_shutdown.connect(lambda **_: self._inference.unload(), weak=False)
        signals.task_prerun.connect(_ignore_sigterm)

    @log_errors("job")
    def run_job(self, job_id: str) -> None:
        """Claim the job's lease, and supervise its training process to the end."""
        db, seconds = self._service.db, self.settings.lease_seconds
        held = outbox.held_jobs(self.settings)
        if not self.stopping.is_set() and (lease := leases.claim(db, job_id, self.worker_id, seconds, held)):
            with log_context(job_id=job_id):
                attempt = Attempt(self._service, lease, self.stopping)
                attempt.run(self.trainer, self.device, make_room=self._free_resources)
        else:
            time.sleep(0.2)  # or a message that no worker claims would go round without pause
        # A job that is still queued needs a new message. If no worker could take it now, the reaper sends it later.
        if leases.can_start_now(db, job_id):
            self._service.queue.send(job_id)

    @log_errors("inference")
    def run_inference(self, inference_id: str) -> None:
        """Each message stands for one request. Which is answered first is the runner's choice."""
        if not self.stopping.is_set():
            self._inference.answer_next()

    def _on_process_start(self, **_: object) -> None:
        """Connections and threads do not survive a fork, so the pool process makes its own."""
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # Celery has just undone `nohup`
        self._service = Service(self.settings)
        self._inference = InferenceRunner(self._service, self.worker_id, self.device, self.stopping)
        repeat("cleanup", lambda: self._free_resources(_KEEP_LOADED_SECONDS), 5, threading.Event())

    def _free_resources(self, idle_seconds: float = 0) -> None:
        self._inference.unload(idle_seconds)
        scratch.remove_abandoned(self.settings.scratch_dir)
        with log_errors("outbox"):
            outbox.remove_stale(self._service)


def _ignore_sigterm(**_: object) -> None:
    """One sent to the whole process group must not cut a checkpoint short. The pool undoes an earlier handler."""
    signal.signal(signal.SIGTERM, lambda number, frame: None)
