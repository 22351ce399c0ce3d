"""An outage of a dependency delays tasks and actions, and fails none."""

import time
from pathlib import Path

import pytest

from tests.signer.signing_host import OUTAGES, SigningHost
from tests.support.clients import list_locations, read_log
from tests.support.daemon import DaemonHarness
from tests.support.polling import wait_until
from tests.support.specs import render_spec


@pytest.fixture(scope="module")
def shared_host():
    host = SigningHost()
    with host.serve() as host.options:
        yield host


@pytest.fixture
def host(shared_host):
    yield shared_host
    shared_host.outage, shared_host.keygen_statuses = None, []
    shared_host.on_sign = lambda email, data: None


@pytest.fixture(scope="module")
def daemon(tmp_path_factory, shared_host):
    config = {"signing": shared_host.options, "workers": {"action_slots": 1}}
    with DaemonHarness(tmp_path_factory.mktemp("outages"), **config) as daemon:
        yield daemon.start()


def wait_for_outage(daemon, build, stage):
    wait_until(lambda: (task := daemon.get_task(build))["stage"] == stage and task["waiting"])
    return daemon.get_task(build)["waiting"]


def test_a_build_and_a_deletion_outlast_an_outage_of_the_signing_host(daemon, host, project):
    deleted = daemon.submit(render_spec("deleted"), project)
    repo_dir = daemon.assert_published_once(deleted)["repo_dir"]
    (daemon.state / "results/acme/unrelated").mkdir(parents=True)
    host.outage = OUTAGES[0]
    build = daemon.submit(render_spec(), project)
    action = daemon.client.call("DELETE", f"/builds/{deleted}")
    assert "Connection refused" in wait_for_outage(daemon, build, "sign")
    wait_until(lambda: daemon.client.call("GET", f"/actions/{action['id']}")["waiting"])
    assert any("the signing host is unavailable" in each for each in daemon.client.overview()["problems"])
    daemon.run_cli("project", "delete", "acme/unrelated")  # the only action slot is free
    host.outage = None
    task = daemon.assert_published_once(build)
    wait_until(lambda: daemon.client.call("GET", f"/actions/{action['id']}")["state"] == "succeeded")
    assert {href.partition("/")[0] for href in list_locations(repo_dir)} == {Path(task["result_dir"]).name}
    assert (task["attempts"], task["waiting"], read_log(task).count("Waiting, since")) == (1, None, 1)
    assert not daemon.client.overview()["problems"]


@pytest.mark.slow
def test_an_outage_after_the_commit_point_delays_the_repodata(daemon, host, project):
    host.on_sign = lambda _, data: (1, b"", OUTAGES[1]) if b"<repomd" in data else None
    build = daemon.submit(render_spec(), project)
    wait_for_outage(daemon, build, "createrepo")
    host.on_sign = lambda email, data: None
    daemon.assert_published_once(build)


@pytest.mark.slow
def test_a_build_that_waits_for_keygen_can_be_canceled(daemon, host, project):
    host.keygen_statuses = [503] * 1000
    build = daemon.submit(render_spec(), project)
    assert "keygen" in wait_for_outage(daemon, build, "sign")
    daemon.run_cli("cancel", build)
    daemon.assert_nothing_published(build, "canceled")


@pytest.mark.slow
def test_a_rejection_by_keygen_is_final(daemon, host, project):
    host.keygen_statuses = [400] * 3  # a canceled task may still send requests
    daemon.assert_nothing_published(daemon.submit(render_spec(), project), "signing_failed")


@pytest.mark.slow
def test_an_outage_outlasts_the_stage_timeout_and_a_restart(create_daemon, host, project):
    stage_timeout = 8
    daemon = create_daemon(signing=host.options, limits={"stage_timeout": stage_timeout}).start()
    host.outage = OUTAGES[0]
    build = daemon.submit(render_spec(), project)
    wait_for_outage(daemon, build, "sign")
    daemon.kill()
    daemon.start()
    time.sleep(2 * stage_timeout)
    host.outage = None
    daemon.assert_published_once(build)


@pytest.mark.slow
def test_an_action_that_was_rejected_can_be_run_again(daemon, host, project):
    task = daemon.assert_published_once(deleted := daemon.submit(render_spec(), project))
    host.outage = "gpg: signing failed: Unusable secret key\n"
    assert "Unusable secret key" in daemon.run_cli("delete", deleted, status=1).stderr
    (action,) = (each for each in daemon.run_json("action", "list") if each["project"] == project)
    assert "Unusable secret key" in daemon.run_cli("action", "retry", action["id"], status=1).stderr
    host.outage = None
    daemon.run_cli("action", "retry", action["id"])
    assert not list_locations(task["repo_dir"])
    assert "no [copr] table" in daemon.run_cli("action", "retry", "--frontend", 1, status=2).stderr
