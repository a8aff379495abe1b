"""Add webhook endpoints, their deliveries, and the runs of experiment trackers."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    op.create_table(
        "webhooks",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("project", sa.Text(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("url", sa.Text(), nullable=False),
        sa.Column("event_types", sa.JSON(), nullable=False),
        sa.Column("updated_at", sa.Double(), nullable=False),
        sa.Column("secret", sa.Text(), nullable=False),
        sa.Column("old_secret", sa.Text()),
        sa.Column("old_secret_expires_at", sa.Double()),
        sa.PrimaryKeyConstraint("id", name="pk_webhooks"),
    )
    op.create_index("ix_webhooks_project_id", "webhooks", ["project", "id"])
    op.create_table(
        "webhook_deliveries",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("project", sa.Text(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("webhook_id", sa.Text(), nullable=False),
        sa.Column("event_id", sa.Text(), nullable=False),
        sa.Column("event_type", sa.Text(), nullable=False),
        sa.Column("job_id", sa.Text(), nullable=False),
        sa.Column("status", sa.Text(), nullable=False),
        sa.Column("attempted_at", sa.Double()),
        sa.Column("status_code", sa.BigInteger()),
        sa.Column("error", sa.Text()),
        sa.Column("retries", sa.BigInteger(), nullable=False, server_default="0"),
        sa.Column("deferred_until", sa.Double()),
        sa.ForeignKeyConstraint(
            ["webhook_id"], ["webhooks.id"], name="fk_webhook_deliveries_webhook_id", ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("id", name="pk_webhook_deliveries"),
    )
    op.create_index("ix_webhook_deliveries_webhook_id_id", "webhook_deliveries", ["webhook_id", "id"])
    op.create_index(
        "ix_webhook_deliveries_status_attempted_at", "webhook_deliveries", ["status", "attempted_at"]
    )
    op.create_table(
        "tracker_runs",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("job_id", sa.Text(), nullable=False),
        sa.Column("position", sa.BigInteger(), nullable=False),
        sa.Column("is_pending", sa.Boolean(), nullable=False),
        sa.Column("attempt", sa.BigInteger(), nullable=False),
        sa.Column("has_opened", sa.Boolean(), nullable=False),
        sa.Column("has_warned", sa.Boolean(), nullable=False),
        sa.Column("sent_step", sa.BigInteger(), nullable=False),
        sa.Column("sent_names", sa.JSON(), nullable=False),
        sa.Column("retries", sa.BigInteger(), nullable=False, server_default="0"),
        sa.Column("deferred_until", sa.Double()),
        sa.ForeignKeyConstraint(["job_id"], ["jobs.id"], name="fk_tracker_runs_job_id", ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("id", name="pk_tracker_runs"),
    )
    op.create_index("ix_tracker_runs_job_id", "tracker_runs", ["job_id"])
    op.create_index("ix_tracker_runs_is_pending", "tracker_runs", ["is_pending"])


def downgrade() -> None:
    for table in ("tracker_runs", "webhook_deliveries", "webhooks"):
        op.drop_table(table)
