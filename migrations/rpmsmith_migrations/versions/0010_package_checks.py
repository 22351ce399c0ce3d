"""Store each repository's last check of whether its packages can be installed."""

import sqlalchemy as sa
from alembic import op

revision = "0010"
down_revision = "0009"


def upgrade() -> None:
    op.add_column("package_lists", sa.Column("last_check", sa.JSON(), nullable=True))
