"""The service's tables. Times are Unix seconds; ids sort by age."""

import secrets
import time
from enum import StrEnum
from typing import Any, ClassVar

from sqlalchemy import (
    BigInteger,
    ColumnElement,
    Double,
    ForeignKey,
    Index,
    Integer,
    MetaData,
    UniqueConstraint,
    or_,
    true,
)
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from megatune_core.db.columns import Now, SafeJson, SafeText

Json = dict[str, Any]


def new_id(prefix: str) -> str:
    return f"{prefix}{time.time_ns() // 1000:014x}{secrets.token_hex(5)}"


class Table(DeclarativeBase):
    metadata = MetaData(
        naming_convention={
            "ix": "ix_%(table_name)s_%(column_0_N_name)s",
            "uq": "uq_%(table_name)s_%(column_0_N_name)s",
            "fk": "fk_%(table_name)s_%(column_0_name)s",
            "pk": "pk_%(table_name)s",
        }
    )
    type_annotation_map: ClassVar = {
        str: SafeText,
        int: BigInteger,
        float: Double,
        Json: SafeJson,
        list[Json]: SafeJson,
    }


class Owned(Table):
    """A row that only its project's keys can see."""

    __abstract__ = True

    id: Mapped[str] = mapped_column(primary_key=True, sort_order=-1)
    project: Mapped[str] = mapped_column(sort_order=-1)
    created_at: Mapped[float] = mapped_column(default=time.time, sort_order=-1)


class Retried:
    """A row whose work is put off until `deferred_until` after a transient fault."""

    retries: Mapped[int] = mapped_column(default=0, server_default="0")
    deferred_until: Mapped[float | None]

    @classmethod
    def is_due(cls) -> ColumnElement[bool]:
        return or_(cls.deferred_until.is_(None), cls.deferred_until <= Now())


def _job_id(**options: Any) -> Mapped[str]:
    return mapped_column(ForeignKey("jobs.id", ondelete="CASCADE"), **options)


class ApiKey(Owned):
    __tablename__ = "api_keys"

    name: Mapped[str]
    digest: Mapped[str] = mapped_column(unique=True)
    hint: Mapped[str]
    revoked_at: Mapped[float | None]


class File(Owned, Retried):
    __tablename__ = "files"
    __table_args__ = (Index(None, "project", "id"),)

    filename: Mapped[str]
    purpose: Mapped[str]
    bytes: Mapped[int]
    status: Mapped[str] = mapped_column(index=True)
    status_details: Mapped[str | None]
    expires_at: Mapped[float | None]
    encoding: Mapped[str | None]  # as the user named it; None has the engine detect it
    sha256: Mapped[str | None]  # None in a file of the first release

    @staticmethod
    def key_of(file_id: str) -> str:
        return f"files/{file_id}"

    @property
    def key(self) -> str:
        return self.key_of(self.id)


class Upload(Owned):
    __tablename__ = "uploads"

    filename: Mapped[str]
    bytes: Mapped[int]
    status: Mapped[str]
    parts: Mapped[Json] = mapped_column(default=dict)  # sizes, by part id
    expires_at: Mapped[float]
    file_lifetime: Mapped[int | None]
    encoding: Mapped[str | None]
    file_id: Mapped[str | None]

    @property
    def key(self) -> str:
        return f"uploads/{self.id}"


class Kind(StrEnum):
    TRAINING = "job"
    EVALUATION = "evaluation"
    EXPORT = "export"


class Job(Owned, Retried):
    """Queued work of any kind. All kinds share one queue, one lease and one lifecycle."""

    __tablename__ = "jobs"
    __table_args__ = (
        Index(None, "project", "id"),
        Index(None, "status", "id"),
        UniqueConstraint("project", "idempotency_key"),
    )

    # What was asked for.
    kind: Mapped[str] = mapped_column(default=Kind.TRAINING, server_default=Kind.TRAINING)
    priority: Mapped[int] = mapped_column(default=0, server_default="0")
    integrations: Mapped[list[Json] | None]
    recipe: Mapped[Json]
    name: Mapped[str] = mapped_column(unique=True)  # of the model that it will make
    suffix: Mapped[str | None]
    labels: Mapped[Json | None]
    idempotency_key: Mapped[str | None]
    request_digest: Mapped[str] = mapped_column(index=True)
    made_by_retry: Mapped[bool] = mapped_column(default=False)

    # Where it stands. Only `lifecycle` and `leases` write these.
    status: Mapped[str]
    is_checked: Mapped[bool] = mapped_column(server_default=true())  # it has left `validating_files`
    pause_requested: Mapped[bool] = mapped_column(default=False)
    attempt: Mapped[int] = mapped_column(default=0)
    crashes: Mapped[int] = mapped_column(default=0)  # since its last resumable checkpoint
    worker_id: Mapped[str | None]
    lease_expires_at: Mapped[float | None]
    started_at: Mapped[float | None]
    finished_at: Mapped[float | None]
    running_since: Mapped[float | None]  # by the database's clock, as the lease is
    running_seconds: Mapped[float] = mapped_column(default=0, server_default="0")  # of ended attempts
    error: Mapped[Json | None]

    # What the work has reported.
    resolved_hyperparameters: Mapped[Json | None]
    revision: Mapped[str | None]
    memory: Mapped[Json | None]
    total_steps: Mapped[int | None]
    step: Mapped[int] = mapped_column(default=0)
    trained_tokens: Mapped[int | None]
    progress: Mapped[Json | None]
    latest_metrics: Mapped[Json] = mapped_column(default=dict)
    estimated_finish: Mapped[float | None]
    result_file_id: Mapped[str | None]
    outcome: Mapped[Json | None]  # an evaluation's `results`; an export's `checkpoint_id` and `hub_url`

    @property
    def phase(self) -> str | None:
        """What a running job is doing, such as `starting` or `waiting_for_space`."""
        return (self.progress or {}).get("phase")

    @staticmethod
    def key_of(job_id: str) -> str:
        return f"jobs/{job_id}"


