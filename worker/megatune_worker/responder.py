"""Answers short requests between jobs, with a child process that keeps its model loaded for a while."""

import threading
import time
from contextlib import ExitStack

from sqlalchemy import update

from megatune_core.db.tables import Inference, Json, Worker
from megatune_core.errors import ServiceError, UnavailableError
from megatune_core.jobs import inferences
from megatune_core.jobs.recipes import Fetcher
from megatune_core.models.lookup import ModelRef
from megatune_core.processes import children
from megatune_core.processes.background import persist
from megatune_core.processes.children import ChildDiedError, ChildError
from megatune_core.service import Service

_WARM_SECONDS = 300
_WRITE_SECONDS = 0.05
_QUIET_WRITE_SECONDS = 1  # a write also says whether the reply is still wanted


class Responder:
    def __init__(self, service: Service, worker_id: str, device: str, stopping: threading.Event) -> None:
        self._service = service
        self._worker_id = worker_id
        self._device = device
        self._stopping = stopping
        self._resources = ExitStack()
        self._warm: tuple[Json, children.Child] | None = None  # the models, and who holds them
        self._used_at = 0.0

    def answer(self, inference: Inference) -> None:
        try:
            child = self._child_for(inference)
            child.send((inference.kind, inference.arguments))
            if not self._relay(child, inference.id):
                self.unload()
        except Exception as error:
            self.unload()
            inferences.answer(self._service.db, inference.id, error=_describe(error))
        self._used_at = time.monotonic()

    def unload_if_idle(self) -> None:
        if time.monotonic() - self._used_at > _WARM_SECONDS:
            self.unload()

    def unload(self) -> None:
        self._resources.close()
        if self._warm:
            self._warm = None
            persist("unload", lambda: self._advertise(None, None))

    def _child_for(self, inference: Inference) -> children.Child:
        if self._warm and self._warm[0] == inference.models:
            return self._warm[1]
        self.unload()
        fetcher = Fetcher(self._service, self._resources.enter_context(self._service.scratch()))
        sources = {name: fetcher.model(ModelRef(**ref)) for name, ref in inference.models.items()}
        child = self._resources.enter_context(
            children.running("megatune_worker.replier:serve", sources, self._device)
        )
        self._warm = inference.models, child
        self._advertise(inference.project, inference.model)
        return child

    def _relay(self, child: children.Child, inference_id: str) -> bool:
        """Returns whether the reply ran to its end."""
        text, written_at = "", time.monotonic()
        while not self._stopping.is_set():
            message = child.receive(_WRITE_SECONDS)
            if isinstance(message, dict):
                inferences.answer(self._service.db, inference_id, text, **message)
                return True
            text += message or ""
            if time.monotonic() - written_at > (_WRITE_SECONDS if text else _QUIET_WRITE_SECONDS):
                if not inferences.answer(self._service.db, inference_id, text):
                    return False
                text, written_at = "", time.monotonic()
        raise UnavailableError("The worker is shutting down. Try again.")

    def _advertise(self, project: str | None, model: str | None) -> None:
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
