"""Sessions on SQLite or PostgreSQL, and the look-ups that keep projects apart."""

import re
import sqlite3
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from sqlalchemy import URL, Engine, create_engine, event, func, make_url, select, text
from sqlalchemy.exc import ArgumentError, InterfaceError, InternalError, OperationalError
from sqlalchemy.exc import TimeoutError as PoolTimeoutError
from sqlalchemy.orm import Session

from megatune_core.db.reserve import Reserve
from megatune_core.db.tables import Job, Kind, Owned
from megatune_core.errors import NotFoundError, ServiceError
from megatune_core.settings import Settings

Row = TypeVar("Row", bound=Owned)

OUTAGES = (OperationalError, InterfaceError, InternalError, PoolTimeoutError)  # worth trying again

_POSTGRESQL_DISK_FULL = "53100"

# Older releases can corrupt a write-ahead log that several processes share.
_WAL_IS_SAFE = sqlite3.sqlite_version_info >= (3, 51, 3)


class Database:
    def __init__(self, settings: Settings) -> None:
        url = _parse(settings.database)
        self.is_sqlite = url.get_backend_name() == "sqlite"
        self.engine = _open_sqlite(url) if self.is_sqlite else _open_postgresql(url, settings.lease_seconds)
        # Each read sees the newest commits either way, so a transaction would only add two round trips.
        self.reader = self.engine
        if not self.is_sqlite:
            self.reader = _open_postgresql(url, settings.lease_seconds, isolation_level="AUTOCOMMIT")
        # PostgreSQL's files are out of reach, but on one machine they often share the data folder's disk.
        self.reserve = Reserve(Path(url.database or "").parent if self.is_sqlite else settings.data_dir)

    def read(self) -> Session:
        return Session(self.reader)

    def find(self, table: type[Row], project: str, row_id: str) -> Row:
        with self.read() as session:
            return find(session, table, project, row_id)

    def close(self) -> None:
        self.engine.dispose()
        self.reader.dispose()

    @contextmanager
    def write(self, lock: str | None = None, *, frees_space: bool = False) -> Iterator[Session]:
        """One transaction. Those that name the same `lock` run one at a time; on SQLite, all do.

        `frees_space` marks a cancel or a delete, which on a full disk may use the last of the reserved space.
        """
        self.reserve.make_room(frees_space)
        with Session(self.engine, expire_on_commit=False) as session, session.begin():
            if self.is_sqlite:
                # A deferred transaction that reads and then writes can lose an update.
                session.execute(text("BEGIN IMMEDIATE"))
            elif lock is not None:
                session.execute(select(func.pg_advisory_xact_lock(zlib.crc32(lock.encode()))))
            yield session


def find(session: Session, table: type[Row], project: str, row_id: str, *, lock: bool = False) -> Row:
    """Another project's row looks exactly like a missing one."""
    row = session.get(table, row_id, with_for_update=lock or None)
    if row is None or row.project != project:
        raise NotFoundError(f"No {table.__name__.lower()} has the id {row_id!r}.")
    return row


def find_job(
    session: Session, project: str, job_id: str, kind: Kind = Kind.TRAINING, *, lock: bool = False
) -> Job:
    """Like `find`. A job of another kind also looks like a missing one."""
    job = session.get(Job, job_id, with_for_update=lock or None)
    if job is None or (job.project, job.kind) != (project, kind):
        raise NotFoundError(f"No {kind} has the id {job_id!r}.")
    return job


def is_full(error: BaseException | None) -> bool:
    """Whether an outage is a full disk, in which case reads and writes in place still work."""
    cause = getattr(error, "orig", None)
    is_sqlite_full = getattr(cause, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL
    return is_sqlite_full or getattr(cause, "sqlstate", None) == _POSTGRESQL_DISK_FULL


def describe_outage(error: BaseException | None) -> str:
    """The driver's own first line, without the statement and its parameters."""
    return str(getattr(error, "orig", error)).partition("\n")[0]


def _parse(address: str) -> URL:
    try:
        url = make_url(re.sub(r"^postgres(ql)?://", "postgresql+psycopg://", address))
    except (ArgumentError, ValueError):
        url = None
    if url is None or url.get_backend_name() not in ("sqlite", "postgresql"):
        raise ServiceError("MEGATUNE_DATABASE_URL must be a postgresql:// or sqlite:/// URL.")
    return url


def _open_sqlite(url: URL) -> Engine:
    engine = create_engine(
        url,
        connect_args={"timeout": 30, "isolation_level": None},
        pool_size=10,
        max_overflow=-1,
        hide_parameters=True,
    )

    @event.listens_for(engine, "connect")
    def configure(connection: Any, _: Any) -> None:
        connection.execute("PRAGMA foreign_keys=ON")
        # Either journal keeps its space between transactions, so a lease can be renewed on a full disk.
        connection.execute(f"PRAGMA journal_mode={'WAL' if _WAL_IS_SAFE else 'PERSIST'}")
        connection.execute(f"PRAGMA journal_size_limit={8 * 2**20}")

    return engine


def _open_postgresql(url: URL, lease_seconds: float, **options: Any) -> Engine:
    try:
        engine = create_engine(
            url,
            connect_args={"connect_timeout": 10, "tcp_user_timeout": 30_000},
            pool_size=10,
            max_overflow=5,
            pool_use_lifo=True,
            pool_pre_ping=True,
            hide_parameters=True,
            **options,
        )
    except ImportError:
        raise ServiceError("PostgreSQL needs its driver: pip install 'megatune[postgres]'.") from None

    @event.listens_for(engine, "connect")
    def configure(connection: Any, _: Any) -> None:
        # A worker that freezes inside a transaction must not keep its job's row locked.
        connection.execute(f"SET idle_in_transaction_session_timeout = {int(lease_seconds * 1000)}")
        connection.commit()

    return engine
