"""How much of a disk a running task may take, so that the database and the other tasks can still write."""

import errno
import math
import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

from rpmsmith_backend.config.installation import Installation
from rpmsmith_backend.states import Code
from rpmsmith_backend.system.storage_health import get_database_reserve, get_min_free_disk
from rpmsmith_worker.errors import TaskEnded

MAX_RESERVED_INODE_COUNT = 50_000
BLOCK_SIZE = 4096


def get_disk_reserve(installation: Installation, path: Path) -> int:
    """Return the free bytes that no build may take. New tasks wait before that, at limits.min_free_disk."""
    return get_database_reserve(installation, path) // 2


def get_inode_reserve(disk: os.statvfs_result) -> int:
    return min(disk.f_files // 40, MAX_RESERVED_INODE_COUNT)


class BuilderDisk:
    """The disk of this host's builders, and when its free space was last down to the reserve."""

    def __init__(self, installation: Installation) -> None:
        self._installation = installation
        self._marker = installation.run_dir / "builder-disk-full"  # setting its mtime needs no space

    def create_marker(self) -> None:
        with suppress(OSError):
            self._marker.touch(exist_ok=False)
            os.utime(self._marker, (0, 0))

    def mark_full(self) -> None:
        with suppress(OSError):
            os.utime(self._marker)

    def is_full(self) -> bool:
        disk = os.statvfs(builders := self._installation.builders)
        has_inodes = not disk.f_files or disk.f_favail > get_inode_reserve(disk)
        return (
            disk.f_bavail * disk.f_frsize <= get_disk_reserve(self._installation, builders) or not has_inodes
        )

    def was_full_since(self, timestamp: float) -> bool:
        with suppress(OSError):
            if timestamp <= self._marker.stat().st_mtime <= time.time():
                return True
        return self.is_full()


def select_disk_code(usage: int, total: int) -> Code:
    """Blame the package for a full disk only if its `usage` is a large part of the disk's `total`."""
    return Code.DISK_LIMIT if usage > total // 10 else Code.DISK_FULL


class ResultSpace:
    """Decides whether a task's file fits on the disk of `path`, in the results tree or in staging."""

    EXEMPT_SIZE = 2**20  # of a task's small files, without which it cannot report its result

    def __init__(self, installation: Installation, path: Path, *, has_failed: bool = False) -> None:
        self._installation, self._path = installation, path
        self._exempt_size = 0 if has_failed else self.EXEMPT_SIZE
        self._kept_size = 0  # of the files that stay if the task fails
        self.rejected_names: list[str] = []

    def admit_file(self, name: str, size: int) -> bool:
        size = math.ceil(size / BLOCK_SIZE) * BLOCK_SIZE
        if size <= self._exempt_size:
            self._exempt_size -= size
            return True
        if name.endswith(".rpm"):  # deleted if the task fails
            max_size = shutil.disk_usage(self._path).free - get_disk_reserve(self._installation, self._path)
        else:
            # Together they get half of the space that was spare before the download.
            max_size = (self._measure_spare_size() - self._kept_size) // 2
            self._kept_size += size * (size <= max_size)
        if size > max_size:
            self.rejected_names.append(name)
        return size <= max_size

    def require_all_files(self) -> None:
        if self.rejected_names:
            raise OSError(errno.ENOSPC, f"no space for {self.rejected_names[0]} (limits.min_free_disk)")

    def check_log(self, size: int) -> None:
        """Raise TaskEnded or OSError if a large log of `size` bytes has no room to be compressed."""
        if size <= self.EXEMPT_SIZE or size <= self._measure_spare_size():
            return
        message = f"The log of {size} bytes left too little disk space (limits.min_free_disk)"
        if select_disk_code(size, shutil.disk_usage(self._path).total) is Code.DISK_LIMIT:
            raise TaskEnded(Code.DISK_LIMIT, message)
        if size > get_disk_reserve(self._installation, self._path) // 8:
            raise OSError(errno.ENOSPC, message)

    def _measure_spare_size(self) -> int:
        return shutil.disk_usage(self._path).free - get_min_free_disk(self._installation, self._path)
