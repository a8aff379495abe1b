"""Let the queue hold evaluations and exports, and keep priorities, logs, sizes and sums."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.add_column("jobs", sa.Column("kind", sa.Text(), nullable=False, server_default="job"))
    op.add_column("jobs", sa.Column("priority", sa.BigInteger(), nullable=False, server_default="0"))
    op.add_column("jobs", sa.Column("integrations", sa.JSON()))
    op.add_column("jobs", sa.Column("outcome", sa.JSON()))
    op.add_column("files", sa.Column("sha256", sa.Text()))
    op.add_column("checkpoints", sa.Column("state_bytes", sa.BigInteger()))
    op.drop_column("inferences", "reasoning")  # it travels in `text`, with the rest of a reply
    op.create_table(
        "job_logs",
        sa.Column("job_id", sa.Text(), nullable=False),
        sa.Column("text", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(["job_id"], ["jobs.id"], name="fk_job_logs_job_id", ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("job_id", name="pk_job_logs"),
    )


def downgrade() -> None:
    op.drop_table("job_logs")
    op.add_column("inferences", sa.Column("reasoning", sa.Text(), nullable=False, server_default=""))
    op.drop_column("checkpoints", "state_bytes")
    op.drop_column("files", "sha256")
    for column in ("outcome", "integrations", "priority", "kind"):
        op.drop_column("jobs", column)
