"""Jobs that a test moves by hand, through the functions that a worker calls."""

from contextlib import contextmanager

from sqlalchemy import select, update

from megatune_core.db.tables import Event, Job
from megatune_core.jobs.results import curves
from megatune_core.jobs.scheduling import lifecycle
from megatune_engine.reports import Metrics
from tests.core.queued_jobs import queue_jobs

WANDB = {"type": "wandb", "wandb": {"project": "intents"}}
MLFLOW = {"type": "mlflow", "mlflow": {"experiment": "intents"}}


class JobRow:
    def __init__(self, service, *integrations, **columns):
        self._db = service.db
        (self.id,) = queue_jobs(service.db)
        recipe = {"model": {"name": "toy"}, "seed": 0, "hyperparameters": {"n_epochs": 2, "batch_size": None}}
        self.set(recipe=recipe, integrations=list(integrations) or None, **columns)

    @contextmanager
    def locked(self):
        with self._db.write() as session:
            yield session, session.get(Job, self.id, with_for_update=True)

    def set(self, **columns):
        with self._db.write() as session:
            session.execute(update(Job).filter_by(id=self.id).values(columns))

    def move(self, *statuses):
        for status in statuses:
            with self.locked() as (session, job):
                if status == "failed":
                    lifecycle.fail(session, job, "internal_error", "It broke.")
                else:
                    job.attempt += status == "running"
                    lifecycle.move(session, job, lifecycle.Status(status), status)
        return self

    def report(self, *steps, **values):
        with self.locked() as (session, job):
            curves.record(session, job, [Metrics(step, values, 0) for step in steps])

    def events(self, level):
        with self._db.read() as session:
            query = select(Event.message).filter_by(job_id=self.id, level=level).order_by(Event.id)
            return session.scalars(query).all()


def rows(service, table):
    with service.db.read() as session:
        return session.scalars(select(table).order_by(table.id)).all()


def skip_the_wait(service, table, **columns):
    """As if each lease and each pause between retries had run out."""
    with service.db.write() as session:
        session.execute(update(table).values(deferred_until=None, **columns))
