"""Clean roots under faults and contention. Each test has a daemon and a cache of its own."""

import os
import shutil
import signal
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.support.chroots import TEST_CHROOT, configure_chroot
from tests.support.clients import read_log
from tests.support.daemon import is_alive
from tests.support.distribution import REPOSITORY_PATH, create_repository, get_distribution
from tests.support.distribution_repository import PackageSpec
from tests.support.mirror import Hold, Mirror
from tests.support.polling import wait_until
from tests.support.specs import GATED, render_spec

pytestmark = pytest.mark.slow

NEEDS_MAKE = render_spec(tags="BuildRequires: make", build="make --version")


@pytest.fixture
def mirror(tmp_path):
    directory = get_distribution().link_into(tmp_path / "www")
    create_repository(directory / "updates", [PackageSpec("placeholder")])
    with Mirror(directory) as mirror:
        yield mirror


@pytest.fixture
def create_daemon(create_daemon, mirror):
    chroot = configure_chroot(f"{mirror.url}/{REPOSITORY_PATH}", f"{mirror.url}/updates")
    return lambda **config: create_daemon(chroots=[chroot], **config)


def submit(daemon, text=NEEDS_MAKE, **options):
    return daemon.submit(text, chroots=[TEST_CHROOT], **options)


def test_simultaneous_builds_create_a_root_once(create_daemon, mirror):
    daemon = create_daemon(pools=[{"name": "local", "capacity": 4}]).start()
    hold = mirror.set_fault("*/bash-*", Hold())
    build_ids = [submit(daemon, NEEDS_MAKE.replace("hello", f"p{index}")) for index in range(4)]
    waiting = "Waiting while another build is creating the same base root"
    wait_until(lambda: sum(waiting in read_log(daemon.get_task(each)) for each in build_ids) == 3)
    hold.release()
    logs = "".join(read_log(daemon.assert_published_once(each)) for each in build_ids)
    assert logs.count("] Installing ") == 2
    assert len(mirror.list_requests("*.rpm")) == len(set(mirror.list_requests("*.rpm")))


def test_a_wrong_signature_fails_the_task_and_names_the_package(create_daemon, mirror):
    create_repository(mirror.directory / "updates", [PackageSpec("make", "99")], signed="other")
    daemon = create_daemon().start()
    reason = daemon.assert_nothing_published(submit(daemon), "build_root_failed")["reason"]
    assert reason["blame"] == "infrastructure" and "make-99-1.td1.noarch is rejected" in reason["message"]


def test_cancel_and_timeout_interrupt_a_download(create_daemon, mirror):
    daemon = create_daemon(build_roots={"download_timeout": 3600}).start()
    hold = mirror.set_fault("*/make-*", Hold())
    build_id = submit(daemon)
    wait_until(hold.requested.is_set)
    daemon.client.cancel(build_id)
    daemon.assert_nothing_published(build_id, "canceled")
    daemon.assert_nothing_published(submit(daemon, timeout=1), "timeout")
    hold.release()
    daemon.assert_published_once(submit(daemon))


def test_a_kill_during_an_installation_corrupts_nothing(create_daemon, mirror):
    scriptlet = "trap 'touch /etc/complete; exit' USR1; touch /etc/started; while :; do sleep 0.05; done"
    create_repository(mirror.directory / "updates", [PackageSpec("slow", scriptlets={"post": scriptlet})])
    daemon = create_daemon().start()
    temporary = daemon.state / "build-roots/tmp"

    def find_scriptlet():
        for process in daemon.list_workers()[0].children(recursive=True):
            with suppress(psutil.Error):
                if (
                    "rpm-tmp" in " ".join(process.cmdline()[:2])
                    and Path(f"/proc/{process.pid}/root/etc/started").exists()
                ):
                    return process
        return None

    build_id = submit(daemon, render_spec(tags="BuildRequires: slow", build="test -e /etc/complete"))
    first = wait_until(find_scriptlet)
    daemon.kill()
    wait_until(lambda: not is_alive(first))
    assert len(list(daemon.state.glob("build-roots/layers/*"))) == 1 and any(temporary.iterdir())
    daemon.start()
    wait_until(find_scriptlet).send_signal(signal.SIGUSR1)
    assert daemon.assert_published_once(build_id)["attempts"] == 1
    wait_until(lambda: not any(temporary.iterdir()))


