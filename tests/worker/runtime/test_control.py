"""Cancel, timeout and retry."""

import psutil
import pytest

from tests.support.clients import read_log
from tests.support.fault_injection import inject_fault
from tests.support.polling import wait_until
from tests.support.specs import GATED, render_spec

IGNORES_SIGNALS = """
trap '' TERM INT HUP; setsid -f sleep 7654321; set +x
echo at the gate; while :; do echo noise; sleep 0.01; done
"""


def list_surviving_processes():
    return [each for each in psutil.process_iter(["cmdline"]) if each.info["cmdline"] == ["sleep", "7654321"]]


def assert_canceled(daemon, build):
    task = daemon.assert_nothing_published(build, "canceled")
    assert (task["state"], task["reason"]["blame"]) == ("canceled", "user")
    assert daemon.list_copr_events(build)[-1]["body"]["status"] == 2
    assert daemon.list_sandboxes() == []
    return task


def test_cancel_ends_a_build_that_ignores_signals_and_all_its_processes(faulty, project):
    build = faulty.submit(render_spec(build=IGNORES_SIGNALS), project)
    faulty.wait_for_gate(build)
    assert list_surviving_processes()
    assert faulty.run_json("cancel", build)["state"] == "canceled"
    assert not list_surviving_processes()
    assert "noise" in read_log(assert_canceled(faulty, build), "builder-live.log")
    assert faulty.run_json("cancel", build)["state"] == "canceled"


def test_the_timeout_is_enforced_whatever_the_build_does(faulty, project):
    task = faulty.assert_nothing_published(
        faulty.submit(render_spec(build=IGNORES_SIGNALS), project, timeout=2), "timeout"
    )
    assert task["reason"]["blame"] == "package"
    assert "noise" in read_log(task, "builder-live.log")
    assert not list_surviving_processes()


@pytest.mark.parametrize(
    "point",
    ["before acquire", "before start", "after start", "after download", "after check", "before createrepo"],
)
def test_cancel_wins_at_every_point_before_the_commit_point(faulty, project, point):
    hang = inject_fault(faulty, f"hang {point}")
    build = faulty.submit(render_spec(), project)
    wait_until(lambda: hang.read_text() == "hanging")
    faulty.client.cancel(build)
    hang.unlink()
    assert_canceled(faulty, build)
    faulty.wait_for_cleanup()


def test_cancel_does_not_wait_for_a_slow_signer(faulty, project):
    hang = inject_fault(faulty, "hang before key")
    build = faulty.submit(render_spec(), project)
    wait_until(lambda: hang.read_text() == "hanging")
    faulty.client.cancel(build)
    assert faulty.client.build(build, wait=20)["state"] == "canceled"


def test_cancel_is_too_late_after_the_commit_point(faulty, project):
    hang = inject_fault(faulty, "hang after createrepo")
    build = faulty.submit(render_spec(), project)
    wait_until(lambda: hang.read_text() == "hanging")
    faulty.client.cancel(build)
    hang.unlink()
    faulty.assert_published_once(build)


def test_cancel_while_no_builder_is_free(faulty, project):
    inject_fault(faulty, "no builder")
    build = faulty.submit(render_spec(), project)
    wait_until(lambda: "Trying to allocate VM" in read_log(faulty.get_task(build)))
    faulty.client.cancel(build)
    assert_canceled(faulty, build)
    assert faulty.list_topics(build) == ["build.end"]


def test_a_cancel_survives_a_restart(faulty, project):
    build = faulty.submit(render_spec(build=GATED), project)
    faulty.wait_for_gate(build)
    faulty.list_workers()[0].suspend()
    faulty.client.cancel(build)
    faulty.kill()
    faulty.start()
    assert_canceled(faulty, build)


def test_retry_is_a_new_build_of_the_same_sources(faulty, project):
    inject_fault(faulty, "refuse", 3)
    failed = faulty.submit(render_spec(), project)
    faulty.assert_nothing_published(failed, "builder_lost")
    again = faulty.run_json("retry", failed)["id"]
    assert again > failed
    faulty.assert_published_once(again)
    assert faulty.get_task(failed)["state"] == "failed"


def test_a_build_that_has_not_ended_cannot_be_retried(faulty, project):
    inject_fault(faulty, "no builder")
    build = faulty.submit(render_spec(), project)
    assert "is still" in faulty.run_cli("retry", build, status=2).stderr
    faulty.run_cli("cancel", build)
