"""One attempt at a job, from its claim to whatever ends it."""

import logging
import shutil
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from contextvars import copy_context
from dataclasses import replace
from functools import partial
from multiprocessing.synchronize import Event
from pathlib import Path

from sqlalchemy.orm import Session

from megatune_core.db.tables import Job
from megatune_core.errors import DiskFullError, ServiceError
from megatune_core.jobs import checkpoints, curves, leases, lifecycle, workers
from megatune_core.jobs.leases import Lease, LeaseLostError
from megatune_core.jobs.recipes import Fetcher, Recipe
from megatune_core.processes.children import Child, ChildDiedError, ChildError, Returned
from megatune_core.service import Service
from megatune_engine.errors import CapacityError
from megatune_engine.reports import Metrics, Progress, Saved
from megatune_engine.spec import JobSpec
from megatune_worker import oom
from megatune_worker.publisher import Publisher
from megatune_worker.recorder import Recorder
from megatune_worker.training_process import STOP

log = logging.getLogger(__name__)

JobUpdate = Callable[[Session, Job], None]

_POLL_SECONDS = 0.1


class _StoppedError(Exception):
    """A pause or a shutdown has ended the attempt, after saving whatever could be saved."""


class Attempt:
    def __init__(self, service: Service, lease: Lease, stopping: Event) -> None:
        self._service = service
        self._lease = lease
        self._stopping = stopping
        self._recorder = Recorder(service.db, lease, stopping)
        self._first_step = 0
        self._allowed_until = float("inf")
        self._oom_kills = oom.kills()

    def run(self, trainer: str, device: str, make_room: Callable[[], None]) -> None:
        over = threading.Event()
        recording = threading.Thread(
            target=copy_context().run, args=[self._recorder.flush_periodically, over]
        )
        recording.start()
        try:
            make_room()
            self._train(trainer, device)
        except LeaseLostError:
            pass  # the job is no longer this attempt's to change
        except Exception as error:
            with suppress(LeaseLostError):
                self._recorder.write(self._outcome_of(error))
        finally:
            over.set()
            recording.join()
        checkpoints.prune(self._service, self._lease.project, self._lease.job_id)

    def _train(self, trainer: str, device: str) -> None:
        recipe, resume_key = self._recorder.write(self._begin)
        publisher = Publisher(self._service, self._recorder)
        with self._service.scratch() as folder:
            fetch = partial(self._fetch, recipe, resume_key, folder / "inputs")
            permanent = (ServiceError, _StoppedError)
            spec, resume_from = self._recorder.retry_storage(fetch, "read the storage", unless=permanent)
            compiled = self._service.settings.data_dir / "compiled"
            arguments = (
                trainer,
                spec,
                folder / "job",
                device,
                resume_from,
                compiled,
                self._recorder.write(self._host_limits),
            )
            try:
                with closing(Child("megatune_worker.training_process:train", *arguments)) as child:
                    final = self._supervise(child, publisher, recipe.hyperparameters.resumable)
            finally:
                publisher.wait()
            publisher.finish(final, folder)

    def _fetch(self, recipe: Recipe, resume_key: str | None, folder: Path) -> tuple[JobSpec, Path | None]:
        self._on_fetch(0, None)
        checkpoints.prune(self._service, self._lease.project, self._lease.job_id)
        shutil.rmtree(folder, ignore_errors=True)  # an earlier try may have left half a copy
        folder.mkdir()
        fetcher = Fetcher(self._service, folder, self._on_fetch)
        spec, resume_from = fetcher.spec(recipe), fetcher.stored(resume_key) if resume_key else None
        self._recorder.set_progress("starting", 0, None, "steps")
        return spec, resume_from

    def _host_limits(self, session: Session, job: Job) -> dict[str, int]:
        """As arguments of the engine's `train`."""
        share = workers.share_of(session, job.worker_id)
        if share is None or (share.workers == 1 and not share.machine.host_share):
            return {}
        machine = share.machine
        cause = (
            "MEGATUNE_HOST_SHARE is set" if machine.host_share else f"{share.workers} workers share this host"
        )
        limits = f"{machine.host_bytes / 1e9:,.1f} GB of its memory and {machine.cores} of its cores"
        lifecycle.add_event(session, job, f"{cause}, so the job plans for at most {limits}.")
        return {"host_bytes": machine.host_bytes, "cores": machine.cores}

    def _begin(self, session: Session, job: Job) -> tuple[Recipe, str | None]:
        checkpoint = checkpoints.resume_point(session, job.id)
        curves.rewind(session, job, checkpoint.step if checkpoint else None)
        if checkpoint is None:
            return Recipe.from_json(job.recipe), None
        self._first_step = checkpoint.step
        lifecycle.add_event(session, job, f"Resuming from step {checkpoint.step}.")
        # Neither `auto` on other hardware nor a new commit on the hub may change a job halfway.
        recipe = Recipe.from_json(job.recipe | {"hyperparameters": job.resolved_hyperparameters})
        return replace(recipe, model=replace(recipe.model, revision=job.revision)), checkpoint.key

    def _supervise(self, child: Child, publisher: Publisher, resumable: bool) -> Saved:
        """Relay the trainer's reports until it has finished, waiting for neither database nor storage."""
        final = None
        has_trained = has_asked = False
        heard_at = time.monotonic()
        self._extend(child)
        while True:
            self._recorder.check()
            if self._recorder.deadline > self._allowed_until + self._lease.seconds / 10:
                self._extend(child)
            if self._should_stop() and not has_asked and final is None:
                if not (has_trained and resumable):
                    raise _StoppedError
                child.send(STOP)
                has_asked = True

            match report := child.receive(_POLL_SECONDS):
                case None:
                    self._require_progress_since(heard_at)
                    continue
                case Returned(finished):
                    if finished and final:
                        return final
                    raise _StoppedError
                case Saved(final=True):
                    final = report
                case Saved():
                    publisher.submit(report)
                case Progress(phase, done, total, unit):
                    self._recorder.set_progress(phase, done, total, unit)
                case _:
                    has_trained |= isinstance(report, Metrics) and report.step > self._first_step
                    self._recorder.add(report)
            heard_at = time.monotonic()

    def _extend(self, child: Child) -> None:
        # Once a deadline has passed it is kept, so that `_outcome_of` can tell why the child was killed.
        if time.monotonic() < self._allowed_until:
            self._allowed_until = self._recorder.deadline
            child.allow_until(self._allowed_until)

    def _should_stop(self) -> bool:
        return self._recorder.pause_requested or self._stopping.is_set()

    def _on_fetch(self, done: int, total: int | None) -> None:
        self._recorder.check()
        if self._should_stop():
            raise _StoppedError
        self._recorder.set_progress("downloading", done, total)

    def _require_progress_since(self, heard_at: float) -> None:
        limit = self._service.settings.stall_seconds
        if time.monotonic() - heard_at > limit:
            raise ChildDiedError(f"made no progress for {limit:g} seconds, and was killed.", "stalled")

    def _outcome_of(self, error: Exception) -> JobUpdate:
        """An error that would only happen again fails the job. A process that died gets another try."""
        match error:
            case _StoppedError():
                reason = (
                    "The worker is shutting down." if self._stopping.is_set() else "Training has stopped."
                )
                return partial(lifecycle.release, reason=reason)
            case ChildDiedError(code="killed") if time.monotonic() >= self._allowed_until:
                return leases.expire
            case ChildDiedError(code="killed") if oom.kills() > self._oom_kills:
                return partial(lifecycle.fail, code="out_of_memory", message=oom.EXPLANATION)
            case ChildDiedError():
                return partial(lifecycle.crash, code=error.code, cause=f"The training process {error}")
            case ChildError(code=CapacityError.code) | DiskFullError():
                return partial(
                    leases.reject_as_too_large, code=error.code, message=str(error), param=error.param
                )
            case ChildError() | ServiceError():
                return partial(lifecycle.fail, code=error.code, message=str(error), param=error.param)
        log.error("The attempt failed with an unexpected error.", exc_info=error)
        cause = f"The worker hit {type(error).__name__}: {error}."
        return partial(lifecycle.crash, code="worker_error", cause=cause)
