"""Which workers exist, what hardware they have, and what they are doing."""

import socket
from dataclasses import asdict
from typing import Literal, get_args

from pydantic import TypeAdapter
from sqlalchemy import ColumnElement, delete, exists, select
from sqlalchemy.orm import Session

from megatune_core.db.columns import Now
from megatune_core.db.tables import Inference, Job, Worker
from megatune_core.jobs.scheduling.lifecycle import Status
from megatune_engine.system.machine import Machine
from megatune_engine.system.sharing import Share, share_host

State = Literal["idle", "answering", "training", "offline"]

STATES = get_args(State)
ALIVE = Worker.alive_until > Now()
TRAINING = exists().where(Job.status == Status.RUNNING, Job.worker_id == Worker.id)
_ANSWERING = exists().where(
    Inference.worker_id == Worker.id,
    Inference.wanted_until > Now(),
    Inference.result.is_(None),
    Inference.error.is_(None),
)

_KEEP_DEAD_SECONDS = 3600
_SILENT_SECONDS = 12  # two missed heartbeats
_MACHINE = TypeAdapter(Machine)


def heartbeat(session: Session, worker_id: str, device: str, machine: Machine, seconds: float) -> None:
    """Register the worker, or say that it is still there."""
    worker = session.get(Worker, worker_id) or Worker(
        id=worker_id, hostname=socket.gethostname(), device=device, started_at=Now()
    )
    worker.machine = asdict(machine)
    worker.last_seen_at = Now()
    worker.alive_until = Now() + seconds
    session.add(worker)


def deregister(session: Session, worker_id: str) -> None:
    session.execute(delete(Worker).where(Worker.id == worker_id))


def remove_dead(session: Session) -> None:
    session.execute(delete(Worker).where(Worker.alive_until < Now() - _KEEP_DEAD_SECONDS))


def list_all(session: Session) -> list[tuple[Worker, State, Job | None]]:
    """Every worker, oldest first, with the job that it holds."""
    jobs = {job.worker_id: job for job in session.scalars(select(Job).filter_by(status=Status.RUNNING))}
    listed: list[tuple[Worker, State, Job | None]] = []
    oldest_first = select(Worker, ALIVE, _ANSWERING).order_by(Worker.started_at)
    for worker, is_alive, is_answering in session.execute(oldest_first):
        state: State
        if not is_alive:
            state = "offline"
        elif worker.id in jobs:
            state = "training"
        else:
            state = "answering" if is_answering else "idle"
        listed.append((worker, state, jobs.get(worker.id)))
    return listed


def idle_ids(session: Session, *conditions: ColumnElement[bool]) -> list[str]:
    """The live workers that hold no job. They may be answering a chat or a grade."""
    return list(session.scalars(select(Worker.id).where(ALIVE, ~TRAINING, *conditions)))


def largest_machine(session: Session) -> Machine | None:
    """The live worker's machine with the largest GPU, cut down to that worker's share of its host."""
    present = _present(session)
    alive = session.execute(select(Worker.id, Worker.machine).where(ALIVE))
    machines = [_share(id_, _MACHINE.validate_python(machine), present).machine for id_, machine in alive]
    return max(machines, key=lambda machine: (machine.gpu_bytes, machine.host_bytes), default=None)


def share_of(session: Session, worker_id: str | None) -> Share | None:
    """The worker's share of its host's memory and cores. None if it has not registered."""
    if (worker := session.get(Worker, worker_id)) is None:
        return None
    return _share(worker.id, _MACHINE.validate_python(worker.machine), _present(session))


def _present(session: Session) -> dict[str, Machine]:
    """The workers that were heard from lately.

    One that crashed counts as alive until its lease ends, but must not halve its replacement's memory meanwhile.
    """
    rows = session.execute(
        select(Worker.id, Worker.machine).where(ALIVE, Worker.last_seen_at > Now() - _SILENT_SECONDS)
    )
    return {worker_id: _MACHINE.validate_python(machine) for worker_id, machine in rows}


def _share(worker_id: str, machine: Machine, present: dict[str, Machine]) -> Share:
    return share_host(machine, [other for other_id, other in present.items() if other_id != worker_id])
