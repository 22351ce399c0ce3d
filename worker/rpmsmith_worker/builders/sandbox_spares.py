"""Sandboxes that are started and connected before a task needs them. Each is still used once.

A spare's init exits unless it is assigned within SPARE_LIFETIME seconds, before its worker process exits.
"""

import os
import secrets
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from rpmsmith_osutil.files import remove_tree
from rpmsmith_worker.builders import bubblewrap, sandbox_process
from rpmsmith_worker.builders.base import BuilderRequirements
from rpmsmith_worker.errors import BuilderLost
from rpmsmith_worker.remote.ssh import SshConnection

SPARE_LIFETIME = 600
START_DELAY = 0.2  # so that a spare does not slow the signing and publishing of the build before it
MAX_AGE = SPARE_LIFETIME - 60  # of a spare that is assigned, so that it cannot expire meanwhile

# Starts a sandbox in a directory, passes a pipe's read end to its init, and connects to it.
type StartSandbox = Callable[[Path, BuilderRequirements, int], SshConnection]


class _Spare:
    def __init__(self, directory: Path, requirements: BuilderRequirements, start: StartSandbox) -> None:
        self._directory, self._host_stamp = directory, bubblewrap.read_host_stamp()
        self._started_at = time.time()
        read_fd, write_fd = os.pipe()
        self._pipe = open(write_fd, "wb", buffering=0)  # noqa: SIM115 (`assign` closes it)
        try:
            self._connection = start(directory, requirements, read_fd)
        except BaseException:
            self._pipe.close()
            raise
        finally:
            os.close(read_fd)

    def assign(self, directory: Path) -> SshConnection | None:
        """Rename the sandbox to `directory`. If it is outdated or dead, end it and return None."""
        with self._pipe, suppress(OSError, BuilderLost):
            if time.time() - self._started_at < MAX_AGE and self._host_stamp == bubblewrap.read_host_stamp():
                self._connection.ping()
                self._pipe.write(b"!")
                self._directory.rename(directory)
                return self._connection
        self._connection.close()
        sandbox_process.kill_sandbox(self._directory)
        return None


class SpareSandboxes:
    """One spare for builds in a clean root and one for the others, each from the first such build on."""

    def __init__(self, builders_directory: Path, start: StartSandbox) -> None:
        self._builders_directory, self._start = builders_directory, start
        self._executor, self._lock = ThreadPoolExecutor(thread_name_prefix="spare-sandbox"), threading.Lock()
        # By `has_clean_root`. The event ends the spare's START_DELAY.
        self._spares: dict[bool, tuple[Future[_Spare], threading.Event]] = {}
        self._missing_spares: dict[bool, BuilderRequirements] = {}

    def take(self, requirements: BuilderRequirements, directory: Path) -> SshConnection | None:
        """Move a spare to `directory` and return its connection, if there is one."""
        if requirements.mounts:
            return None
        with self._lock:
            self._missing_spares[requirements.has_clean_root] = requirements
            if requirements.has_clean_root not in self._spares:
                return None
            spare, is_needed = self._spares.pop(requirements.has_clean_root)
        is_needed.set()
        # If its start has failed, so will the caller's own, which reports the cause.
        return None if spare.exception() else spare.result().assign(directory)

    def replenish(self) -> None:
        with self._lock:
            while self._missing_spares:
                (kind, requirements), is_needed = self._missing_spares.popitem(), threading.Event()
                self._spares[kind] = (
                    self._executor.submit(self._start_spare, requirements, is_needed),
                    is_needed,
                )

    def _start_spare(self, requirements: BuilderRequirements, is_needed: threading.Event) -> _Spare:
        is_needed.wait(START_DELAY)
        return _Spare(self._builders_directory / f"spare-{secrets.token_hex(8)}", requirements, self._start)


def remove_abandoned_spares(builders_directory: Path) -> None:
    for directory in builders_directory.glob("spare-*"):
        with suppress(FileNotFoundError):  # it has been assigned meanwhile
            if (
                sandbox_process.has_exited(directory)
                or time.time() - directory.stat().st_mtime > SPARE_LIFETIME
            ):
                sandbox_process.kill_sandbox(directory)
                remove_tree(directory)
