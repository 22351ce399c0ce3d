"""A file beside the SQLite database, whose removal lets a cancel be stored on a full disk."""

import os
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from rpmsmith_backend.config.installation import Installation
from rpmsmith_backend.errors import is_disk_full
from rpmsmith_backend.store.database import DatabaseOutageError
from rpmsmith_backend.system.storage_health import get_database_reserve

MAX_SIZE = 5 * 2**20  # the write-ahead log is reused once it has 4 MiB
ALLOCATION_INTERVAL = 5


def maintain_spare_space(installation: Installation) -> None:
    """Create the file whenever it is missing and the disk has room again."""
    while not installation.config.database_url:
        with suppress(OSError):
            path = _get_path(installation)
            reserve = get_database_reserve(installation, path.parent)
            size = min(MAX_SIZE, reserve // 2)
            if shutil.disk_usage(path.parent).free > reserve + size:
                with path.open("ab") as file:
                    if file.tell() < size:
                        os.posix_fallocate(file.fileno(), 0, size)
        time.sleep(ALLOCATION_INTERVAL)


def write_with_spare_space[T](installation: Installation, write: Callable[[], T]) -> T:
    """Call `write`. If the database is full, remove the file and call it again."""
    try:
        return write()
    except DatabaseOutageError as error:
        if installation.config.database_url or not is_disk_full(error):
            raise
    _get_path(installation).unlink(missing_ok=True)
    return write()


def _get_path(installation: Installation) -> Path:
    return installation.database_file.with_name("spare-space")
