"""`python -m megatune_migrations "Add a column"` drafts the migration that the tables now need."""

import sys
from tempfile import TemporaryDirectory

from alembic import command
from alembic.script import ScriptDirectory

from megatune_core.db.database import Database
from megatune_core.db.schema import alembic_config, migrate
from megatune_core.settings import Settings


def draft(message: str) -> None:
    with TemporaryDirectory() as folder:
        db = Database(Settings(database_url=f"sqlite:///{folder}/draft.db"))
        migrate(db)
        with alembic_config(db) as config:
            number = int(ScriptDirectory.from_config(config).get_current_head() or 0) + 1
            command.revision(config, message, autogenerate=True, rev_id=f"{number:04}")


if __name__ == "__main__":
    draft(sys.argv[1])
