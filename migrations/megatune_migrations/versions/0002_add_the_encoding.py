"""Add the text encoding to files and uploads."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("files", sa.Column("encoding", sa.Text(), nullable=True))
    op.add_column("uploads", sa.Column("encoding", sa.Text(), nullable=True))


def downgrade() -> None:
    op.drop_column("uploads", "encoding")
    op.drop_column("files", "encoding")
