"""What those outside the service are owed when a job's status changes."""

from sqlalchemy.orm import Session

from megatune_core.db.tables import Job


def announce(session: Session, job: Job) -> None:
    """Called in the transaction that changes the status, so that neither can happen without the other."""
