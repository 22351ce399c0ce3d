"""Store the outage that a task or an action waits for, and keep a frontend's failed actions."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"

INTEGER = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    op.add_column("tasks", sa.Column("outage", sa.Text(), nullable=True))
    for column in (
        sa.Column("crash_count", INTEGER, nullable=False, server_default="0"),
        sa.Column("outage", sa.Text(), nullable=True),
        sa.Column("outage_count", INTEGER, nullable=False, server_default="0"),
        sa.Column("retry_at", sa.Double(), nullable=False, server_default="0"),
        sa.Column("is_reported", sa.Boolean(), nullable=False, server_default=sa.false()),
    ):
        op.add_column("actions", column)
