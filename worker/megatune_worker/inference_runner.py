"""Answers chats and grades between jobs, with a child process that keeps its model loaded for a while."""

import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from multiprocessing.synchronize import Event

from sqlalchemy import update

from megatune_core.db.tables import Inference, Json, Worker
from megatune_core.errors import ServiceError, UnavailableError
from megatune_core.jobs.fetcher import Fetcher
from megatune_core.jobs.results import outbox
from megatune_core.jobs.scheduling import inferences, leases
from megatune_core.models.lookup import ModelRef
from megatune_core.processes.background import log_errors
from megatune_core.processes.children import Child, ChildDiedError, ChildError
from megatune_core.service import Service

_NICENESS = 10  # a reply can keep a core busy for minutes, and the API may share the machine
_WRITE_SECONDS = 0.05
_QUIET_SECONDS = 1  # with nothing to write, between looks at whether the reply is still wanted

# How long a reply may keep a job, or another project's request, waiting.
_SECONDS_AHEAD_OF_A_JOB = 10
_SECONDS_AHEAD_OF_A_PROJECT = 60
_SECONDS_TO_BEGIN = 600  # the latter's limit until the first text, as loading a model can take minutes


class _Preemption:
    """`check` cuts a reply short once it has kept other work waiting too long. While nothing waits, it has no limit."""

    def __init__(self, project: str, waiting: Callable[[], tuple[bool, dict[str, str]]]) -> None:
        self._has_begun = False
        self._project, self._waiting = project, waiting
        self._checked_at = self._no_job_at = self._no_rival_at = time.monotonic()

    def on_text(self) -> None:
        if not self._has_begun:
            self._has_begun, self._no_rival_at = True, time.monotonic()

    def check(self, *_: object) -> None:
        if (now := time.monotonic()) - self._checked_at < 1:
            return
        has_job, requests = self._waiting()
        self._checked_at = now
        if not has_job:
            self._no_job_at = now
        if not requests.keys() - {self._project}:
            self._no_rival_at = now
        if now - self._no_job_at > _SECONDS_AHEAD_OF_A_JOB:
            raise _cut_short("a job", _SECONDS_AHEAD_OF_A_JOB)
        allowed = _SECONDS_AHEAD_OF_A_PROJECT if self._has_begun else _SECONDS_TO_BEGIN
        if now - self._no_rival_at > allowed:
            raise _cut_short("another project", allowed)


def _cut_short(who: str, seconds: float) -> UnavailableError:
    message = (
        f"The reply was cut short, as {who} had waited {seconds:g} seconds for the worker. Try again later."
    )
    return UnavailableError(message, code="workers_busy")


class InferenceRunner:
    def __init__(self, service: Service, worker_id: str, device: str, stopping: Event) -> None:
        self._service = service
        self._worker_id = worker_id
        self._device = device
        self._stopping = stopping
        self._resources = ExitStack()
        self._warm: tuple[tuple[str, Json], Child] | None = None  # what is loaded, and its process
        self._used_at = 0.0
        self._served_at: dict[str, float] = {}  # by project
        self._lock = threading.RLock()  # another thread unloads a model that has been idle

    def answer_next(self) -> None:
        """A job that waits goes first, and then the project that this worker has served least recently."""
        has_job, waiting = self._waiting()
        if has_job:
            return
        for project in sorted(waiting, key=lambda name: self._served_at.get(name, 0)):
            if inference := inferences.claim(self._service.db, waiting[project], self._worker_id):
                self._served_at[project] = time.monotonic()
                self._answer(inference)
                return

    def _waiting(self) -> tuple[bool, dict[str, str]]:
        """Whether a job waits for this worker, and which projects' requests do."""
        with self._service.db.read() as session:
            job_id = leases.next_job_id(session, self._worker_id, outbox.held_jobs(self._service.settings))
            return job_id is not None, inferences.next_by_project(session, self._worker_id)

    def _answer(self, inference: Inference) -> None:
        with self._lock:
            try:
                preemption = _Preemption(inference.project, self._waiting)
                child = self._child_for(inference, preemption)
                child.send((inference.kind, inference.arguments))
                if not self._relay(child, inference.id, preemption):
                    self.unload()
            except Exception as error:
                self.unload()
                inferences.append_reply(self._service.db, inference.id, error=_describe(error))
            self._used_at = time.monotonic()

    def unload(self, idle_seconds: float = 0) -> None:
        """Free the model's memory, unless it was used in the last `idle_seconds`."""
        with self._lock, log_errors("unload"):
            if time.monotonic() - self._used_at >= idle_seconds:
                self._resources.close()
                if self._warm:
                    self._warm = None
                    self._record_loaded_model(None, None)

    def _child_for(self, inference: Inference, preemption: _Preemption) -> Child:
        """Reuse the warm process only for the same kind of request, or it would load the model a second time."""
        wanted = inference.kind, inference.models
        if self._warm and self._warm[0] == wanted:
            return self._warm[1]
        self.unload()
        folder = self._resources.enter_context(self._service.scratch())
        fetcher = Fetcher(self._service, folder, preemption.check)
        sources = {name: fetcher.model(ModelRef(**ref)) for name, ref in inference.models.items()}
        child = Child(
            "megatune_worker.inference_process:serve", sources, self._device, self._service.settings.judges
        )
        child.lower_priority(_NICENESS)
        self._resources.callback(child.close)
        self._warm = wanted, child
        self._record_loaded_model(inference.project, inference.model)
        return child

    def _relay(self, child: Child, inference_id: str, preemption: _Preemption) -> bool:
        """Returns whether the reply ran to its end."""
        pieces: list[Json] = []
        looked_at = time.monotonic()
        while not self._stopping.is_set():
            message = child.receive(_WRITE_SECONDS)
            if isinstance(message, dict):
                inferences.append_reply(self._service.db, inference_id, pieces, **message)
                return True
            preemption.check()
            if message:
                preemption.on_text()
                pieces += message
            if time.monotonic() - looked_at > (_WRITE_SECONDS if pieces else _QUIET_SECONDS):
                mailbox = inferences.mailbox(self._service.db, inference_id)
                if mailbox == "unwanted":
                    return False
                if mailbox == "empty" and pieces:
                    inferences.append_reply(self._service.db, inference_id, pieces)
                    pieces = []
                looked_at = time.monotonic()
        raise UnavailableError("The worker is shutting down. Try again.")

    def _record_loaded_model(self, project: str | None, model: str | None) -> None:
        with self._service.db.write() as session:
            session.execute(
                update(Worker).filter_by(id=self._worker_id).values(warm_project=project, warm_model=model)
            )


def _describe(error: Exception) -> Json:
    match error:
        case ChildDiedError():
            return {"status": 503, "message": f"The model's process {error}", "code": error.code}
        case ChildError():
            return {"status": 500, "message": str(error), "code": error.code}
        case ServiceError():
            return {"status": error.status, "message": str(error), "code": error.code, "param": error.param}
    return {"status": 500, "message": f"{type(error).__name__}: {error}", "code": "worker_error"}
