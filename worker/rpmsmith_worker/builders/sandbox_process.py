"""Finding and killing a sandbox's processes, given its directory. None of it needs free disk space."""

import json
import os
import signal
import socket
import time
from contextlib import suppress
from pathlib import Path

from rpmsmith_backend.states import Code, Reason
from rpmsmith_osutil.boot import get_boot_id
from rpmsmith_osutil.files import shorten_socket_path

START_TIMEOUT, EXIT_TIMEOUT = 2, 10
STOP_REASON_FILE, ALLOCATED_SIZE = "stop-reason", 1024


def connect_socket(directory: Path) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.settimeout(5)
        with shorten_socket_path(directory / "ssh") as address:
            connection.connect(address)
    except OSError:
        connection.close()
        raise
    return connection


def is_listening(directory: Path) -> bool:
    try:
        connect_socket(directory).close()
    except OSError as error:
        return isinstance(error, BlockingIOError)  # EAGAIN: the listen backlog is full
    return True


def find_init_pid(directory: Path) -> int | None:
    """Return the PID of the sandbox's init in the host's namespace, or None if it has exited."""
    with suppress(OSError, ValueError):
        info = json.loads((directory / "info").read_text())
        pid: int = info["child-pid"]
        is_same_boot = (directory / "boot").read_text().strip() == get_boot_id()
        if is_same_boot and os.stat(f"/proc/{pid}/ns/pid").st_ino == info["pid-namespace"]:
            state = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2]
            return None if state.startswith(b"Z") else pid
    return None


def has_exited(directory: Path) -> bool:
    """False also for a sandbox that has not started yet."""
    with suppress(OSError, ValueError):  # bwrap writes it in several parts
        return bool(json.loads((directory / "info").read_text())) and not find_init_pid(directory)
    return False


def kill_sandbox(directory: Path) -> None:
    """Kill PID 1 and wait for its exit, before which the kernel kills the sandbox's other processes."""
    if not (pid := find_init_pid(directory)) and is_listening(directory):
        deadline = time.monotonic() + START_TIMEOUT  # a sandbox that is starting has not written its PID yet
        while not (pid := find_init_pid(directory)) and not has_exited(directory):
            if time.monotonic() > deadline:
                _kill_launchers(directory)
                return
            time.sleep(0.01)
    if pid:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
        deadline = time.monotonic() + EXIT_TIMEOUT
        while find_init_pid(directory):
            if time.monotonic() > deadline:
                raise TimeoutError(f"the processes of {directory.name} did not exit within {EXIT_TIMEOUT} s")
            time.sleep(0.002)


def _kill_launchers(directory: Path) -> None:
    """If bwrap dies before it has written the PID, its child waits forever. Both write to the log."""
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if (process / "comm").read_bytes() == b"bwrap\n" and (process / "fd/1").samefile(
                directory / "log"
            ):
                os.kill(int(process.name), signal.SIGKILL)


def allocate_files(directory: Path) -> None:
    """Create the files that bwrap and `stop_sandbox` overwrite in place, which succeeds on a full disk."""
    for name in ("info", STOP_REASON_FILE):
        (directory / name).write_bytes(b" " * ALLOCATED_SIZE)


def stop_sandbox(directory: Path, reason: Reason) -> None:
    """Store `reason`, unless the sandbox has one, and send SIGKILL to its init without waiting."""
    if not read_stop_reason(directory):
        with (
            suppress(OSError),
            open(os.open(directory / STOP_REASON_FILE, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file,
        ):
            file.write(json.dumps([reason.code, reason.message]).encode().ljust(ALLOCATED_SIZE))
    if pid := find_init_pid(directory):
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def read_stop_reason(directory: Path) -> Reason | None:
    with suppress(OSError, ValueError):
        code, message = json.loads((directory / STOP_REASON_FILE).read_bytes())
        return Reason(Code(code), message)
    return None
