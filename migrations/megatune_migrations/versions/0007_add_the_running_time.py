"""Keep the time that each job has spent running, and work it out for stored jobs from their events."""

from itertools import groupby, pairwise

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"

_JOBS = sa.table("jobs", *map(sa.column, ("id", "running_seconds", "running_since")))
_EVENTS = sa.table(
    "events", *map(sa.column, ("id", "job_id", "created_at", "message", "step")), sa.column("data", sa.JSON)
)


def upgrade() -> None:
    op.add_column("jobs", sa.Column("running_seconds", sa.Double(), nullable=False, server_default="0"))
    op.add_column("jobs", sa.Column("running_since", sa.Double()))
    connection, events = op.get_bind(), _EVENTS.c
    status = events.data["status"].as_string().label("status")
    is_lost = events.message.startswith("The lease of ").label("is_lost")
    changes = (
        sa.select(events.id, events.job_id, events.created_at, status, is_lost)
        .where(events.step.is_(None), status.is_not(None))
        .order_by(events.job_id, events.id)
    )
    for job_id, of_job in groupby(connection.execute(changes).all(), lambda change: change.job_id):
        history = list(of_job)
        seconds = sum(
            max(0, _time_of_stop(connection, end) - start.created_at)
            for start, end in pairwise(history)
            if start.status == "running"
        )
        since = history[-1].created_at if history[-1].status == "running" else None
        connection.execute(
            _JOBS.update().where(_JOBS.c.id == job_id).values(running_seconds=seconds, running_since=since)
        )


def _time_of_stop(connection: sa.Connection, change: sa.Row) -> float:
    """A lost worker may have been noticed much later. Its lease is not stored, so it ends at the event before."""
    if not change.is_lost:
        return change.created_at
    events = _EVENTS.c
    earlier = sa.select(events.created_at).where(events.job_id == change.job_id, events.id < change.id)
    return connection.execute(earlier.order_by(events.id.desc()).limit(1)).scalar_one()


def downgrade() -> None:
    op.drop_column("jobs", "running_since")
    op.drop_column("jobs", "running_seconds")
