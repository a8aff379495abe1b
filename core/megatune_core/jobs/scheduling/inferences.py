"""Short requests for a worker. The API adds a row and watches it; a worker claims it and appends its reply.

A request expires unless the API renews it, so a client that leaves frees the worker.

The row's `text` is a mailbox. It holds the pieces of the reply that the API has not yet collected, as lines of JSON.
A database rewrites a whole value to add to it, so the worker waits for an empty mailbox, and each piece is written
once and read once however long the reply grows.
"""

import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import Literal

from sqlalchemy import ColumnElement, and_, delete, exists, func, select, update
from sqlalchemy.orm import Session

from megatune_core.db.columns import Now
from megatune_core.db.database import Database
from megatune_core.db.tables import Inference, Json, Worker, new_id
from megatune_core.errors import UnavailableError
from megatune_core.jobs.scheduling import workers
from megatune_core.models.lookup import ModelRef
from megatune_core.service import Service
from megatune_core.task_queue import INFERENCE_TASK

TTL_SECONDS = 30


def submit(service: Service, project: str, kind: str, models: dict[str, ModelRef], arguments: Json) -> str:
    with service.db.write() as session:
        idle = _require_idle_workers(session)
        inference = Inference(
            id=new_id("chatcmpl-"),
            project=project,
            kind=kind,
            model=", ".join(sorted(models)),
            models={name: asdict(ref) for name, ref in models.items()},
            arguments=arguments,
            wanted_until=Now() + TTL_SECONDS,
        )
        session.add(inference)
    for worker_id in idle:
        service.queue.send(inference.id, INFERENCE_TASK, queue=worker_id)
    return inference.id


def collect(db: Database, inference_id: str) -> tuple[Inference, list[Json]]:
    """The request, and the pieces of its reply that have come since the last call. Raises if no more can come."""
    inference = _poll(db, inference_id)
    if inference.text and not (inference.result or inference.error):
        rest = func.substr(Inference.text, len(inference.text) + 1)  # the last pieces may have come meanwhile
        with db.write() as session:
            session.execute(update(Inference).filter_by(id=inference_id).values(text=rest))
    return inference, [json.loads(line) for line in inference.text.splitlines()]


def _poll(db: Database, inference_id: str) -> Inference:
    with db.read() as session:
        inference = session.get(Inference, inference_id)
        if inference is None:
            raise UnavailableError("The request was lost. Try again.")
        if inference.worker_id is None:
            _require_idle_workers(session)
        elif not (inference.result or inference.error) and not session.scalar(
            select(Worker.id).where(Worker.id == inference.worker_id, workers.ALIVE)
        ):
            raise UnavailableError("The worker stopped before it had replied. Try again.", code="worker_lost")
        return inference


def renew(db: Database, inference_id: str) -> None:
    with db.write() as session:
        session.execute(update(Inference).filter_by(id=inference_id).values(wanted_until=Now() + TTL_SECONDS))


def remove(db: Database, inference_id: str) -> None:
    with db.write() as session:
        session.execute(delete(Inference).filter_by(id=inference_id))


def next_by_project(session: Session, worker_id: str) -> dict[str, str]:
    """Each project's oldest request that this worker may claim, oldest first."""
    oldest = func.min(Inference.id)
    query = select(Inference.project, oldest).where(_is_open_to(worker_id)).group_by(Inference.project)
    return dict(session.execute(query.order_by(oldest)).all())


def claim(db: Database, inference_id: str, worker_id: str) -> Inference | None:
    claimed = update(Inference).filter_by(id=inference_id).where(_is_open_to(worker_id))
    with db.write() as session:
        return session.scalar(claimed.values(worker_id=worker_id).returning(Inference))


def mailbox(db: Database, inference_id: str) -> Literal["empty", "full", "unwanted"]:
    query = select(Inference.text == "").where(Inference.id == inference_id, Inference.wanted_until > Now())
    with db.read() as session:
        is_empty = session.scalar(query)
    if is_empty is None:
        return "unwanted"
    return "empty" if is_empty else "full"


def append_reply(
    db: Database,
    inference_id: str,
    pieces: Sequence[Json] = (),
    *,
    result: Json | None = None,
    error: Json | None = None,
) -> None:
    lines = "".join(f"{json.dumps(piece, separators=(',', ':'))}\n" for piece in pieces)
    wanted = update(Inference).where(Inference.id == inference_id, Inference.wanted_until > Now())
    with db.write() as session:
        session.execute(wanted.values(text=Inference.text + lines, result=result, error=error))


def remove_expired(session: Session) -> None:
    session.execute(delete(Inference).where(Inference.wanted_until < Now()))


def _is_open_to(worker_id: str) -> ColumnElement[bool]:
    """An unclaimed request is open, unless its model is loaded on another idle worker and not on this one."""
    has_it_loaded = Worker.warm_model == Inference.model, Worker.warm_project == Inference.project
    here = exists().where(*has_it_loaded, Worker.id == worker_id)
    anywhere = exists().where(*has_it_loaded, workers.ALIVE, ~workers.TRAINING)
    return and_(Inference.worker_id.is_(None), Inference.wanted_until > Now(), here | ~anywhere)


def _require_idle_workers(session: Session) -> list[str]:
    if idle := workers.idle_ids(session):
        return idle
    if session.scalar(select(exists().where(workers.ALIVE))):
        raise UnavailableError(
            "Every worker is training. Try again when a job has ended, or pause one.", code="workers_busy"
        )
    raise UnavailableError("No worker is running. Start one with `megatune worker`.", code="no_worker")
