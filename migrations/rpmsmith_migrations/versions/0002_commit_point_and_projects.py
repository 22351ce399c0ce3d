"""Store whether a task has passed the commit point, and store projects as rows."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

NATIVE_PROJECT_PREFIX = "native project "  # of a name in `facts`


def upgrade() -> None:
    _add_commit_flag()
    _add_monotonic_deadline()
    _create_projects_table()
    op.add_column(
        "actions", sa.Column("is_queued_in_source", sa.Boolean(), nullable=False, server_default=sa.true())
    )


def _add_commit_flag() -> None:
    op.add_column("tasks", sa.Column("is_committed", sa.Boolean(), nullable=False, server_default=sa.false()))
    tasks = sa.table("tasks", sa.column("stage"), sa.column("stages"), sa.column("is_committed"))
    # `stages` maps each completed stage to its duration.
    has_completed_createrepo = sa.cast(tasks.c.stages, sa.Text).contains('"createrepo"')
    is_committed = (tasks.c.stage == "createrepo") | has_completed_createrepo
    op.execute(tasks.update().where(is_committed).values(is_committed=sa.true()))


def _add_monotonic_deadline() -> None:
    op.add_column("tasks", sa.Column("monotonic_deadline", sa.Double(), nullable=True))
    op.add_column("tasks", sa.Column("deadline_boot_id", sa.Text(), nullable=True))


def _create_projects_table() -> None:
    """Only native projects get rows here. The daemon imports the others from the results tree."""
    name_type = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
    projects = op.create_table(
        "projects",
        sa.Column("owner", name_type, primary_key=True),
        sa.Column("name", name_type, primary_key=True),
        sa.Column("origin", sa.String(32), nullable=True),
        sa.Column("storage", sa.String(32), nullable=False),
        sa.Column("is_resigning", sa.Boolean(), nullable=False),
    )
    facts = sa.table("facts", sa.column("name", sa.Text))
    is_native_project = facts.c.name.startswith(NATIVE_PROJECT_PREFIX)
    rows = []
    for entry in op.get_bind().scalars(sa.select(facts.c.name).where(is_native_project)):
        owner, name = entry.removeprefix(NATIVE_PROJECT_PREFIX).split("/")
        rows.append(
            {"owner": owner, "name": name, "origin": "native", "storage": "disk", "is_resigning": False}
        )
    op.bulk_insert(projects, rows)
    op.execute(facts.delete().where(is_native_project))
