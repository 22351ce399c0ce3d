"""Stops the sandboxes that exceed their limits, or that leave too little disk space for the database.

An unprivileged user has no quotas and no cgroups, so usage is polled. Nothing here uses the database or runs
a command in a sandbox, so it works on a full disk and whatever a build does.
"""

import json
import logging
import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import lru_cache, partial
from pathlib import Path

from rpmsmith_backend.config.installation import Installation
from rpmsmith_backend.config.pools import SandboxPoolConfig
from rpmsmith_backend.states import Code, Reason
from rpmsmith_osutil.files import remove_tree
from rpmsmith_osutil.locks import lock_file
from rpmsmith_osutil.subprocesses import CommandError
from rpmsmith_osutil.threads import start_thread
from rpmsmith_worker.builders import sandbox_usage
from rpmsmith_worker.builders.sandbox_process import find_init_pid, has_exited, kill_sandbox, stop_sandbox
from rpmsmith_worker.disk_reserve import BuilderDisk, get_disk_reserve, get_inode_reserve, select_disk_code
from rpmsmith_worker.errors import BuilderLost

log = logging.getLogger(__name__)

LIMITS_FILE = "limits"
MAX_DEFAULT_FILE_COUNT = 5_000_000
MAX_INTERVAL, MIN_INTERVAL = 0.5, 0.01  # seconds between two checks
MAX_WRITE_RATE, MAX_CREATION_RATE = 8 * 2**30, 200_000  # the bytes and the inodes that builds take per second
MEASUREMENT_INTERVAL = 60
UNLIMITED = 2**62


@dataclass(frozen=True)
class SandboxLimits:
    memory: int
    disk: int
    files: int


