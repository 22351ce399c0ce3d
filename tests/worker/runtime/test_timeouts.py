"""A timeout counts elapsed time, and needs nothing of the build or of the database."""

import sqlite3
from contextlib import closing

import pytest

from tests.support.clients import read_log
from tests.support.daemon import DaemonHarness
from tests.support.polling import wait_until
from tests.support.specs import GATED, render_spec

HOUR = 3600
# Each Python process of the daemon imports this, and adds the number in the file `offset` to the wall clock.
SITECUSTOMIZE = """
import pathlib, time
get_real_time, offset_file = time.time, pathlib.Path(__file__).with_name("offset")
time.time = lambda: get_real_time() + int(offset_file.read_text())
"""


def set_clock_offset(daemon, seconds):
    (daemon.dir / "offset.new").write_text(str(seconds))
    (daemon.dir / "offset.new").replace(daemon.dir / "offset")


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    pool = {"name": "small", "processes": 64}
    with DaemonHarness(tmp_path_factory.mktemp("clock"), pools=[pool]) as daemon:
        (daemon.dir / "sitecustomize.py").write_text(SITECUSTOMIZE)
        set_clock_offset(daemon, 0)
        daemon.env["PYTHONPATH"] += f":{daemon.dir}"
        yield daemon.start()


def test_a_forward_step_of_the_clock_ends_no_build_even_after_a_restart(daemon, project):
    set_clock_offset(daemon, -8 * HOUR)
    build = daemon.submit(render_spec(build=GATED), project)
    daemon.wait_for_gate(build)
    set_clock_offset(daemon, 0)
    daemon.kill()
    daemon.start()
    wait_until(lambda: "Attaching to the build again" in read_log(daemon.get_task(build)))
    daemon.client.build(build, wait=1)
    daemon.open_gate()
    task = daemon.wait(build)
    assert (task["state"], task["attempts"]) == ("succeeded", 1)
    assert task["ended_at"] - task["started_at"] > 7 * HOUR


def test_a_build_that_obstructs_the_workers_commands_times_out_in_one_attempt(daemon, project):
    fork_forever = """python3 -c '
import os, time
while True:
    try: os.fork() or time.sleep(1000)
    except OSError: time.sleep(0.1)'"""
    replace_control = "echo 'sleep 1000' >/build/c; mv /build/c /build/job/control; sleep 1000"
    builds = [
        daemon.submit(render_spec(build=each), project, timeout=2) for each in (fork_forever, replace_control)
    ]
    for build in builds:
        task = daemon.assert_nothing_published(build, "timeout")
        assert (task["attempts"], task["reason"]["blame"]) == (1, "package")


@pytest.mark.slow
def test_a_timeout_kills_the_build_despite_a_backward_clock_step_and_a_locked_database(daemon, project):
    build = daemon.submit(render_spec(build="sleep 1000"), project, timeout=2)
    wait_until(lambda: daemon.get_task(build)["state"] not in ("pending", "starting"))
    set_clock_offset(daemon, -16 * HOUR)
    with closing(sqlite3.connect(daemon.state / "db/rpmsmith.sqlite", timeout=30)) as database:
        database.execute("BEGIN IMMEDIATE")
        wait_until(lambda: not daemon.list_sandboxes())
    daemon.assert_nothing_published(build, "timeout")
