"""Alembic's entry point. `megatune_core.db.schema` supplies the connection, already in a transaction."""

from typing import Any, Literal

from alembic import context
from sqlalchemy import TypeDecorator

from megatune_core.db import integration_tables  # noqa: F401 (it adds its tables to the metadata)
from megatune_core.db.tables import Table


def render_plain_types(kind: str, item: Any, _: Any) -> str | Literal[False]:
    """A migration must not import the service's code, which will change after it is written."""
    if kind == "type" and isinstance(item, TypeDecorator):
        return f"sa.{type(item.impl).__name__}()"
    return False


context.configure(
    connection=context.config.attributes["connection"],
    target_metadata=Table.metadata,
    render_as_batch=True,
    render_item=render_plain_types,
)
context.run_migrations()