def resolve_limits(config: SandboxPoolConfig, directory: Path) -> SandboxLimits:
    """Replace the unset limits of `config` by the defaults for this host and the disk of `directory`."""
    disk = os.statvfs(directory)
    return SandboxLimits(
        config.memory or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") * 3 // 4,
        config.disk or disk.f_blocks * disk.f_frsize // 2,
        config.files or min(disk.f_files // 2 or MAX_DEFAULT_FILE_COUNT, MAX_DEFAULT_FILE_COUNT),
    )


def store_limits(directory: Path, config: SandboxPoolConfig) -> None:
    (directory / LIMITS_FILE).write_text(json.dumps(asdict(resolve_limits(config, directory))))


def start_monitors(installation: Installation, config: SandboxPoolConfig) -> None:
    """Two threads on each host check all sandboxes. `config` applies to those without stored limits."""

    def run_monitors() -> None:
        with lock_file(installation.run_dir / "sandbox-monitor.lock"):
            BuilderDisk(installation).create_marker()
            start_thread("memory monitor", partial(_repeat, partial(_check_memory, installation, config)))
            _repeat(DiskMonitor(installation, config).check)

    start_thread("disk monitor", run_monitors)


def _repeat(check: Callable[[], float]) -> None:
    """Call `check` forever. It returns the seconds until its next call."""
    previous_error = ""
    while True:
        try:
            interval = check()
        except (OSError, CommandError, BuilderLost) as error:
            if str(error) != previous_error:
                log.warning("Cannot check the limits of the sandboxes: %s", error)
            previous_error, interval = str(error), MAX_INTERVAL
        time.sleep(interval)


@lru_cache(maxsize=4096)  # it is written once, and needed several times a second
def _read_limits_file(directory: Path) -> SandboxLimits:
    return SandboxLimits(**json.loads((directory / LIMITS_FILE).read_text()))


def _load_limits(directory: Path, config: SandboxPoolConfig) -> SandboxLimits:
    with suppress(OSError, ValueError):
        return _read_limits_file(directory)
    return resolve_limits(config, directory.parent)


def _check_memory(installation: Installation, config: SandboxPoolConfig) -> float:
    started_at, host_usage = time.monotonic(), sandbox_usage.measure_host_memory()
    for directory in installation.builders.glob("sandbox-*"):
        limit = _load_limits(directory, config).memory
        pid = find_init_pid(directory) if host_usage > limit else None
        if pid and sandbox_usage.exceeds_memory_limit(pid, limit):
            message = f"The build used more than {limit >> 20} MiB of memory (the pool's `memory`)"
            stop_sandbox(directory, Reason(Code.OUT_OF_MEMORY, message))
    return max(1, 10 * (time.monotonic() - started_at))


@dataclass
class _Estimate:
    """A sandbox's last measured usage, plus all that the disk's usage has grown by since."""

    size: int
    inode_count: int
    expires_at: float


class DiskMonitor:
    """Polls the disk's free space, which is cheap, and measures only a sandbox that may be too large."""

    def __init__(self, installation: Installation, config: SandboxPoolConfig) -> None:
        self._installation, self._config = installation, config
        self._estimates: dict[Path, _Estimate] = {}
        self._disk = BuilderDisk(installation)
        self._free_size = self._free_inode_count = UNLIMITED  # so the first check measures every sandbox

    def check(self) -> float:
        """Stop at most one sandbox. Return the seconds in which builds could exhaust the disk."""
        builders = self._installation.builders
        if self._disk.is_full():
            self._disk.mark_full()
        disk = os.statvfs(builders)
        # A filesystem without a fixed number of inodes reports 0.
        self._update_estimates(disk.f_bavail * disk.f_frsize, disk.f_favail if disk.f_files else UNLIMITED)
        for directory in self._estimates:
            if reason := self._find_exceeded_limit(directory):
                _remove_sandbox(directory, reason)
                return MIN_INTERVAL
        reserved_size = get_disk_reserve(self._installation, builders)
        reserved_inode_count = get_inode_reserve(disk)
        if self._free_size <= reserved_size:
            self._remove_largest(
                lambda each: each.size, reserved_size, disk.f_blocks * disk.f_frsize, "bytes"
            )
        elif self._free_inode_count <= reserved_inode_count:
            self._remove_largest(lambda each: each.inode_count, reserved_inode_count, disk.f_files, "inodes")
        interval = min(
            (self._free_size - reserved_size) / MAX_WRITE_RATE,
            (self._free_inode_count - reserved_inode_count) / MAX_CREATION_RATE,
        )
        return min(max(interval, MIN_INTERVAL), MAX_INTERVAL)

    def _update_estimates(self, free_size: int, free_inode_count: int) -> None:
        expires_at = time.monotonic() + MEASUREMENT_INTERVAL
        self._estimates = {
            box.parent: self._estimates.get(box.parent) or _Estimate(0, 0, expires_at)
            for box in self._installation.builders.glob("sandbox-*/box")
        }
        for estimate in self._estimates.values():
            estimate.size += max(0, self._free_size - free_size)
            estimate.inode_count += max(0, self._free_inode_count - free_inode_count)
        self._free_size, self._free_inode_count = free_size, free_inode_count

    def _measure_usage(self, directory: Path) -> None:
        estimate, started_at = self._estimates[directory], time.monotonic()
        estimate.size, estimate.inode_count = sandbox_usage.measure_disk_usage(
            directory, find_init_pid(directory)
        )
        now = time.monotonic()
        estimate.expires_at = now + max(MEASUREMENT_INTERVAL, 100 * (now - started_at))

    def _find_exceeded_limit(self, directory: Path) -> Reason | None:
        estimate, limits = self._estimates[directory], _load_limits(directory, self._config)
        # An estimate expires, since a deletion elsewhere can hide the sandbox's growth.
        has_expired = time.monotonic() > estimate.expires_at
        if has_expired or estimate.size > limits.disk or estimate.inode_count > limits.files:
            self._measure_usage(directory)
        if estimate.size > limits.disk:
            message = f"The build used more than {limits.disk >> 20} MiB of disk space (the pool's `disk`)"
            return Reason(Code.DISK_LIMIT, message)
        if estimate.inode_count > limits.files:
            return Reason(
                Code.DISK_LIMIT, f"The build had more than {limits.files} files (the pool's `files`)"
            )
        return None

    def _remove_largest(
        self, get_usage: Callable[[_Estimate], int], reserve: int, total: int, unit: str
    ) -> None:
        """Do nothing if all sandboxes use less than `reserve`, since something else has filled the disk."""
        if sum(map(get_usage, self._estimates.values())) <= reserve:
            return
        for directory in self._estimates:
            self._measure_usage(directory)
        usages = {directory: get_usage(estimate) for directory, estimate in self._estimates.items()}
        if sum(usages.values()) > reserve:
            largest = max(usages, key=lambda directory: (has_exited(directory), usages[directory]))
            message = (
                f"The builders' disk had at most {reserve} {unit} free, "
                f"and this build used the most: {usages[largest]} of {total}"
            )
            _remove_sandbox(largest, Reason(select_disk_code(usages[largest], total), message))


def _remove_sandbox(directory: Path, reason: Reason) -> None:
    """Free the space now, because the task cannot end before the database has some."""
    stop_sandbox(directory, reason)
    kill_sandbox(directory)
    with suppress(FileNotFoundError):
        os.truncate(directory / "log", 0)  # the standard error of its init, to which a build can write
    remove_tree(directory / "box")