def test_a_full_disk_is_named_and_corrupts_nothing(create_daemon):
    daemon = create_daemon()
    cache = daemon.state / "build-roots"
    cache.mkdir()
    daemon.start(
        prefix=["bwrap", "--dev-bind", "/", "/", "--size", str(2**29), "--tmpfs", cache, "--die-with-parent"]
    )
    filler = Path(f"/proc/{daemon.pid}/root{cache}/filler")
    # The disk fills while downloading, while unpacking, and while rpm installs.
    for free_size in (2**24, 2**26, 170 * 2**20):
        with filler.open("wb") as file:
            os.posix_fallocate(
                file.fileno(),
                0,
                shutil.disk_usage(filler).total
                - free_size
                - sum(path.stat().st_size for path in filler.parent.glob("*/*") if path.is_file())
                - 2**20,
            )
        reason = daemon.assert_nothing_published(submit(daemon), "disk_full")["reason"]
        assert "root cache" in reason["message"]
    filler.unlink()
    daemon.assert_published_once(submit(daemon))


def test_eviction_spares_the_root_of_a_running_build_across_a_restart(create_daemon):
    daemon = create_daemon(build_roots={"cache_size": 0}).start()
    layers = daemon.state / "build-roots/layers"
    running = submit(daemon, render_spec(tags="BuildRequires: make", build=f"{GATED}; make --version"))
    daemon.wait_for_gate(running)
    daemon.kill()
    daemon.start().assert_published_once(
        submit(daemon, render_spec("other", tags="BuildRequires: placeholder"))
    )
    wait_until(lambda: len(list(layers.iterdir())) == 2)
    daemon.open_gate()
    daemon.assert_published_once(running)
    wait_until(lambda: not any(layers.iterdir()))


def test_the_limits_on_disk_memory_and_log_apply_in_a_clean_root(create_daemon):
    pool = {"name": "local", "memory": "100 MiB", "disk": "20 MiB"}
    daemon = create_daemon(pools=[pool], limits={"log_size": 20_000}).start()
    scripts = {
        "disk_limit": "exec 3>big; rm big; head -c 30M /dev/zero >&3; sleep 1000",
        "out_of_memory": "head -c 150M /dev/zero | tail -c 150M | sleep 1000",
    }
    builds = {code: submit(daemon, render_spec(build=script)) for code, script in scripts.items()}
    for code, build in builds.items():
        daemon.assert_nothing_published(build, code)
    # The request for make is served although the log, which announces it, has been cut.
    text = render_spec(build="make --version", extra="%prep\nseq 20000\n%generate_buildrequires\necho make")
    assert daemon.wait(submit(daemon, text))["state"] == "succeeded"


def test_builds_continue_when_the_mirror_is_down(create_daemon, mirror):
    daemon = create_daemon(build_roots={"metadata_expire": 0}).start()
    daemon.assert_published_once(submit(daemon))
    mirror.stop()
    assert "Using cached metadata" in read_log(
        daemon.assert_published_once(submit(daemon, NEEDS_MAKE.replace("hello", "b")))
    )
    task = daemon.assert_nothing_published(
        submit(daemon, render_spec(tags="BuildRequires: gcc")), "build_root_failed"
    )
    assert "Connection refused" in task["reason"]["message"]
    task = daemon.assert_nothing_published(
        submit(daemon, render_spec(tags="BuildRequires: new")), "missing_dependency"
    )
    assert "may be outdated" in task["reason"]["message"]
