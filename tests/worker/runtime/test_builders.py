"""A lost builder is replaced, up to limits.attempts times."""

import signal
from contextlib import suppress

import psutil
import pytest

from rpmsmith_worker.builders import sandbox_process
from tests.support.clients import read_log
from tests.support.daemon import CHROOT
from tests.support.fault_injection import configure_faulty_pool, inject_fault
from tests.support.polling import wait_until
from tests.support.specs import GATED, render_spec


def list_sshd_processes(daemon):
    init = psutil.Process(sandbox_process.find_init_pid(daemon.list_sandboxes()[0]))
    sshd_processes = []
    for process in init.children(recursive=True):
        with suppress(psutil.NoSuchProcess):  # the build's own processes are short-lived
            if process.name().startswith("sshd"):
                sshd_processes.append(process)
    return sshd_processes


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("refuse", "Connection refused"),
        ("no response", "SSH connection failed"),
        ("endless output", "printed more than"),
    ],
)
@pytest.mark.slow
def test_an_unusable_builder_is_replaced_with_one_start_and_one_end(faulty, project, fault, cause):
    inject_fault(faulty, fault)
    task = faulty.assert_published_once(faulty.submit(render_spec(), project))
    assert task["attempts"] == 2
    assert cause in read_log(task)
    (builder,) = faulty.client.list_builders()
    assert cause in builder["last_error"] and builder["health"] == "up"
    assert faulty.list_workers()[0].memory_info().rss < 200 * 2**20


def test_three_unusable_builders_end_the_task(faulty, project):
    inject_fault(faulty, "refuse", 3)
    task = faulty.assert_nothing_published(faulty.submit(render_spec(), project), "builder_lost")
    assert (task["attempts"], task["reason"]["blame"]) == (3, "infrastructure")
    faulty.wait_for_cleanup()


def test_a_builder_that_dies_in_mid_build_leaves_both_attempts_in_the_log(faulty, project):
    build = faulty.submit(render_spec(build=GATED), project)
    follower = faulty.client.log(build, CHROOT, "builder", follow=True)
    faulty.wait_for_gate(build)
    seen = next(follower)
    sandbox_process.kill_sandbox(faulty.list_sandboxes()[0])
    faulty.wait_for_gate(build, count=2)
    faulty.open_gate()
    log = read_log(faulty.assert_published_once(build), "builder-live.log")
    assert (seen + b"".join(follower)).decode() == log
    first, second = log.split("==> attempt 2, on another builder")
    assert ("through the gate" in first, "through the gate" in second) == (False, True)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["cut", "frozen"])
@pytest.mark.slow
def test_a_broken_connection_does_not_restart_the_build(faulty, project, number):
    build = faulty.submit(render_spec(build=f"set +x; {GATED}"), project)
    faulty.wait_for_gate(build)
    for sshd in list_sshd_processes(faulty):
        with suppress(psutil.NoSuchProcess):  # a session's process exits with the one before it
            sshd.send_signal(number)
    wait_until(lambda: "builder-live.log file, attempt 2" in read_log(faulty.get_task(build)))
    faulty.open_gate()
    assert faulty.assert_published_once(build)["attempts"] == 1


def test_a_release_that_fails_is_tried_again(faulty, project):
    fault = inject_fault(faulty, "no release")
    task = faulty.assert_published_once(faulty.submit(render_spec(), project))
    assert "the allocator is unavailable" in read_log(task)
    assert len(faulty.list_sandboxes()) == 1
    fault.unlink()
    faulty.wait_for_cleanup()
    assert faulty.execute_sql("SELECT * FROM leases") == []


def test_a_task_that_never_gets_a_builder_ends(create_daemon):
    daemon = create_daemon(pools=[configure_faulty_pool()], limits={"stage_timeout": 1}).start()
    inject_fault(daemon, "no builder")
    assert (
        "allocate stage"
        in daemon.assert_nothing_published(daemon.submit(render_spec()), "stalled")["reason"]["message"]
    )


@pytest.mark.slow
def test_a_renamed_host_leaks_no_sandbox(create_daemon):
    daemon = create_daemon(workers={"lease_seconds": 2}).start()
    build = daemon.submit(render_spec(build=GATED))
    daemon.wait_for_gate(build)
    daemon.kill()
    daemon.configure(host_name="renamed")
    daemon.start().wait_for_gate(build, count=2)
    wait_until(lambda: len(daemon.list_sandboxes()) == 1)
    daemon.open_gate()
    daemon.assert_published_once(build)
    daemon.wait_for_cleanup()
