"""The tables of webhooks and experiment trackers."""

import time
from enum import StrEnum

from sqlalchemy import ForeignKey, Index
from sqlalchemy.orm import Mapped, mapped_column

from megatune_core.db.columns import SafeJson
from megatune_core.db.tables import Owned, Retried, Table


class Webhook(Owned):
    """An endpoint. Its secrets are stored as they are, because signing needs them."""

    __tablename__ = "webhooks"
    __table_args__ = (Index(None, "project", "id"),)

    name: Mapped[str]
    url: Mapped[str]
    event_types: Mapped[list[str]] = mapped_column(SafeJson)
    updated_at: Mapped[float] = mapped_column(default=time.time)
    secret: Mapped[str]
    old_secret: Mapped[str | None]
    old_secret_expires_at: Mapped[float | None]


class DeliveryStatus(StrEnum):
    PENDING = "pending"
    DELIVERED = "delivered"
    FAILED = "failed"


class Delivery(Owned, Retried):
    """One event for one endpoint. `deferred_until` is also the lease of the process that is sending it."""

    __tablename__ = "webhook_deliveries"
    __table_args__ = (Index(None, "webhook_id", "id"), Index(None, "status", "attempted_at"))

    webhook_id: Mapped[str] = mapped_column(ForeignKey("webhooks.id", ondelete="CASCADE"))
    event_id: Mapped[str]
    event_type: Mapped[str]
    job_id: Mapped[str]  # no foreign key: the event is still owed once its job has been deleted
    status: Mapped[str] = mapped_column(default=DeliveryStatus.PENDING)

    # Of the last attempt.
    attempted_at: Mapped[float | None]
    status_code: Mapped[int | None]
    error: Mapped[str | None]


class TrackerRun(Table, Retried):
    """One of a job's `integrations`. `deferred_until` is also the lease of the process that is writing to it."""

    __tablename__ = "tracker_runs"

    id: Mapped[str] = mapped_column(primary_key=True)
    job_id: Mapped[str] = mapped_column(ForeignKey("jobs.id", ondelete="CASCADE"), index=True)
    position: Mapped[int]  # in the job's list
    is_pending: Mapped[bool] = mapped_column(default=True, index=True)  # something is still to be sent
    attempt: Mapped[int] = mapped_column(default=0)
    has_opened: Mapped[bool] = mapped_column(default=False)
    has_warned: Mapped[bool] = mapped_column(default=False)

    # The last step that the tracker has stored, and which of that step's values.
    sent_step: Mapped[int] = mapped_column(default=-1)
    sent_names: Mapped[list[str]] = mapped_column(SafeJson, default=list)
