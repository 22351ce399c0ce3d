"""Store the storage of each task and action, and the packages of the builds in Pulp."""

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"

INTEGER = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
BYTEWISE_TEXT = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")


def upgrade() -> None:
    op.add_column("tasks", sa.Column("storage", sa.String(32), nullable=False, server_default="disk"))
    op.add_column("actions", sa.Column("storage", sa.String(32), nullable=True))
    op.create_table(
        "pulp_packages",
        sa.Column("repository", BYTEWISE_TEXT, primary_key=True),
        sa.Column("build_id", INTEGER, primary_key=True),
        sa.Column("file_name", sa.Text(), primary_key=True),
        sa.Column("prn", sa.Text(), nullable=False),
        sa.Index("pulp_packages_by_file_name", "repository", "file_name"),
    )
