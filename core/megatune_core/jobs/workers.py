"""The register of workers and their hardware."""

import socket
from dataclasses import asdict
from typing import Literal, get_args

from sqlalchemy import delete, exists, select
from sqlalchemy.orm import Session

from megatune_core.db.columns import Now
from megatune_core.db.tables import Job, Worker
from megatune_core.jobs.lifecycle import Status
from megatune_engine.system.machine import Machine

State = Literal["idle", "training", "offline"]

STATES = get_args(State)
ALIVE = Worker.alive_until > Now()
TRAINING = exists().where(Job.status == Status.RUNNING, Job.worker_id == Worker.id)

_FORGOTTEN_AFTER_SECONDS = 3600


def announce(session: Session, worker_id: str, device: str, machine: Machine, seconds: float) -> None:
    """Register the worker, or say that it is still there."""
    worker = session.get(Worker, worker_id) or Worker(
        id=worker_id, hostname=socket.gethostname(), device=device, started_at=Now()
    )
    worker.machine = asdict(machine)
    worker.last_seen_at = Now()
    worker.alive_until = Now() + seconds
    session.add(worker)


def register(session: Session) -> list[tuple[Worker, State, Job | None]]:
    """Every worker, oldest first, with the job that it holds."""
    jobs = {job.worker_id: job for job in session.scalars(select(Job).filter_by(status=Status.RUNNING))}
    return [
        (
            worker,
            ("training" if worker.id in jobs else "idle") if is_alive else "offline",
            jobs.get(worker.id),
        )
        for worker, is_alive in session.execute(select(Worker, ALIVE).order_by(Worker.started_at))
    ]


def largest_machine(session: Session) -> Machine | None:
    machines = [Machine(**machine) for machine in session.scalars(select(Worker.machine).where(ALIVE))]
    return max(machines, key=lambda machine: (machine.gpu_bytes, machine.host_bytes), default=None)


def withdraw(session: Session, worker_id: str) -> None:
    session.execute(delete(Worker).where(Worker.id == worker_id))


def forget_the_dead(session: Session) -> None:
    session.execute(delete(Worker).where(Worker.alive_until < Now() - _FORGOTTEN_AFTER_SECONDS))
