"""Alembic's entry point. The daemon calls it at startup, inside the daemon's transaction."""

from alembic import context

context.configure(connection=context.config.attributes["connection"], render_as_batch=True)
context.run_migrations()
