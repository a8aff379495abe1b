"""When a job's status changes, stores the webhook deliveries and tracker updates for `integrations` to send."""

from sqlalchemy import select, update
from sqlalchemy.orm import Session

from megatune_core.db.integration_tables import Delivery, TrackerRun, Webhook
from megatune_core.db.tables import Job, Kind, new_id

EVENT_TYPES = {status: f"fine_tuning.job.{status}" for status in ("succeeded", "failed", "cancelled")}


def announce(session: Session, job: Job) -> None:
    """Called in the transaction that changes the status, so that neither can happen without the other."""
    if job.kind != Kind.TRAINING:
        return
    if event_type := EVENT_TYPES.get(job.status):
        _add_deliveries(session, job, event_type)
    if job.integrations:
        _mark_tracker_runs(session, job)


def _add_deliveries(session: Session, job: Job, event_type: str) -> None:
    # Without the lock, deleting an endpoint at this moment would break the foreign key, and this transaction.
    endpoints = select(Webhook).filter_by(project=job.project).with_for_update(read=True, key_share=True)
    event = {"project": job.project, "event_id": new_id("evt_"), "event_type": event_type, "job_id": job.id}
    for endpoint in session.scalars(endpoints).all():
        if event_type in endpoint.event_types:
            session.add(Delivery(id=new_id("wh_"), webhook_id=endpoint.id, **event))


def _mark_tracker_runs(session: Session, job: Job) -> None:
    """A job gets its runs when it first starts, so one that never trains leaves nothing in a tracker."""
    mark = update(TrackerRun).filter_by(job_id=job.id).values(is_pending=True, retries=0)
    has_runs = session.scalars(mark.returning(TrackerRun.id)).all()
    if job.status == "running" and not has_runs:
        for position, _ in enumerate(job.integrations or ()):
            session.add(TrackerRun(id=f"{job.id}-{position}", job_id=job.id, position=position))
