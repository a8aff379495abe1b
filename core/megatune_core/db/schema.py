"""Brings a database up to this release's tables."""

from collections.abc import Iterator
from contextlib import contextmanager

from alembic import command
from alembic.config import Config
from alembic.util import CommandError

from megatune_core.db.database import OUTAGES, Database, describe_outage
from megatune_core.errors import ServiceError


def migrate(db: Database) -> None:
    try:
        with alembic_config(db) as config:
            command.upgrade(config, "head")
    except OUTAGES as error:
        raise ServiceError(f"Cannot migrate the database: {describe_outage(error)}") from None
    except CommandError as error:
        raise ServiceError(f"The database was written by a newer release of MegaTune: {error}") from None


@contextmanager
def alembic_config(db: Database) -> Iterator[Config]:
    """For Alembic's commands, which then run in one transaction, one process at a time."""
    with db.engine.connect() as connection:
        if db.is_sqlite:
            # A batch migration drops the old table, which would cascade to every child row.
            connection.exec_driver_sql("PRAGMA foreign_keys=OFF")
            connection.exec_driver_sql("BEGIN IMMEDIATE")
        else:
            connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = 0")
            connection.exec_driver_sql("SELECT pg_advisory_xact_lock(0)")
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", "megatune_migrations:")
        try:
            yield config
            connection.commit()
        finally:
            connection.invalidate()  # its foreign keys are off, so it must not go back to the pool
