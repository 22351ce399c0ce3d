"""Let a lease outlast its failed task."""

import sqlalchemy as sa
from alembic import op

revision = "0009"
down_revision = "0008"


def upgrade() -> None:
    op.add_column("leases", sa.Column("kept_until", sa.Double(), nullable=True))
