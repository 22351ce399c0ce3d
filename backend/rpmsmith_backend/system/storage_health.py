"""Whether this host's storage lets tasks run. Each description names the path and the remedy.

The checks write nothing and need no database, so they are cheap, and they work on a full disk.
"""

import os
from pathlib import Path

from rpmsmith_backend.config.installation import Installation
from rpmsmith_backend.config.settings import GiB
from rpmsmith_backend.errors import Unavailable

MIN_FREE_INODES = 1000


def get_disk_size(path: Path) -> int:
    status = os.statvfs(path)
    return status.f_blocks * status.f_frsize


def get_min_free_disk(installation: Installation, path: Path) -> int:
    """Return the free space below which no task starts."""
    configured = installation.config.limits.min_free_disk
    return min(GiB, get_disk_size(path) // 20) if configured is None else configured


def get_database_reserve(installation: Installation, path: Path) -> int:
    """Return the part of `min_free_disk` that also applies to a disk without results or builders."""
    return min(GiB, get_disk_size(path) // 20, get_min_free_disk(installation, path))


def require_free_space(installation: Installation, path: Path, size: int, *, is_small: bool) -> None:
    """Raise Unavailable if a client's `size` bytes would bring the disk of `path` close to `min_free_disk`.

    A request that `is_small` only has to leave space for the database, so that builds can still be queued.
    """
    status, reserve = os.statvfs(path), get_database_reserve(installation, path)
    required_size = reserve // 2 if is_small else get_min_free_disk(installation, path) + reserve
    if status.f_bavail * status.f_frsize - size < required_size:
        raise Unavailable(f"the disk of {path} is too full for this request (limits.min_free_disk)")


def describe_storage_problem(installation: Installation, *, include_builders: bool = False) -> str | None:
    return (
        describe_corruption(installation)
        or describe_unwritable_directory(installation, include_builders=include_builders)
        or describe_low_disk_space(installation, include_builders=include_builders)
    )


def describe_corruption(installation: Installation) -> str | None:
    if not os.path.exists(installation.corruption_marker):
        return None
    if installation.config.database_url:
        return (
            "the database at database_url is corrupt. Repair it and restart the daemon, "
            "or run `rpmsmith restore BACKUP` with an empty database"
        )
    return (
        f"the database {installation.database_file} is corrupt. "
        "Stop the daemon, move that file's directory away, and run `rpmsmith restore BACKUP`"
    )


def describe_unwritable_directory(installation: Installation, *, include_builders: bool) -> str | None:
    try:
        paths = [installation.results, installation.staging, installation.private_staging]
        paths += _list_state_directories(installation)
        for path in [*paths, installation.builders] if include_builders else paths:
            if os.statvfs(path).f_flag & os.ST_RDONLY:
                return f"{path} is on a read-only filesystem. Repair the filesystem, and remount it writable"
            if not os.access(path, os.W_OK | os.X_OK):
                return f"{path} is not writable. Give the daemon's user write permission"
    except OSError as error:
        return f"cannot use {error.filename}: {error.strerror}. Repair or mount its filesystem"
    return None


def describe_low_disk_space(
    installation: Installation, *, include_builders: bool, reclaimable_size: int = 0
) -> str | None:
    """`reclaimable_size` bytes count as free."""
    paths = [installation.results, installation.builders] if include_builders else [installation.results]
    if installation.config.private_results_dir:
        paths.append(installation.private_results)
    for path in (*paths, *_list_state_directories(installation)):
        status = os.statvfs(path)
        required_size = (get_min_free_disk if path in paths else get_database_reserve)(installation, path)
        if status.f_bavail * status.f_frsize + reclaimable_size < required_size:
            shortage = f"{required_size / 2**20:.1f} MiB free (limits.min_free_disk)"
        elif status.f_favail < (required_count := min(MIN_FREE_INODES, status.f_files // 20)):
            shortage = f"{required_count} free inodes"
        else:
            continue
        return f"disk space is low: {path} has less than {shortage}. Free some, as with `rpmsmith prune`"
    return None


def _list_state_directories(installation: Installation) -> list[Path]:
    has_sqlite = not installation.config.database_url
    return [installation.cache, installation.database_file.parent] if has_sqlite else [installation.cache]
