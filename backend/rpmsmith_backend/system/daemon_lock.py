"""The lock that allows one daemon per state directory. Its file has the holder's PID."""

import hashlib
import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rpmsmith_backend.config.state_directory import StateDirectory
from rpmsmith_backend.errors import Conflict
from rpmsmith_osutil.locks import try_lock


@contextmanager
def hold_daemon_lock(
    installation: StateDirectory, config_file: Path | None, *, on_demand: bool
) -> Iterator[None]:
    """Raise Conflict if another daemon holds the lock. Unless `on_demand`, replace an on-demand daemon."""
    deadline = time.monotonic() + 0.5  # clients hold the lock briefly when they test it
    signaled_pid = ""
    while not (lock := try_lock(installation.daemon_lock)):
        time.sleep(0.05)
        if time.monotonic() > deadline:
            pid, holder_is_on_demand = get_lock_holder(installation)
            if on_demand or not holder_is_on_demand or pid == signaled_pid:
                raise Conflict(f"a daemon (PID {pid}) is already using {installation.state_dir}")
            with suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGTERM)
            signaled_pid, deadline = pid, time.monotonic() + 15
    with lock:
        lock.truncate(0)
        os.write(
            lock.fileno(),
            f"{os.getpid()} {hash_config_file(config_file)}{' on-demand' * on_demand}\n".encode(),
        )
        if not on_demand:
            installation.last_config_link.unlink(missing_ok=True)
            if config_file:
                installation.last_config_link.symlink_to(config_file)
        yield


def get_lock_holder(installation: StateDirectory) -> tuple[str, bool]:
    """Return the daemon's PID, and whether it was started on demand."""
    content = installation.daemon_lock.read_text()
    return content.partition(" ")[0], "on-demand" in content


def has_loaded_config(installation: StateDirectory, config_file: Path) -> bool:
    content = installation.daemon_lock.read_text()
    return not content or hash_config_file(config_file) in content.split()


def store_config_hash(installation: StateDirectory, config_hash: str) -> None:
    """For the lock's holder, after a reload. It writes in place, since clients may be reading."""
    with suppress(OSError), installation.daemon_lock.open("r+b") as file:
        file.seek(len(f"{os.getpid()} "))
        file.write(config_hash.encode())


def hash_config_file(config_file: Path | None) -> str:
    return hashlib.sha256(
        config_file.read_bytes() if config_file and config_file.exists() else b""
    ).hexdigest()