class JobInput(Table):
    """A file or checkpoint that a job reads."""

    __tablename__ = "job_inputs"

    job_id: Mapped[str] = _job_id(primary_key=True)
    input_id: Mapped[str] = mapped_column(primary_key=True, index=True)


class CapacityFailure(Table):
    """A worker that has found a job too large for its hardware."""

    __tablename__ = "misfits"

    job_id: Mapped[str] = _job_id(primary_key=True)
    worker_id: Mapped[str] = mapped_column(primary_key=True)


class JobLog(Table):
    """The end of what a job's processes have printed."""

    __tablename__ = "job_logs"

    job_id: Mapped[str] = _job_id(primary_key=True)
    text: Mapped[str]


class Event(Table):
    """Written only under its job's row lock, so that one job's ids are committed in order."""

    __tablename__ = "events"
    __table_args__ = (Index(None, "job_id", "id"), {"sqlite_autoincrement": True})

    id: Mapped[int] = mapped_column(BigInteger().with_variant(Integer, "sqlite"), primary_key=True)
    job_id: Mapped[str] = _job_id()
    created_at: Mapped[float] = mapped_column(default=time.time)
    level: Mapped[str]
    message: Mapped[str]
    data: Mapped[Json] = mapped_column(default=dict)
    step: Mapped[int | None]  # set on events that quote the curves


class Metric(Table):
    """One step's values. The other columns are derived from them, so that thinning a curve reads only an index."""

    __tablename__ = "metrics"
    __table_args__ = (Index("ix_metrics_outline", "job_id", "step", "loss", "grad_norm", "landmark", "peak"),)

    job_id: Mapped[str] = _job_id(primary_key=True)
    step: Mapped[int] = mapped_column(primary_key=True)
    loss: Mapped[float | None]
    grad_norm: Mapped[float | None]
    landmark: Mapped[bool]  # the step was validated, or it diverged
    peak: Mapped[bool] = mapped_column(default=False)  # an extreme of its 128 steps: see `curves`
    values: Mapped[Json]


class SampleSet(Table):
    __tablename__ = "samples"

    job_id: Mapped[str] = _job_id(primary_key=True)
    step: Mapped[int] = mapped_column(primary_key=True)
    samples: Mapped[list[Json]]


class Checkpoint(Owned):
    __tablename__ = "checkpoints"

    job_id: Mapped[str] = _job_id(index=True)
    name: Mapped[str] = mapped_column(unique=True)
    step: Mapped[int]
    key: Mapped[str]
    kind: Mapped[str]
    base_id: Mapped[str | None] = mapped_column(index=True)  # the checkpoint that this adapter sits on
    final: Mapped[bool]
    resumable: Mapped[bool]
    files: Mapped[list[Json]]
    state_bytes: Mapped[int | None]  # of `state/`. The first release left it None: see `space`
    metrics: Mapped[Json]


class Worker(Table):
    __tablename__ = "workers"

    id: Mapped[str] = mapped_column(primary_key=True)
    hostname: Mapped[str]
    device: Mapped[str]
    machine: Mapped[Json]
    started_at: Mapped[float]
    last_seen_at: Mapped[float]
    alive_until: Mapped[float]
    # The model that it keeps loaded for chats and grades, and whose it is.
    warm_project: Mapped[str | None]
    warm_model: Mapped[str | None]


class Inference(Owned):
    """A short request that needs a worker: a chat reply, or a reward model's grade."""

    __tablename__ = "inferences"

    kind: Mapped[str]
    model: Mapped[str]
    models: Mapped[Json]  # references, by name
    arguments: Mapped[Json]
    wanted_until: Mapped[float]
    worker_id: Mapped[str | None]
    text: Mapped[str] = mapped_column(default="")  # the pieces that the API has not yet collected
    result: Mapped[Json | None]
    error: Mapped[Json | None]
