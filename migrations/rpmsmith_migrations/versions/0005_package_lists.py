"""Store the packages that each repository lists. The daemon fills the tables from the repodata."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"

INTEGER = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
BYTEWISE_TEXT = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")


def upgrade() -> None:
    op.create_table(
        "package_lists",
        sa.Column("id", INTEGER, primary_key=True),
        sa.Column("project", sa.Text(), nullable=False),
        sa.Column("scope", sa.Text(), nullable=False, index=True),
        sa.Column("chroot", sa.Text(), nullable=False),
        sa.Column("devel", sa.Boolean(), nullable=False),
        sa.Column("chroot_url", sa.Text(), nullable=False),
        sa.Column("revision", sa.Text(), nullable=False),
        sa.Column("delivery", sa.String(32), nullable=True),
        sa.Index("package_lists_by_repository", "project", "chroot", "devel", unique=True),
    )
    op.create_table(
        "listed_packages",
        sa.Column("list_id", INTEGER, sa.ForeignKey("package_lists.id"), primary_key=True),
        sa.Column("href", BYTEWISE_TEXT, primary_key=True),
        sa.Column("name", BYTEWISE_TEXT, nullable=False),
        sa.Column("epoch", INTEGER, nullable=False),
        sa.Column("version", sa.Text(), nullable=False),
        sa.Column("release", sa.Text(), nullable=False),
        sa.Column("arch", BYTEWISE_TEXT, nullable=False),
        sa.Column("sha256", sa.Text(), nullable=True),
        sa.Column("version_key", BYTEWISE_TEXT, nullable=False),
        sa.Index("listed_packages_by_name", "list_id", "name", "arch", "version_key", "href"),
    )
