"""Let jobs and files wait out a passing fault, and remember which jobs have been checked."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    for table in ("jobs", "files"):
        op.add_column(table, sa.Column("retries", sa.BigInteger(), nullable=False, server_default="0"))
        op.add_column(table, sa.Column("deferred_until", sa.Double()))
    op.add_column("jobs", sa.Column("is_checked", sa.Boolean(), nullable=False, server_default=sa.true()))
    op.execute("UPDATE jobs SET is_checked = (status != 'validating_files')")
    # These files were refused for a timeout or a full disk, and not for what they hold.
    op.execute(
        "UPDATE files SET status = 'uploaded', status_details = NULL "
        "WHERE status = 'error' AND status_details LIKE 'The file could not be checked.%'"
    )


def downgrade() -> None:
    op.drop_column("jobs", "is_checked")
    for table in ("jobs", "files"):
        op.drop_column(table, "deferred_until")
        op.drop_column(table, "retries")
