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

from megatune_core.db.tables import Job, Kind
from megatune_core.errors import DiskFullError, ServiceError
from megatune_core.jobs.fetcher import Fetcher
from megatune_core.jobs.results import checkpoints, outbox
from megatune_core.jobs.scheduling import leases, lifecycle, workers
from megatune_core.jobs.scheduling.leases import Lease, LeaseLostError
from megatune_core.processes.children import Child, ChildDiedError, ChildError, Returned
from megatune_core.service import Service
from megatune_core.storage.scratch import require_space
from megatune_engine.errors import CapacityError, DownloadError, EngineError
from megatune_engine.graders.judges.base import JudgeUnavailableError
from megatune_engine.reports import Metrics, Planned, Progress, Saved
from megatune_engine.system.disk_space import lack_of_space
from megatune_engine.system.wording import gigabytes
from megatune_worker import oom
from megatune_worker.endings import end_push
from megatune_worker.publisher import LeftInOutboxError, Publisher
from megatune_worker.recorder import Recorder
from megatune_worker.stages import Stage, next_stage
from megatune_worker.waiting import keep_trying

log = logging.getLogger(__name__)

JobUpdate = Callable[[Session, Job], None]

_ENGINE_PROCESS = "megatune_worker.engine_process:run"
_POLL_SECONDS = 0.1
# A job whose newest checkpoint is in a stopped worker's outbox waits this many leases for that machine.
# After that, another may go on from an older checkpoint.
_LEASES_FOR_A_RESTART = 15


class _StoppedError(Exception):
    """A pause or a shutdown has ended the attempt, after saving whatever could be saved."""


