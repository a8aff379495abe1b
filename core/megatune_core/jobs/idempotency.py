"""Tells a retried request for a job from a second request for the same job."""

import time
from dataclasses import dataclass, field

from sqlalchemy import select
from sqlalchemy.orm import Session

from megatune_core.db.tables import Job
from megatune_core.errors import ConflictError

_SDK_TIMEOUT_SECONDS = 600
_SDK_LONGEST_BACKOFF_SECONDS = 10


@dataclass(frozen=True, kw_only=True)
class RequestFingerprint:
    project: str
    digest: str  # of the body
    idempotency_key: str | None = None
    retry_count: int = 0
    client_timeout: float | None = None
    arrived_at: float = field(default_factory=time.time)

    def earlier_job(self, session: Session) -> Job | None:
        """The job that another try of this request has already made.

        OpenAI's SDK sends no Idempotency-Key, but it counts its retries in a header. So a retry matches a job with
        the same body that was made while the earlier tries could have run.
        """
        jobs = select(Job).filter_by(project=self.project).order_by(Job.id.desc()).limit(1)
        if self.idempotency_key is not None:
            job = session.scalar(jobs.filter_by(idempotency_key=self.idempotency_key))
            if job and job.request_digest != self.digest:
                raise ConflictError(
                    f"This Idempotency-Key made {job.kind} {job.id}, from a different body.",
                    code="idempotency_key_reused",
                )
            return job
        identical = jobs.filter_by(request_digest=self.digest)
        if self.retry_count == 0:
            # A slow first try can be overtaken by its own retry.
            return session.scalar(identical.where(Job.made_by_retry, Job.created_at >= self.arrived_at))
        each_try = (self.client_timeout or _SDK_TIMEOUT_SECONDS) + _SDK_LONGEST_BACKOFF_SECONDS
        return session.scalar(
            identical.where(Job.created_at >= self.arrived_at - self.retry_count * each_try)
        )
