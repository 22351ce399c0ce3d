"""Downloads a directory of the builder within the limits, and logs what it leaves out."""

from pathlib import Path

from rpmsmith_worker.context.task_context import TaskContext
from rpmsmith_worker.disk_reserve import ResultSpace
from rpmsmith_worker.remote import transfer
from rpmsmith_worker.remote.ssh import SshConnection

MAX_LOGGED_FILE_COUNT = 20


def download_files(
    context: TaskContext, connection: SshConnection, source: str, target: Path, *, has_failed: bool
) -> ResultSpace:
    installation = context.services.installation
    space = ResultSpace(installation, target, has_failed=has_failed)
    skipped_names = transfer.download_directory(
        connection, source, target, installation.config.limits, space.admit_file
    )
    for name in space.rejected_names[:MAX_LOGGED_FILE_COUNT]:
        context.log.warning(f"Skipping {name!r}: it would leave too little disk space (limits.min_free_disk)")
    for name in skipped_names[:MAX_LOGGED_FILE_COUNT]:
        context.log.warning(f"Skipping {name!r}: it is not a regular file, or its name is hidden or invalid")
    return space
