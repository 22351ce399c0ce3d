"""The daemon's main process: its threads, its lock and its periodic jobs."""

import ctypes
import os
import signal
import subprocess
import sys

import pytest

from tests.support.polling import wait_until

# Runs the command with one function replaced, given as "module:attribute.path".
LAUNCHER = """
import pkgutil, sys
from rpmsmith_cli.main import main

def raise_error(*arguments, **options):
    raise ValueError("injected bug")

owner, _, name = sys.argv[1].rpartition(".")
setattr(pkgutil.resolve_name(owner), name, raise_error)
sys.argv = sys.argv[2:]
main()
"""


@pytest.mark.parametrize(
    ("thread", "function"),
    [
        ("scheduler", "rpmsmith_backend.scheduling.scheduler:Scheduler.run"),
        ("periodic-jobs", "rpmsmith_backend.store.uploads.delete_expired_uploads"),
        ("redis-subscriber", "redis.client:PubSub.get_message"),
        ("Redis supervisor", "rpmsmith_backend.system.supervisor.run_child"),
        ("http", "uvicorn:Server.main_loop"),
    ],
)
def test_the_daemon_exits_if_a_thread_fails(create_daemon, thread, function):
    daemon = create_daemon(workers={"slots": 0})
    argv = [sys.executable, "-c", LAUNCHER, function, "rpmsmith", "serve"]
    assert subprocess.run(argv, env=daemon.env, capture_output=True, timeout=120).returncode == 1
    log = daemon.read_daemon_log()
    assert f"Thread {thread} failed" in log and "ValueError: injected bug" in log


def test_an_on_demand_daemon_exits_with_status_0_if_another_has_the_lock(create_daemon):
    daemon = create_daemon(workers={"slots": 0}).start()
    assert daemon.run_cli("serve", "--on-demand").stderr == ""
    assert "is already using" in daemon.run_cli("serve", status=2).stderr


def test_the_temporary_files_of_killed_writes_are_removed(create_daemon, tmp_path):
    daemon = create_daemon(workers={"slots": 0})
    directories = (daemon.state / "uploads", daemon.state / "keys/projects", tmp_path / "backups")
    for directory in directories:
        directory.mkdir(parents=True)
        (directory / f".{'0' * 16}.part").touch()
    daemon.start().run_cli("backup", tmp_path / "backups/backup.zip")
    wait_until(lambda: not [path for directory in directories for path in directory.glob(".*.part")])


@pytest.mark.slow
def test_a_signal_is_handled_whichever_thread_receives_it(create_daemon):
    daemon = create_daemon(workers={"slots": 1}).start()

    def signal_other_thread(pid, signal_number):
        thread_id = min({int(name) for name in os.listdir(f"/proc/{pid}/task")} - {pid})
        assert ctypes.CDLL(None).tgkill(pid, thread_id, signal_number) == 0

    signal_other_thread(daemon.list_workers()[0].pid, signal.SIGTERM)
    wait_until(lambda: "The worker process ended with status 0" in daemon.read_daemon_log())
    signal_other_thread(daemon.pid, signal.SIGHUP)
    wait_until(lambda: "Received SIGHUP" in daemon.read_daemon_log())
    signal_other_thread(daemon.pid, signal.SIGTERM)
    assert daemon.process.wait(20) == 0
