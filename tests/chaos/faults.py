"""The faults: killed processes, a stopped broker and a full disk."""

import os
import shutil
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import contextmanager, suppress

import psutil

FAULT_WEIGHTS = {
    "worker": 8,
    "server": 4,
    "everything": 2,
    "Redis": 4,
    "publisher": 2,
    "parser": 2,
    "broker": 1,
    "full disk": 3,
}
COMMAND_LINES = {
    "worker": "rpmsmith_worker.runtime.main",
    "server": " serve",
    "everything": "",
    "Redis": "unixsocket",
    "publisher": "bus_publisher",
    "parser": "rpm_parser_pool",
}


def enter_mount_namespace():
    """Run this program again in a mount namespace of its own, unless it is in one."""
    if "--in-namespace" not in sys.argv:
        sudo = ["sudo", "--preserve-env"] if os.geteuid() else []
        command = [*sudo, "unshare", "--mount", *sys.orig_argv, "--in-namespace"]
        os.execvp(command[0], command)


@contextmanager
def mount_small_disk(directory, size):
    directory.mkdir(parents=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size},mode=755", "tmpfs", directory], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", directory], check=True)


def inject_faults(workload, broker, generator, is_done):
    """Inject random faults until `is_done()`, and return the count of each."""
    daemon, counts, broker_start = workload.daemon, Counter(), None
    while not is_done():
        workload.sleep_interval(generator)
        (fault,) = generator.choices(list(FAULT_WEIGHTS), list(FAULT_WEIGHTS.values()))
        if fault == "full disk":
            started_at = time.time()  # allocating the space may take longer than the disk then stays full
            _fill_disk(daemon.state / "filler", generator.uniform(0.5, 3))
            workload.full_disk_periods.append((started_at, time.time()))
        elif fault != "broker":
            _kill_processes(daemon, fault)
        elif broker_start and broker_start.is_alive():
            continue
        else:
            broker.stop()
            (broker_start := threading.Thread(target=broker.start)).start()
        counts[fault] += 1
    if broker_start:
        broker_start.join()
    return counts


def _fill_disk(path, seconds):
    """Take all free space for `seconds`, including what is freed meanwhile."""
    deadline = time.monotonic() + seconds
    with path.open("wb") as file:
        while time.monotonic() < deadline:
            with suppress(OSError):
                os.posix_fallocate(file.fileno(), path.stat().st_size, shutil.disk_usage(path).free)
            time.sleep(0.01)
    path.unlink()


def _kill_processes(daemon, target):
    for process in daemon.list_processes(COMMAND_LINES[target]):
        with suppress(psutil.NoSuchProcess):
            process.kill()
    if target in ("server", "everything"):
        daemon.kill()
        daemon.start()
