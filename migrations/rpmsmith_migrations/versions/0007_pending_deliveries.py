"""Store the delivery of a bus message for each broker."""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"

INTEGER = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    op.create_table(
        "pending_deliveries",
        sa.Column("broker", sa.Text(), primary_key=True),
        sa.Column(
            "message_id",
            INTEGER,
            sa.ForeignKey("outbox.id", ondelete="CASCADE"),
            primary_key=True,
            index=True,
        ),
        sa.Column("has_failed", sa.Boolean(), nullable=False, server_default=sa.false()),
    )
    op.execute(
        "INSERT INTO pending_deliveries (broker, message_id) "
        "SELECT 'default', id FROM outbox WHERE delivery = 'waiting' AND destination = 'bus'"
    )
