"""Takes the checkpoints that the trainer has saved into storage, while training goes on.

Invariant: a checkpoint leaves the outbox only when it is published, or when a newer one replaces it. The best
checkpoint is never replaced. A resumable one is replaced only by one that is resumable or final.
"""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from multiprocessing.synchronize import Event
from typing import Literal

from megatune_core.db.tables import Job
from megatune_core.jobs.results import checkpoints
from megatune_core.jobs.results.outbox import Manifest, Outbox
from megatune_core.processes.background import log_errors
from megatune_core.service import Service
from megatune_engine.ranking import merit
from megatune_engine.reports import Message, Metrics, Saved
from megatune_engine.system.wording import gigabytes
from megatune_worker.endings import ending_of
from megatune_worker.recorder import Recorder
from megatune_worker.waiting import keep_trying


class LeftInOutboxError(Exception):
    """The worker is shutting down, and the storage has not taken the newest checkpoint."""


class _SupersededError(Exception):
    """A newer checkpoint has replaced the one that could not be stored."""


class Publisher:
    def __init__(self, service: Service, recorder: Recorder, outbox: Outbox, stopping: Event) -> None:
        self._service = service
        self._recorder = recorder
        self._outbox = outbox
        self._stopping = stopping
        self._background = ThreadPoolExecutor(max_workers=1, thread_name_prefix="publisher")
        self._submitted: list[Future[None]] = []
        self._waiting: list[Manifest] = []  # oldest first. Only the background thread removes any
        self._best: Manifest | None = None
        self._left: LeftInOutboxError | None = None
        self._is_awaited = False  # if so, nothing trains, and the job's progress is this object's to report

    def publish_adopted(self) -> None:
        """Publish what the last attempt left in the outbox, which may finish the job."""
        for manifest in self._outbox.adopted():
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

    def submit(self, saved: Saved) -> None:
        """Publish a checkpoint in the background. Publishing the final one ends the job, or its stage."""
        self._enqueue(self._outbox.add(saved, self._recorder.unwritten()))

    def wait(self) -> None:
        """Block until the newest checkpoint is published, however long that takes."""
        self._is_awaited = True
        submitted, self._submitted = self._submitted, []
        errors = [future.exception() for future in submitted]
        self._is_awaited = False
        if errors and errors[-1]:
            raise errors[-1]

    def close(self) -> None:
        self._background.shutdown()

    def _enqueue(self, manifest: Manifest) -> None:
        found, best = merit(manifest.saved.metrics), merit(self._best.saved.metrics if self._best else {})
        if found is not None and (best is None or found > best):
            self._best = manifest
        self._waiting.append(manifest)
        self._submitted.append(self._background.submit(copy_context().run, self._publish, manifest))

    def _publish(self, manifest: Manifest) -> None:
        if self._left:
            raise self._left  # the order must hold, as nothing can be published after the final one
        # When storage is slower than training, skip what would be deleted on arrival.
        if self._is_replaced(manifest, by=self._service.settings.keep_checkpoints):
            self._skip(manifest, "newer ones wait to be stored", "info")
        if manifest not in self._waiting:
            return
        with suppress(_SupersededError):
            self._store_and_commit(manifest)
            self._remove(manifest)
        with log_errors("pruning"):
            checkpoints.prune(self._service, self._recorder.lease.project, self._recorder.lease.job_id)

    def _store_and_commit(self, manifest: Manifest) -> None:
        saved, lease = manifest.saved, self._recorder.lease
        key = checkpoints.key_for(lease, saved)

        def store() -> None:
            manifest.write()
            self._service.storage.put(saved.folder, key, self._on_progress)

        self._keep_trying(store, manifest)
        if saved.final:
            ending = ending_of(self._service, lease, saved, key)
            self._recorder.flush()
            self._keep_trying(ending.store, manifest)
            self._recorder.write(ending.commit)
        else:
            self._recorder.write(lambda session, job: checkpoints.publish(session, job, saved, key))

    def _is_replaced(self, manifest: Manifest, by: int = 1) -> bool:
        """Whether at least `by` newer checkpoints are waiting, and can take this one's place."""
        if manifest is self._best or manifest not in self._waiting:
            return False
        newer = [each.saved for each in self._waiting[self._waiting.index(manifest) + 1 :]]
        loses_state = manifest.saved.resumable and not any(each.resumable or each.final for each in newer)
        return len(newer) >= by and not loses_state

    def _skip(self, manifest: Manifest, cause: str, level: Literal["info", "warn"]) -> None:
        self._remove(manifest)
        if manifest.saved.kind != "results":  # an evaluation's newer state holds all that this one did
            self._recorder.add(
                Message(f"The checkpoint of step {manifest.saved.step} is skipped: {cause}.", level)
            )

    def _remove(self, manifest: Manifest) -> None:
        self._waiting.remove(manifest)
        manifest.discard()

    def _keep_trying(self, action: Callable[[], None], manifest: Manifest) -> None:
        def on_failure(phase: str) -> None:
            # Skip the replaced ones behind this one too, or they would fill the disk while the best one waits.
            for each in [each for each in self._waiting if self._is_replaced(each)]:
                self._skip(each, "it could not be stored, and there is a newer one", "warn")
            if manifest not in self._waiting:
                raise _SupersededError
            if self._is_awaited:
                self._recorder.set_progress(phase, 0, None)
                if self._stopping.is_set() and all(each.path.exists() for each in self._waiting):
                    self._left = LeftInOutboxError(_describe(self._waiting[-1].saved))
                    raise self._left

        size = sum(file.stat().st_size for file in manifest.saved.folder.rglob("*") if file.is_file())
        what = f"{_describe(manifest.saved)} ({gigabytes(size, rounded_up=True)})"
        keep_trying(action, f"store {what}, which is safe on the worker's disk", self._recorder, on_failure)

    def _on_progress(self, done: int, total: int) -> None:
        self._recorder.check()
        if self._is_awaited:
            self._recorder.set_progress("publishing", done, total)


def _describe(saved: Saved) -> str:
    if saved.kind == "results":
        return "the results" if saved.final else "the replies so far"
    return "the final model" if saved.final else f"the checkpoint of step {saved.step}"
