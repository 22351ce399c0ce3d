"""Variants spread over a pool's hosts, and `retry --failed` builds only what is missing."""

import os
import re
import signal
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import tomli_w

from tests.support.clients import install_packages, read_log
from tests.support.daemon import CHROOT
from tests.support.polling import wait_until
from tests.support.specs import render_spec

OTHER_CHROOT = f"other-1-{CHROOT.rpartition('-')[2]}"
CORE_COUNT = len(os.sched_getaffinity(0))


@pytest.fixture
def write_manifest(tmp_path):
    """Each run of a variant appends its name and its host's port to the file `runs`."""

    def write_manifest(names, script):
        text = render_spec("%{variant}", build=f"echo %{{name}} $MACHINE >>{tmp_path}/runs\n{script}")
        (tmp_path / "a.spec").write_text(text.replace("Release: 1", "Release: %autorelease"))
        variants = [{"spec": "a.spec", "name": name, "defines": {"variant": name}} for name in names]
        (tmp_path / "a.toml").write_text(tomli_w.dumps({"name": "all", "variants": variants}))
        (tmp_path / "runs").touch()
        return tmp_path / "a.toml"

    return write_manifest


def list_runs(tmp_path):
    return sorted(line.split() for line in (tmp_path / "runs").read_text().splitlines())


def test_a_retry_builds_only_the_failed_variant(ssh_servers, create_daemon, write_manifest, tmp_path):
    ssh_servers.add_server("host")
    daemon = create_daemon(pools=[ssh_servers.configure_pool()]).start()
    manifest = write_manifest("abc", f"test %{{name}} != b -o -e {tmp_path}/fixed")
    daemon.run_json("build", "-p", "acme/tools", manifest, status=1)
    daemon.run_json("retry", 1, "--failed", status=1)
    (tmp_path / "fixed").touch()
    task = daemon.assert_published_once(daemon.run_json("retry", 2, "--failed")["id"])
    assert [name for name, _ in list_runs(tmp_path)] == ["a", "b", "b", "b", "c"]
    assert {package["release"] for package in task["packages"]} == {"1.1"}
    assert "Wrote: " in Path(task["result_dir"], "variants/a/build.log").read_text()
    install_packages(task["repo_file"], tmp_path / "root", *"abc")
    assert "nothing of build 3 has failed" in daemon.run_cli("retry", 3, "--failed", status=2).stderr
    wait_until(lambda: not any(daemon.state.glob("staging/**/*.rpm")))
    (tmp_path / "fixed").unlink()
    build = daemon.run_json("retry", 1, status=1)
    assert any(daemon.state.glob("staging/.reusable/**/*.rpm"))
    daemon.client.delete(build["id"])
    wait_until(lambda: not any(daemon.state.glob("staging/**/*.rpm")))


@pytest.mark.slow
@pytest.mark.parametrize("names", ["a", "ab"])
def test_a_retry_publishes_a_finished_chroot_without_a_builder(
    ssh_servers, create_daemon, write_manifest, tmp_path, names
):
    good, _ = ssh_servers.add_server("good"), ssh_servers.add_server("bad")
    pools = [
        ssh_servers.configure_pool(name="good", hosts=["good"]),
        ssh_servers.configure_pool(name="bad", hosts=["bad"], chroots=[OTHER_CHROOT]),
    ]
    daemon = create_daemon(pools=pools).start()
    manifest = write_manifest(names, f"test $MACHINE = {good.port} -o -e {tmp_path}/fixed")
    daemon.run_json("build", "-p", "acme/tools", "-r", CHROOT, "-r", OTHER_CHROOT, manifest, status=1)
    (tmp_path / "fixed").touch()
    wait_until(ssh_servers.is_clean)
    good.stop()
    build = daemon.run_json("retry", 1, "--failed")
    daemon.client.delete(1)
    assert build["published"] == [CHROOT, OTHER_CHROOT]
    assert [name for name, port in list_runs(tmp_path) if int(port) == good.port] == list(names)
    assert [each["name"] for each in build["tasks"][0]["summary"]] == list(names)
    install_packages(build["tasks"][0]["repo_file"], tmp_path / "root", *names)


@pytest.mark.slow
def test_a_canceled_build_keeps_its_finished_variants(ssh_servers, create_daemon, write_manifest, tmp_path):
    ssh_servers.add_server("host")
    daemon = create_daemon(pools=[ssh_servers.configure_pool()]).start()
    manifest = write_manifest("ab", f"if [ %{{name}} = b ]; then {ssh_servers.gated_script}; fi")
    daemon.run_json("build", "-p", "acme/tools", "--nowait", manifest)
    wait_until(lambda: len(list_runs(tmp_path)) == 2 and any(daemon.state.glob("staging/*/store/variants/a")))
    daemon.client.cancel(1)
    daemon.assert_nothing_published(1, "canceled")
    ssh_servers.open_gate()
    daemon.assert_published_once(daemon.run_json("retry", 1, "--failed")["id"])
    assert [name for name, _ in list_runs(tmp_path)] == ["a", "b", "b"]


@pytest.mark.slow
@pytest.mark.parametrize("fault", [None, "daemon", "job", "host"])
def test_variants_spread_over_free_hosts(ssh_servers, create_daemon, write_manifest, tmp_path, fault):
    servers = {str(server.port): server for server in map(ssh_servers.add_server, ("one", "two"))}
    limits = {} if fault == "host" else {"attempts": 1}  # a part then waits for the build's own host
    daemon = create_daemon(pools=[ssh_servers.configure_pool()], limits=limits).start()
    names = [f"v{index:03}" for index in range(3 * CORE_COUNT)]
    daemon.run_json("build", "-p", "acme/tools", "--nowait", write_manifest(names, ssh_servers.gated_script))
    wait_until(lambda: len(list_runs(tmp_path)) == 2 * CORE_COUNT)
    assert {port for _, port in list_runs(tmp_path)} == servers.keys()
    assert [build["id"] for build in daemon.client.builds()["builds"]] == [1]
    if fault == "daemon":
        daemon.kill()
        daemon.start()
    elif fault:
        daemon.wait_for_gate(1)
        own_port = re.findall(r"\non machine (\d+)", read_log(daemon.get_task(1), "builder-live.log"))[0]
        other_port = min(servers.keys() - {own_port})
        if fault == "host":
            daemon.run_cli("builders", "disable", "one" if other_port == next(iter(servers)) else "two")
        for process in ssh_servers.list_processes():
            with suppress(psutil.NoSuchProcess):
                if process.environ().get("MACHINE") == other_port:
                    process.send_signal(signal.SIGKILL)
    ssh_servers.open_gate()
    wait_until(lambda: daemon.get_task(1)["ended_at"])
    task = daemon.assert_published_once(1)
    assert {package["name"] for package in task["packages"]} == {*names}
    assert {package["release"] for package in task["packages"]} == {"1.1"}
    assert len(list_runs(tmp_path)) == len(names) + CORE_COUNT * (fault in ("job", "host"))
    wait_until(ssh_servers.is_clean)
    daemon.wait_for_cleanup()
