"""Store private projects, read-only tokens, each build's token and labels, and the audit log."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"

INTEGER = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    op.add_column(
        "projects", sa.Column("is_private", sa.Boolean(), nullable=False, server_default=sa.false())
    )
    op.create_index("ix_projects_is_private", "projects", ["is_private"])
    op.add_column(
        "tokens", sa.Column("is_read_only", sa.Boolean(), nullable=False, server_default=sa.false())
    )
    _extend_builds()
    _add_message_scopes()
    _create_labels_table()
    _create_audit_table()


def _extend_builds() -> None:
    for name in ("owner", "scope"):
        op.add_column("builds", sa.Column(name, sa.Text(), nullable=False, server_default=""))
    op.add_column("builds", sa.Column("token_name", sa.Text(), nullable=True))
    op.add_column("builds", sa.Column("retry_of", INTEGER, nullable=True))
    builds, connection = sa.table("builds", *map(sa.column, ("project", "owner", "scope"))), op.get_bind()
    rows = [
        {"name": project, "owner": project.partition("/")[0], "scope": project.partition(":")[0]}
        for project in connection.scalars(sa.select(builds.c.project).distinct())
    ]
    if rows:
        connection.execute(builds.update().where(builds.c.project == sa.bindparam("name")), rows)
    op.create_index("builds_by_owner", "builds", ["owner", "id"])
    op.create_index("builds_by_package", "builds", ["package", "id"])


def _add_message_scopes() -> None:
    op.add_column("outbox", sa.Column("scope", sa.Text(), nullable=False, server_default=""))
    outbox = sa.table("outbox", sa.column("scope"), sa.column("destination"), sa.column("body", sa.JSON))
    scope = outbox.c.body["owner"].as_string() + "/" + outbox.c.body["copr"].as_string()
    op.execute(outbox.update().where(outbox.c.destination == "bus").values(scope=sa.func.coalesce(scope, "")))


def _create_labels_table() -> None:
    op.create_table(
        "labels",
        sa.Column("build_id", INTEGER, sa.ForeignKey("builds.id", ondelete="CASCADE"), primary_key=True),
        sa.Column("key", sa.Text(), primary_key=True),
        sa.Column("value", sa.Text(), nullable=False),
        sa.Index("labels_by_value", "key", "value", "build_id"),
    )


def _create_audit_table() -> None:
    op.create_table(
        "audit_log",
        sa.Column("id", INTEGER, primary_key=True),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("token_name", sa.Text(), nullable=True),
        sa.Column("operation", sa.Text(), nullable=False),
        sa.Column("target", sa.Text(), nullable=False),
        sa.Column("owner", sa.Text(), nullable=True),
        sa.Column("scope", sa.Text(), nullable=True),
        sa.Column("outcome", sa.Text(), nullable=False),
        sa.Column("status", INTEGER, nullable=True),
        sa.Column("action_id", INTEGER, nullable=True, index=True),
        sa.Index("audit_log_by_owner", "owner", "id"),
        sa.Index("audit_log_by_scope", "scope", "id"),
        sqlite_autoincrement=True,
    )
