"""Takes the checkpoints that the trainer has saved into storage, while training goes on."""

import logging
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from pathlib import Path

from sqlalchemy.orm import Session

from megatune_core.db.tables import File, Job, new_id
from megatune_core.jobs import checkpoints, curves, lifecycle
from megatune_core.jobs.leases import LeaseLostError
from megatune_core.jobs.lifecycle import Status
from megatune_core.processes.background import log_errors
from megatune_core.service import Service
from megatune_engine.reports import Message, Saved
from megatune_worker.recorder import LONGEST_OUTAGE_SECONDS, Recorder

log = logging.getLogger(__name__)

_CHECKPOINT_RETRY_SECONDS = 60


class Publisher:
    def __init__(self, service: Service, recorder: Recorder) -> None:
        self._service = service
        self._recorder = recorder
        self._background = ThreadPoolExecutor(max_workers=1, thread_name_prefix="publisher")
        self._submitted = 0

    def submit(self, saved: Saved) -> None:
        self._submitted += 1
        self._background.submit(copy_context().run, self._publish, saved, self._submitted)

    def wait(self) -> None:
        self._background.shutdown()

    def finish(self, final: Saved, folder: Path) -> None:
        """The final model, the results file and the job's success become true in one transaction."""
        key = checkpoints.key_for(self._recorder.lease, final)
        shutil.rmtree(final.folder / "state", ignore_errors=True)  # nothing resumes a finished job
        self._store(final.folder, key, is_final=True)
        self._recorder.write(lambda session, job: None)
        curves.write_csv(self._service.db, self._recorder.lease.job_id, table := folder / "results.csv")
        file_id, size = new_id("file-"), table.stat().st_size
        self._store(table, File.key_of(file_id), is_final=True)

        def succeed(session: Session, job: Job) -> None:
            checkpoints.publish(session, job, final, key)
            results = File(
                id=file_id,
                project=job.project,
                filename="step_metrics.csv",
                purpose="fine-tune-results",
                bytes=size,
                status="processed",
            )
            session.add(results)
            job.result_file_id = file_id
            lifecycle.move(session, job, Status.SUCCEEDED, f"The job has succeeded. Its model is {job.name}.")

        self._recorder.write(succeed)

    def _publish(self, saved: Saved, number: int) -> None:
        key = checkpoints.key_for(self._recorder.lease, saved)
        try:
            # When storage is slower than training, skip what would be deleted on arrival.
            if self._submitted - number < self._service.settings.keep_checkpoints:
                with suppress(LeaseLostError):
                    self._store(saved.folder, key, is_final=False)
                    self._recorder.write(lambda session, job: checkpoints.publish(session, job, saved, key))
        except Exception as error:
            log.exception("Could not publish step %d.", saved.step)
            self._recorder.add(Message(f"The checkpoint of step {saved.step} is lost. {error}", "warn"))
        shutil.rmtree(saved.folder, ignore_errors=True)
        with log_errors("pruning"):
            checkpoints.prune(self._service, self._recorder.lease.project, self._recorder.lease.job_id)

    def _store(self, source: Path, key: str, is_final: bool) -> None:
        """A checkpoint is retried briefly, as another will follow. The final model is retried for hours."""

        def on_progress(done: int, total: int) -> None:
            self._recorder.check()
            if is_final:
                self._recorder.set_progress("publishing", done, total)

        put = partial(self._service.storage.put, source, key, on_progress)
        seconds = LONGEST_OUTAGE_SECONDS if is_final else _CHECKPOINT_RETRY_SECONDS
        self._recorder.retry_storage(put, f"store {key}", seconds)
