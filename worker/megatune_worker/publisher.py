"""Takes the checkpoints that the trainer has saved into storage, while training goes on.

Invariant: a checkpoint leaves the outbox only when it is published, or when there is a newer one.
"""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from multiprocessing.synchronize import Event

from sqlalchemy.orm import Session

from megatune_core.db.tables import File, Job, new_id
from megatune_core.jobs import checkpoints, curves, lifecycle
from megatune_core.jobs.lifecycle import Status
from megatune_core.jobs.outbox import Manifest, Outbox
from megatune_core.processes.background import log_errors
from megatune_core.service import Service
from megatune_engine.reports import Message, Metrics, Saved
from megatune_engine.system.wording import gigabytes
from megatune_worker.recorder import Recorder
from megatune_worker.waiting import keep_trying


class LeftInOutboxError(Exception):
    """The worker is shutting down, and the storage has not taken the newest checkpoint."""


class _SupersededError(Exception):
    pass


class Publisher:
    def __init__(self, service: Service, recorder: Recorder, outbox: Outbox, stopping: Event) -> None:
        self._service = service
        self._recorder = recorder
        self._outbox = outbox
        self._stopping = stopping
        self._background = ThreadPoolExecutor(max_workers=1, thread_name_prefix="publisher")
        self._submitted: list[Future[None]] = []
        self._count = 0
        self._is_awaited = False  # if so, nothing trains, and the job's progress is this object's to report

    def publish_adopted(self) -> bool:
        """Publish what the last attempt left in the outbox. Returns whether that has finished the job."""
        manifests = self._outbox.adopted()
        for manifest in manifests:
            with self._service.db.read() as session:
                step = session.get_one(Job, job_id := self._recorder.lease.job_id).step
                is_published = checkpoints.is_published(session, job_id, manifest.saved)
            if is_published:
                manifest.discard()
                continue
            for report in manifest.unwritten:
                if not isinstance(report, Metrics) or report.step >= step:
                    self._recorder.add(report)
            self._recorder.add(
                Message(f"Found {_describe(manifest.saved)}, which the last attempt had saved.")
            )
            self._recorder.flush()
            self._enqueue(manifest)
        self.wait()
        return any(manifest.saved.final for manifest in manifests)

    def submit(self, saved: Saved) -> None:
        """Publishing the final one makes the job succeed."""
        self._enqueue(self._outbox.add(saved, self._recorder.unwritten()))

    def wait(self) -> None:
        """Until the newest checkpoint is published, however long that takes."""
        self._is_awaited = True
        submitted, self._submitted = self._submitted, []
        errors = [future.exception() for future in submitted]
        self._is_awaited = False
        if errors and errors[-1]:
            raise errors[-1]

    def close(self) -> None:
        self._background.shutdown()

    def _enqueue(self, manifest: Manifest) -> None:
        self._count += 1
        self._submitted.append(
            self._background.submit(copy_context().run, self._publish, manifest, self._count)
        )

    def _publish(self, manifest: Manifest, number: int) -> None:
        saved, lease = manifest.saved, self._recorder.lease
        key = checkpoints.key_for(lease, saved)

        def store() -> None:
            manifest.write()
            self._service.storage.put(saved.folder, key, self._on_progress)

        try:
            # When storage is slower than training, skip what would be deleted on arrival.
            if self._count - number < self._service.settings.keep_checkpoints:
                self._keep_trying(store, manifest, number)
                if saved.final:
                    self._finish(manifest, key, number)
                else:
                    self._recorder.write(lambda session, job: checkpoints.publish(session, job, saved, key))
        except _SupersededError:
            text = f"The checkpoint of step {saved.step} is skipped: it could not be stored, and there is a newer one."
            self._recorder.add(Message(text, "warn"))
        manifest.discard()
        with log_errors("pruning"):
            checkpoints.prune(self._service, lease.project, lease.job_id)

    def _finish(self, manifest: Manifest, key: str, number: int) -> None:
        """The final model, the results file and the job's success become true in one transaction."""
        table, file_id = self._outbox.folder / "results.csv", new_id("file-")

        def store_results() -> None:
            curves.write_csv(self._service.db, self._recorder.lease.job_id, table)
            self._service.storage.put(table, File.key_of(file_id))

        def succeed(session: Session, job: Job) -> None:
            checkpoints.publish(session, job, manifest.saved, key)
            results = File(
                id=file_id,
                project=job.project,
                filename="step_metrics.csv",
                purpose="fine-tune-results",
                bytes=table.stat().st_size,
                status="processed",
            )
            session.add(results)
            job.result_file_id = file_id
            lifecycle.move(session, job, Status.SUCCEEDED, f"The job has succeeded. Its model is {job.name}.")

        self._recorder.flush()
        self._keep_trying(store_results, manifest, number)
        self._recorder.write(succeed)

    def _keep_trying(self, action: Callable[[], None], manifest: Manifest, number: int) -> None:
        def on_failure(phase: str) -> None:
            if number < self._count:
                raise _SupersededError
            if self._is_awaited:
                self._recorder.set_progress(phase, 0, None)
                if self._stopping.is_set() and manifest.path.exists():
                    raise LeftInOutboxError(_describe(manifest.saved))

        size = sum(file.stat().st_size for file in manifest.saved.folder.rglob("*") if file.is_file())
        what = f"{_describe(manifest.saved)} ({gigabytes(size, rounded_up=True)})"
        keep_trying(action, f"store {what}, which is safe on the worker's disk", self._recorder, on_failure)

    def _on_progress(self, done: int, total: int) -> None:
        self._recorder.check()
        if self._is_awaited:
            self._recorder.set_progress("publishing", done, total)


def _describe(saved: Saved) -> str:
    return "the final model" if saved.final else f"the checkpoint of step {saved.step}"
