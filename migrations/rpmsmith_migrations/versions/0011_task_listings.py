"""Index the tasks for the status page's lists."""

from alembic import op

revision = "0011"
down_revision = "0010"


def upgrade() -> None:
    op.create_index("tasks_by_end", "tasks", ["ended_at"])
    op.create_index("tasks_by_build_and_state", "tasks", ["build_id", "state"])
