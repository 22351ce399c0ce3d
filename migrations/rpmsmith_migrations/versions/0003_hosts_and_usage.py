"""Store the state of builder hosts, each task's builder, and each project's usage."""

from collections import Counter, defaultdict

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.add_column("tasks", sa.Column("builder_pool", sa.Text(), nullable=True))
    op.add_column("tasks", sa.Column("builder_host", sa.Text(), nullable=True))
    op.add_column("workers", sa.Column("pool_hosts", sa.JSON(), nullable=False, server_default="{}"))
    _create_hosts_table()
    _create_usage_table()


def _create_hosts_table() -> None:
    op.create_table(
        "hosts",
        sa.Column("name", sa.Text(), primary_key=True),
        sa.Column("is_disabled", sa.Boolean(), nullable=False),
        sa.Column("down_since", sa.Double(), nullable=True),
        sa.Column("suspended_until", sa.Double(), nullable=False),
        sa.Column("checked_at", sa.Double(), nullable=True),
        sa.Column("last_error", sa.Text(), nullable=True),
        sa.Column("last_error_at", sa.Double(), nullable=True),
        sa.Column("lost_pools", sa.JSON(), nullable=False),
    )
    # A host that is still down is suspended again at its next failure.
    op.execute("DELETE FROM facts WHERE name = 'hosts set aside'")


def _create_usage_table() -> None:
    """The totals start from the tasks that still exist. The daemon measures the disk usage."""
    name_type = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
    integer_type = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
    usage = op.create_table(
        "project_usage",
        sa.Column("project", name_type, primary_key=True),
        sa.Column("owner", name_type, nullable=False),
        sa.Column("task_count", integer_type, nullable=False),
        sa.Column("builder_seconds", sa.Double(), nullable=False),
        sa.Column("disk_bytes", integer_type, nullable=False),
        sa.Column("measured_at", sa.Double(), nullable=False, index=True),
        sa.Column("change_count", integer_type, nullable=False, index=True),
    )
    tasks = sa.table(
        "tasks", sa.column("scope"), sa.column("stages", sa.JSON), *map(sa.column, ("started_at", "ended_at"))
    )
    query = sa.select(tasks.c.scope, tasks.c.stages).where(
        tasks.c.started_at.is_not(None), tasks.c.ended_at.is_not(None)
    )
    task_counts, seconds = Counter[str](), defaultdict[str, float](float)
    for project, stages in op.get_bind().execute(query, execution_options={"yield_per": 1000}):
        task_counts[project] += 1
        seconds[project] += stages.get("build", 0) + stages.get("download", 0)
    rows = [
        {
            "project": project,
            "owner": project.partition("/")[0],
            "task_count": task_count,
            "builder_seconds": seconds[project],
            **dict.fromkeys(("disk_bytes", "measured_at", "change_count"), 0),
        }
        for project, task_count in task_counts.items()
    ]
    op.bulk_insert(usage, rows)
