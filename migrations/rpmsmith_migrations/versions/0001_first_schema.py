"""The first schema."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

NUMBER = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    op.create_table(
        "actions",
        sa.Column("id", NUMBER, nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("frontend_id", NUMBER, nullable=True),
        sa.Column("arguments", sa.JSON(), nullable=False),
        sa.Column("owner", sa.Text(), nullable=False),
        sa.Column("scope", sa.Text(), nullable=False),
        sa.Column("source", sa.Text(), nullable=True),
        sa.Column("exclusive", sa.Boolean(), nullable=False),
        sa.Column("build_id", NUMBER, nullable=True),
        sa.Column("rank", NUMBER, nullable=False),
        sa.Column("state", sa.String(32), nullable=False),
        sa.Column("worker_id", sa.Text(), nullable=True),
        sa.Column("token", NUMBER, nullable=False),
        sa.Column("slot", sa.Text(), nullable=True),
        sa.Column("error", sa.Text(), nullable=True),
        sa.Column("result", sa.JSON(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
        sa.UniqueConstraint("frontend_id"),
        sqlite_autoincrement=True,
    )
    op.create_index("actions_by_scope", "actions", ["state", "scope", "id"], unique=False)
    op.create_index("actions_by_source", "actions", ["state", "source", "id"], unique=False)
    op.create_table(
        "builds",
        sa.Column("id", NUMBER, autoincrement=False, nullable=False),
        sa.Column("project", sa.Text(), nullable=False),
        sa.Column("package", sa.Text(), nullable=True),
        sa.Column("version", sa.Text(), nullable=True),
        sa.Column("submitter", sa.Text(), nullable=True),
        sa.Column("state", sa.String(32), nullable=False),
        sa.Column("request", sa.JSON(), nullable=False),
        sa.Column("upload", sa.Text(), nullable=True),
        sa.Column("idempotency_key", sa.Text(), nullable=True),
        sa.Column("submitted_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
        sa.UniqueConstraint("idempotency_key"),
    )
    op.create_index("builds_by_project", "builds", ["project", "id"], unique=False)
    op.create_index("builds_by_state", "builds", ["state", "id"], unique=False)
    op.create_index(op.f("ix_builds_upload"), "builds", ["upload"], unique=False)
    op.create_table(
        "facts",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("value", sa.JSON(), nullable=False),
        sa.PrimaryKeyConstraint("name"),
    )
    op.create_table(
        "leases",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("task_id", NUMBER, nullable=True),
        sa.Column("pool", sa.Text(), nullable=False),
        sa.Column("handle", sa.JSON(), nullable=False),
        sa.Column("changed_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
        sa.UniqueConstraint("task_id"),
    )
    op.create_table(
        "outbox",
        sa.Column("id", NUMBER, nullable=False),
        sa.Column("uuid", sa.Text(), nullable=False),
        sa.Column("destination", sa.Text(), nullable=False),
        sa.Column("build_id", NUMBER, nullable=False),
        sa.Column("task_key", sa.Text(), nullable=False),
        sa.Column("topic", sa.Text(), nullable=False),
        sa.Column("body", sa.JSON(), nullable=False),
        sa.Column("delivery", sa.String(32), nullable=False),
        sa.Column("tries", NUMBER, nullable=False),
        sa.Column("doubted_at", sa.Double(), nullable=True),
        sa.Column("error", sa.Text(), nullable=True),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
        sqlite_autoincrement=True,
    )
    op.create_index(op.f("ix_outbox_build_id"), "outbox", ["build_id"], unique=False)
    op.create_index("outbox_by_delivery", "outbox", ["delivery", "destination", "id"], unique=False)
    op.create_table(
        "tokens",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("digest", sa.Text(), nullable=False),
        sa.Column("owners", sa.JSON(), nullable=False),
        sa.PrimaryKeyConstraint("name"),
        sa.UniqueConstraint("digest"),
    )
    op.create_table(
        "workers",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("host", sa.Text(), nullable=False),
        sa.Column("pid", NUMBER, nullable=False),
        sa.Column("slots", NUMBER, nullable=False),
        sa.Column("action_slots", NUMBER, nullable=False),
        sa.Column("pools", sa.JSON(), nullable=False),
        sa.Column("paused", sa.Text(), nullable=True),
        sa.Column("heartbeat_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_table(
        "tasks",
        sa.Column("id", NUMBER, nullable=False),
        sa.Column("build_id", NUMBER, nullable=False),
        sa.Column("key", sa.Text(), nullable=False),
        sa.Column("chroot", sa.Text(), nullable=False),
        sa.Column("folder", sa.Text(), nullable=False),
        sa.Column("timeout", NUMBER, nullable=False),
        sa.Column("record", sa.JSON(), nullable=False),
        sa.Column("devel", sa.Boolean(), nullable=False),
        sa.Column("state", sa.String(32), nullable=False),
        sa.Column("origin", sa.Text(), nullable=False),
        sa.Column("arch", sa.Text(), nullable=True),
        sa.Column("owner", sa.Text(), nullable=False),
        sa.Column("scope", sa.Text(), nullable=False),
        sa.Column("sandbox", sa.Text(), nullable=False),
        sa.Column("tags", sa.JSON(), nullable=False),
        sa.Column("user_ssh", sa.Boolean(), nullable=False),
        sa.Column("rank", NUMBER, nullable=False),
        sa.Column("after", NUMBER, nullable=True),
        sa.Column("unseen", sa.Boolean(), nullable=False),
        sa.Column("worker_id", sa.Text(), nullable=True),
        sa.Column("token", NUMBER, nullable=False),
        sa.Column("slot", sa.Text(), nullable=True),
        sa.Column("pool", sa.Text(), nullable=True),
        sa.Column("orphaned_at", sa.Double(), nullable=True),
        sa.Column("suspicion", NUMBER, nullable=False),
        sa.Column("crashes", NUMBER, nullable=False),
        sa.Column("cancel_requested", sa.Boolean(), nullable=False),
        sa.Column("stage", sa.String(32), nullable=False),
        sa.Column("stage_started_at", sa.Double(), nullable=True),
        sa.Column("attempt", NUMBER, nullable=False),
        sa.Column("builder_address", sa.Text(), nullable=True),
        sa.Column("log_start", NUMBER, nullable=False),
        sa.Column("deadline", sa.Double(), nullable=False),
        sa.Column("staging", sa.Text(), nullable=True),
        sa.Column("started_at", sa.Double(), nullable=True),
        sa.Column("ended_at", sa.Double(), nullable=True),
        sa.Column("reason_code", sa.String(32), nullable=True),
        sa.Column("reason_message", sa.Text(), nullable=True),
        sa.Column("stages", sa.JSON(), nullable=False),
        sa.Column("packages", sa.JSON(), nullable=False),
        sa.Column("summary", sa.JSON(), nullable=False),
        sa.ForeignKeyConstraint(
            ["build_id"],
            ["builds.id"],
        ),
        sa.PrimaryKeyConstraint("id"),
        sqlite_autoincrement=True,
    )
    op.create_index(op.f("ix_tasks_after"), "tasks", ["after"], unique=False)
    op.create_index(op.f("ix_tasks_build_id"), "tasks", ["build_id"], unique=False)
    op.create_index(op.f("ix_tasks_key"), "tasks", ["key"], unique=False)
    op.create_index(op.f("ix_tasks_unseen"), "tasks", ["unseen"], unique=False)
    op.create_index(op.f("ix_tasks_worker_id"), "tasks", ["worker_id"], unique=False)
    op.create_index("tasks_by_state", "tasks", ["state", "id"], unique=False)