class Attempt:
    def __init__(self, service: Service, lease: Lease, stopping: Event) -> None:
        self._service = service
        self._lease = lease
        self._stopping = stopping
        self._recorder = Recorder(service.db, lease, stopping)
        self._outbox = outbox.Outbox(service.settings, lease)
        self._allowed_until = float("inf")  # when the child kills itself, unless the lease is renewed
        self._process_name = "training" if lease.kind == Kind.TRAINING else lease.kind
        self._oom_kills = oom.kills()

    def run(self, trainer: str, device: str, make_room: Callable[[], None]) -> None:
        """Run the job's stages, and record how the attempt ended. `make_room` frees the worker's memory and disk."""
        over = threading.Event()
        recording = threading.Thread(
            target=copy_context().run, args=[self._recorder.flush_periodically, over]
        )
        recording.start()
        try:
            make_room()
            with closing(Publisher(self._service, self._recorder, self._outbox, self._stopping)) as publisher:
                self._recorder.write(self._recorder.open_log)
                publisher.publish_adopted()
                while not self._recorder.has_finished:
                    try:
                        self._run_stage(self._recorder.write(partial(next_stage, trainer)), device, publisher)
                    finally:
                        publisher.wait()
        except LeaseLostError:
            pass  # the job is no longer this attempt's to change
        except Exception as error:
            with suppress(LeaseLostError):
                self._recorder.write(self._outcome_of(error))
        finally:
            over.set()
            recording.join()
        outbox.remove_stale(self._service)
        checkpoints.prune(self._service, self._lease.project, self._lease.job_id)

    def _run_stage(self, stage: Stage, device: str, publisher: Publisher) -> None:
        keep_trying(self._require_space, "start", self._recorder, self._on_wait)
        with self._service.scratch() as folder:
            fetch = partial(self._fetch, stage, folder / "inputs")
            permanent = (ServiceError, EngineError, _StoppedError)
            spec, resume_from = keep_trying(
                fetch, "read the storage", self._recorder, self._on_wait, permanent
            )
            options = self._device_options(device, resume_from) if stage.uses_device else {}
            compiled = self._service.settings.data_dir / "compiled"
            arguments = stage.function, spec, folder / "job", compiled, options
            with closing(Child(_ENGINE_PROCESS, *arguments, on_output=self._recorder.add_output)) as child:
                self._supervise(child, publisher, stage)

    def _device_options(self, device: str, resume_from: Path | None) -> dict[str, object]:
        return {"device": device, "resume_from": resume_from, **self._recorder.write(self._host_limits)}

    def _require_space(self) -> None:
        require_space(self._service.settings.scratch_dir, 0, "a job")
        self._outbox.folder.mkdir(parents=True, exist_ok=True)

    def _fetch(self, stage: Stage, folder: Path) -> tuple[object, Path | None]:
        self._on_wait("downloading")
        checkpoints.prune(self._service, self._lease.project, self._lease.job_id)
        shutil.rmtree(folder, ignore_errors=True)  # an earlier try may have left half a copy
        folder.mkdir()
        fetcher = Fetcher(self._service, folder, partial(self._on_wait, "downloading"))
        spec = stage.spec(fetcher)
        resume_from = fetcher.stored(stage.checkpoint.key) if stage.checkpoint else None
        self._recorder.set_progress("starting", 0, None, "steps")
        return spec, resume_from

    def _host_limits(self, session: Session, job: Job) -> dict[str, int]:
        """This worker's share of a shared host, as arguments of the engine's `train`. An event states it."""
        share = workers.share_of(session, job.worker_id)
        if share is None or (share.workers == 1 and not share.machine.host_share):
            return {}
        machine = share.machine
        cause = (
            "MEGATUNE_HOST_SHARE is set" if machine.host_share else f"{share.workers} workers share this host"
        )
        limits = f"{gigabytes(machine.host_bytes)} of its memory and {machine.cores} of its cores"
        lifecycle.add_event(session, job, f"{cause}, so the {job.kind} plans for at most {limits}.")
        return {"host_bytes": machine.host_bytes, "cores": machine.cores}

    def _supervise(self, child: Child, publisher: Publisher, stage: Stage) -> None:
        """Relay the engine's reports up to its final result, waiting for neither database nor storage."""
        # Up to `safe_step`, a stop has nothing to save.
        step = safe_step = stage.checkpoint.step if stage.checkpoint else 0
        last_step = None  # once it is trained, the job finishes instead of stopping
        has_asked_to_stop = False
        self._allowed_until = float("inf")
        heard_at = time.monotonic()
        self._extend(child)
        while True:
            self._recorder.check()
            if self._recorder.deadline > self._allowed_until + self._lease.seconds / 10:
                self._extend(child)
            if self._should_stop() != has_asked_to_stop and step != last_step:
                if step <= safe_step or not stage.resumable:
                    raise _StoppedError
                has_asked_to_stop = not has_asked_to_stop  # a pause can also be called off
                child.send(has_asked_to_stop)

            match report := child.receive(_POLL_SECONDS):
                case None:
                    self._require_progress_since(heard_at)
                    continue
                case Returned(str(url)):  # only a push returns text
                    self._recorder.write(partial(end_push, url))
                    return
                case Returned():
                    raise _StoppedError
                case Saved():
                    publisher.submit(replace(report, **stage.inherited))
                    if report.final:
                        return
                    if report.kind == "results":
                        safe_step = report.step
                case Progress(phase, done, total, unit):
                    if phase == "evaluating":  # an evaluation's steps are its replies
                        step = done
                    self._recorder.set_progress(phase, done, total, unit)
                case _:
                    if isinstance(report, Metrics):
                        step = report.step
                    elif isinstance(report, Planned):
                        last_step = report.steps
                    self._recorder.add(report)
            heard_at = time.monotonic()

    def _extend(self, child: Child) -> None:
        # Once a deadline has passed it is kept, so that `_outcome_of` can tell why the child was killed.
        if time.monotonic() < self._allowed_until:
            self._allowed_until = self._recorder.deadline
            child.allow_until(self._allowed_until)

    def _should_stop(self) -> bool:
        return self._recorder.pause_requested or self._stopping.is_set()

    def _on_wait(self, phase: str, done: int = 0, total: int | None = None) -> None:
        """Report progress before the child has started. A pause or a shutdown need not wait, as nothing is lost."""
        self._recorder.check()
        if self._should_stop():
            raise _StoppedError
        self._recorder.set_progress(phase, done, total)

    def _require_progress_since(self, heard_at: float) -> None:
        limit = self._service.settings.stall_seconds
        if time.monotonic() - heard_at > limit:
            raise ChildDiedError(f"made no progress for {limit:g} seconds, and was killed.", "stalled")

    def _is_disk_full(self) -> bool:
        """The attempt's own files are gone by now, so a disk that is still full was filled by something else."""
        return lack_of_space(self._service.settings.scratch_dir, 0) is not None

    def _retry_later(self, error: ChildError | ServiceError, session: Session, job: Job) -> None:
        pause = self._service.settings.retry_pause(job.retries)
        lifecycle.retry_later(session, job, error.code, str(error), pause)

    def _outcome_of(self, error: Exception) -> JobUpdate:
        """An error that would only happen again fails the job. A process that died gets another try."""
        match error:
            case _StoppedError():
                stopped = f"{self._process_name.capitalize()} has stopped."
                reason = "The worker is shutting down." if self._stopping.is_set() else stopped
                return partial(lifecycle.release, reason=reason)
            case LeftInOutboxError():
                message = (
                    f"The worker is shutting down, and keeps {error} on its disk. The {self._lease.kind} is back in "
                    "the queue, and goes on when a worker starts on that machine."
                )
                return partial(
                    lifecycle.defer, message=message, seconds=_LEASES_FOR_A_RESTART * self._lease.seconds
                )
            case ChildError(code=DownloadError.code | JudgeUnavailableError.code):
                return partial(self._retry_later, error)
            case ChildError(code=CapacityError.code | DiskFullError.code) | DiskFullError() if (
                self._is_disk_full()
            ):
                return partial(self._retry_later, error)
            case ChildDiedError(code="killed") if time.monotonic() >= self._allowed_until:
                return leases.expire
            case ChildDiedError(code="killed") if oom.kills() > self._oom_kills:
                return partial(
                    lifecycle.fail, code="out_of_memory", message=oom.explanation(self._lease.kind)
                )
            case ChildDiedError():
                return partial(
                    lifecycle.crash, code=error.code, cause=f"The {self._process_name} process {error}"
                )
            case ChildError(code=CapacityError.code) | DiskFullError():
                return partial(
                    leases.reject_as_too_large, code=error.code, message=str(error), param=error.param
                )
            case ChildError() | ServiceError() | EngineError():
                return partial(lifecycle.fail, code=error.code, message=str(error), param=error.param)
        log.error("The attempt failed with an unexpected error.", exc_info=error)
        cause = f"The worker hit {type(error).__name__}: {error}."
        return partial(lifecycle.crash, code="worker_error", cause=cause)
