"""A sandbox that is started ahead serves one task, and never outlives its worker unassigned."""

import os
import time

import psutil
import pytest

from rpmsmith_backend.config.installation import Installation
from rpmsmith_backend.config.settings import Config
from rpmsmith_worker.builders import bubblewrap, sandbox_process
from rpmsmith_worker.builders.base import BuilderRequirements, CancellationToken, Database, Lease, create_pool
from rpmsmith_worker.builders.sandbox_spares import remove_abandoned_spares
from rpmsmith_worker.errors import ClaimLost
from tests.support.clients import read_log
from tests.support.daemon import is_alive
from tests.support.polling import wait_until
from tests.support.specs import GATED, render_spec

REQUIREMENTS = BuilderRequirements("a-1-x86_64", None, (), "owner", "sandbox")


@pytest.fixture
def pool(tmp_path, monkeypatch):
    monkeypatch.setattr("rpmsmith_worker.builders.sandbox_limits.start_monitors", lambda *_: None)
    installation = Installation(tmp_path, Config())
    pool = create_pool(installation.config.pools[0], Database(installation))
    pool.start_monitoring()
    yield pool
    wait_for_spare(pool)
    for directory in installation.builders.glob("s*-*"):
        sandbox_process.kill_sandbox(directory)


def acquire_sandbox(pool, lease_id):
    """Return whether it was a spare, and what an earlier task has left in it."""
    lease, cancellation = Lease(id=lease_id), CancellationToken()
    host = pool.acquire(lease, REQUIREMENTS, cancellation)
    with pool.connect(lease, cancellation) as connection:
        leftovers = connection.run("ls -A /tmp; touch /tmp/used")
        cancellation.interrupt(ClaimLost())
        with pytest.raises(ClaimLost):
            connection.run("true")
    pool.release(Lease(id="other"))  # which starts the next spare
    return "started ahead" in host.label, leftovers


def wait_for_spare(pool):
    return pool._spares._spares[False][0].result()._directory


def test_each_spare_is_used_once_and_accepts_new_connections(pool):
    assert [acquire_sandbox(pool, lease_id) for lease_id in "abc"] == [(False, ""), (True, ""), (True, "")]
    with pool.connect(Lease(id="b"), CancellationToken()) as connection:
        assert connection.run("ls /tmp") == "used\n"


@pytest.mark.parametrize("fault", ["killed", "host changed", "expired"])
def test_an_unusable_spare_is_replaced_and_removed(pool, monkeypatch, fault):
    if fault == "expired":
        monkeypatch.setattr("rpmsmith_worker.builders.sandbox.SPARE_LIFETIME", 1)
    acquire_sandbox(pool, "a")
    directory = wait_for_spare(pool)
    if fault == "killed":
        sandbox_process.kill_sandbox(directory)
    elif fault == "expired":
        wait_until(lambda: sandbox_process.has_exited(directory))
        monkeypatch.setattr("rpmsmith_worker.builders.sandbox.SPARE_LIFETIME", 600)
    else:
        monkeypatch.setattr(bubblewrap, "read_host_stamp", list)
    assert acquire_sandbox(pool, "b") == (False, "")
    next_directory = wait_for_spare(pool)
    remove_abandoned_spares(pool.installation.builders)
    assert list(pool.installation.builders.glob("spare-*")) == [next_directory]


def test_a_spare_exits_if_its_worker_has_died_before_connecting(pool):
    acquire_sandbox(pool, "a")
    read_fd, write_fd = os.pipe()
    pool._start_sandbox(directory := pool.installation.builders / "spare-1", REQUIREMENTS, read_fd)
    wait_until(lambda: sandbox_process.find_init_pid(directory))
    os.close(read_fd)
    os.close(write_fd)
    wait_until(lambda: sandbox_process.has_exited(directory), 5)


@pytest.mark.slow
def test_a_sandbox_whose_launcher_has_died_is_killed(pool):
    """bwrap exits if it cannot write the PID, and leaves a child that holds the listening socket."""
    acquire_sandbox(pool, "a")
    wait_for_spare(pool)
    build_command, started_at = pool._build_command, time.time()
    pool._build_command = lambda directory, requirements, _: build_command(directory, requirements, 999)
    pool._start_sandbox(directory := pool.installation.builders / "sandbox-b", REQUIREMENTS)
    pool._build_command = build_command
    wait_until(lambda: "info_fd" in (directory / "log").read_text())

    def list_launchers():
        processes = psutil.process_iter(["cmdline"])
        return [each for each in processes if {"--info-fd", "999"} <= {*(each.info["cmdline"] or ())}]

    launchers = [each for each in list_launchers() if each.create_time() > started_at - 1]
    assert launchers
    pool.release(Lease(id="b"))
    wait_until(lambda: not any(map(is_alive, launchers)), 5)


@pytest.mark.slow
def test_a_killed_daemon_ends_its_spare_but_not_an_assigned_one(create_daemon):
    daemon = create_daemon().start()
    daemon.build(render_spec())
    daemon.wait_for_gate(build_id := daemon.submit(render_spec(version=2, build=GATED)))
    assert "started ahead" in read_log(daemon.get_task(build_id))
    daemon.build(render_spec("other"))
    (spare,) = wait_until(
        lambda: [*filter(sandbox_process.find_init_pid, daemon.state.glob("builders/spare-*"))]
    )
    daemon.kill()
    wait_until(lambda: sandbox_process.has_exited(spare))
    daemon.start().open_gate()
    assert daemon.assert_published_once(build_id)["attempts"] == 1
    wait_until(lambda: not spare.exists())


def test_the_key_of_a_new_project_is_created_during_its_first_build(daemon, project):
    daemon.wait_for_gate(build_id := daemon.submit(render_spec(build=GATED), project))
    wait_until((daemon.state / f"keys/projects/{project.replace('/', '#')}.json").exists)
    daemon.open_gate()
    daemon.assert_published_once(build_id)
