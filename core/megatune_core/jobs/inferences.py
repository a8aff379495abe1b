"""Short requests for a worker. The API adds a row and watches it; a worker claims it and appends its reply.

A request lasts only while the API keeps wanting it, so a client that leaves frees the worker.
"""

from dataclasses import asdict

from sqlalchemy import delete, exists, select, update
from sqlalchemy.orm import Session

from megatune_core.db.columns import Now
from megatune_core.db.database import Database
from megatune_core.db.tables import Inference, Json, Worker, new_id
from megatune_core.errors import UnavailableError
from megatune_core.jobs import workers
from megatune_core.models.lookup import ModelRef
from megatune_core.service import Service

WANTED_SECONDS = 30


def ask(service: Service, project: str, kind: str, models: dict[str, ModelRef], arguments: Json) -> str:
    with service.db.write() as session:
        _require_free_worker(session)
        inference = Inference(
            id=new_id("chatcmpl-"),
            project=project,
            kind=kind,
            model=", ".join(sorted(models)),
            models={name: asdict(ref) for name, ref in models.items()},
            arguments=arguments,
            wanted_until=Now() + WANTED_SECONDS,
        )
        session.add(inference)
    service.doorbell.ring()
    return inference.id


def look(db: Database, inference_id: str) -> Inference:
    """The reply so far. Raises if no more of it can come."""
    with db.read() as session:
        inference = session.get(Inference, inference_id)
        if inference is None:
            raise UnavailableError("The request was lost. Try again.")
        if inference.worker_id is None:
            _require_free_worker(session)
        elif not (inference.result or inference.error) and not session.scalar(
            select(Worker.id).where(Worker.id == inference.worker_id, workers.ALIVE)
        ):
            raise UnavailableError("The worker stopped before it had replied. Try again.", code="worker_lost")
        return inference


def keep_wanting(db: Database, inference_id: str) -> None:
    with db.write() as session:
        session.execute(
            update(Inference).filter_by(id=inference_id).values(wanted_until=Now() + WANTED_SECONDS)
        )


def forget(db: Database, inference_id: str) -> None:
    with db.write() as session:
        session.execute(delete(Inference).filter_by(id=inference_id))


def claim(db: Database, worker_id: str) -> Inference | None:
    """The oldest request, unless its model is loaded on another free worker and not on this one."""
    has_it_warm = Worker.warm_model == Inference.model, Worker.warm_project == Inference.project
    here = exists().where(*has_it_warm, Worker.id == worker_id)
    anywhere = exists().where(*has_it_warm, workers.ALIVE, ~workers.TRAINING)
    oldest = select(Inference).where(
        Inference.worker_id.is_(None), Inference.wanted_until > Now(), here | ~anywhere
    )
    oldest = oldest.order_by(Inference.id).limit(1)
    with db.read() as session:
        if session.scalar(oldest) is None:
            return None
    with db.write() as session:
        if inference := session.scalar(oldest.with_for_update(skip_locked=True, of=Inference)):
            inference.worker_id = worker_id
        return inference


def answer(
    db: Database, inference_id: str, text: str = "", result: Json | None = None, error: Json | None = None
) -> bool:
    """Add to the reply. Returns whether anyone still wants it."""
    wanted = update(Inference).where(Inference.id == inference_id, Inference.wanted_until > Now())
    with db.write() as session:
        change = wanted.values(text=Inference.text + text, result=result, error=error)
        return session.connection().execute(change).rowcount > 0


def forget_the_unwanted(session: Session) -> None:
    session.execute(delete(Inference).where(Inference.wanted_until < Now()))


def _require_free_worker(session: Session) -> None:
    training = session.scalars(select(workers.TRAINING).select_from(Worker).where(workers.ALIVE)).all()
    if not training:
        raise UnavailableError("No worker is running. Start one with `megatune worker`.", code="no_worker")
    if all(training):
        raise UnavailableError(
            "Every worker is training. Try again when a job has ended, or pause one.", code="workers_busy"
        )
