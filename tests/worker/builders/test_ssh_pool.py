"""The pool of listed hosts, against real SSH servers."""

import re
import signal
from pathlib import Path

import pytest

from tests.support.clients import read_log
from tests.support.debugging_specs import assert_launcher_applies, assert_shell_works
from tests.support.polling import wait_until
from tests.support.specs import render_spec

START_DETACHED_PROCESS = "setsid -f env -i sh -c 'trap \"\" TERM HUP; sleep 600' >/dev/null 2>&1"
PRINT_PORT = "echo on machine $MACHINE"


def get_server_port(task):
    return int(re.findall(r"\non machine (\d+)", read_log(task, "builder-live.log"))[-1])


def wait_for_log(daemon, build_id, text):
    wait_until(lambda: text in read_log(daemon.get_task(build_id)))


def test_a_host_is_left_clean_however_a_build_ends(ssh_servers, create_daemon, tmp_path):
    jump, host = ssh_servers.add_server("jump"), ssh_servers.add_server("host", "ProxyJump jump")
    daemon = create_daemon(pools=[ssh_servers.configure_pool(hosts=["host"])]).start()
    task = daemon.build(render_spec(build=f"{PRINT_PORT}; {START_DETACHED_PROCESS}; mkdir -p a/b; chmod 0 a"))
    assert task["state"] == "succeeded" and get_server_port(task) == host.port and jump.count_logins()
    wait_until(ssh_servers.is_clean)

    failed = daemon.build(render_spec(build="false"))
    scripts = re.findall(r"/\S*/rpm-tmp\.\w+", read_log(failed, "builder-live.log"))
    assert failed["state"] == "failed" and scripts
    wait_until(ssh_servers.is_clean)
    assert not [script for script in scripts if Path(script).exists()]

    build_id = daemon.submit(render_spec(build=f"{START_DETACHED_PROCESS}; {ssh_servers.gated_script}"))
    daemon.wait_for_gate(build_id)
    assert [process for process in ssh_servers.list_processes() if process.cmdline() == ["sleep", "600"]]
    daemon.run_cli("cancel", build_id)
    assert daemon.wait(build_id)["state"] == "canceled"
    wait_until(lambda: ssh_servers.is_clean() and not daemon.execute_sql("SELECT * FROM leases"))
    assert not daemon.list_processes("ssh://")

    (tmp_path / "tree").mkdir()
    (tmp_path / "tree/.hidden").touch()
    (tmp_path / "a.spec").write_text(render_spec(build="test -e %tree/.hidden"))
    manifest, text = tmp_path / "build.toml", 'variants = [{spec = "a.spec", inputs = [{path = "tree", %s}]}]'
    manifest.write_text(text % 'macro = "tree"')
    daemon.run_cli("build", "-p", "acme/tools", manifest)
    manifest.write_text(text % 'at = "/srv/tree"')
    reason = daemon.run_json("build", "-p", "acme/tools", manifest, status=1)["tasks"][0]["reason"]
    assert reason["code"] == "unsupported" and "/srv/tree" in reason["message"]


def test_the_hosts_locale_is_reset_and_login_output_is_ignored(ssh_servers, create_daemon):
    bashrc = ssh_servers.add_server("host").dir / ".bashrc"
    daemon = create_daemon(pools=[ssh_servers.configure_pool()], limits={"attempts": 1}).start()
    bashrc.write_text("export LC_ALL=xx_XX.UTF-8 LANGUAGE=de TAR_OPTIONS=-v; umask 077; echo Welcome")
    assert daemon.build(render_spec(build='test -z "$LANGUAGE"'))["state"] == "succeeded"


@pytest.mark.slow
def test_owners_share_no_host(ssh_servers, create_daemon):
    first, second, reserved = (ssh_servers.add_server(name) for name in ("first", "second", "reserved"))
    daemon = create_daemon(pools=[ssh_servers.configure_pool(host_owners={"reserved": "carol"})]).start()

    def build_and_get_port(owner):
        return get_server_port(daemon.build(render_spec(build=PRINT_PORT), f"{owner}/tools"))

    assert [build_and_get_port(owner) for owner in ("ann", "ann", "bob")] == [
        first.port,
        first.port,
        second.port,
    ]
    reason = daemon.build(render_spec(), "dave/tools")["reason"]
    assert reason["code"] == "unsupported" and "bound to an owner other than dave" in reason["message"]

    running = daemon.submit(render_spec(build=ssh_servers.gated_script), "ann/tools")
    daemon.wait_for_gate(running)
    # Enough to fill the pool, if they were started and then waited for the one host that they may use.
    waiting = [daemon.submit(render_spec(name, build=PRINT_PORT), "ann/tools") for name in ("next", "last")]
    assert build_and_get_port("carol") == reserved.port
    assert [daemon.get_task(build_id)["state"] for build_id in waiting] == ["pending", "pending"]
    assert "the hosts that ann may use are busy" in daemon.run_cli("status", waiting[0]).stdout
    ssh_servers.open_gate()
    assert [get_server_port(daemon.wait(build_id)) for build_id in waiting] == [first.port, first.port]


@pytest.mark.slow
def test_unusable_hosts_are_set_aside_and_retried(ssh_servers, create_daemon):
    down, untrusted = ssh_servers.add_server("down"), ssh_servers.add_server("untrusted", known=False)
    good = ssh_servers.add_server("good")
    down.stop()
    pool = ssh_servers.configure_pool(share_hosts=True, set_aside=600)
    daemon = create_daemon(pools=[pool], limits={"attempts": 1}).start()
    task = daemon.build(render_spec(build=PRINT_PORT))
    assert get_server_port(task) == good.port and not untrusted.count_logins()
    causes = re.findall("Setting host (.*) aside: .*(refused|is unknown)", read_log(task))
    assert causes == [("down", "refused"), ("untrusted", "is unknown")]
    assert daemon.list_topics(1) == ["build.start", "chroot.start", "build.end"]
    assert "Setting host" not in read_log(daemon.build(render_spec(), "another/owner"))

    good.stop()
    assert daemon.build(render_spec())["reason"]["blame"] == "infrastructure"
    build_id = daemon.submit(render_spec(build=PRINT_PORT))
    wait_for_log(daemon, build_id, "are set aside after a failure")
    down.start()
    daemon.client.enable_builder("down")  # ends its suspension
    assert get_server_port(daemon.wait(build_id)) == down.port


@pytest.mark.slow
def test_a_build_outlives_the_daemon_and_a_cancel_does_not_wait_for_a_frozen_host(ssh_servers, create_daemon):
    host = ssh_servers.add_server("host")
    daemon = create_daemon(pools=[ssh_servers.configure_pool()], limits={"ssh_silence": 600}).start()
    build_id = daemon.submit(render_spec(build=ssh_servers.gated_script))
    daemon.wait_for_gate(build_id)
    daemon.kill()
    daemon.start()
    wait_for_log(daemon, build_id, "Attaching to the build again")
    host.signal_all(signal.SIGSTOP)
    daemon.run_cli("cancel", build_id)
    task = daemon.wait(build_id)
    assert task["state"] == "canceled" and read_log(task, "builder-live.log").count("\nat the gate") == 1

    # The host has not been released yet, so the next daemon has to release it.
    daemon.kill()
    host.stop()
    assert ssh_servers.list_processes()
    daemon.start()
    wait_until(lambda: "A cleanup job failed" in daemon.read_daemon_log())
    host.start()
    wait_until(lambda: ssh_servers.is_clean() and not daemon.execute_sql("SELECT * FROM leases"))


@pytest.mark.slow
def test_rpm_runs_through_the_launcher(ssh_servers, create_daemon, project, tmp_path):
    ssh_servers.add_server("host")
    assert_launcher_applies(create_daemon(pools=[ssh_servers.configure_pool()]).start(), project, tmp_path)


@pytest.mark.slow
def test_a_shell_enters_a_kept_host_until_a_build_needs_it(ssh_servers, create_daemon, project):
    ssh_servers.add_server("host")
    daemon = create_daemon(pools=[ssh_servers.configure_pool()]).start()
    build_id = assert_shell_works(daemon, project)
    daemon.run_cli("shell", build_id, "--", START_DETACHED_PROCESS, input="")
    assert daemon.build(render_spec(), project)["state"] == "succeeded"
    assert "a waiting build needed it" in daemon.run_cli("shell", build_id, status=2).stderr
    wait_until(ssh_servers.is_clean)


@pytest.mark.slow
@pytest.mark.skipif(Path("/bin/sh").samefile("/bin/bash"), reason="/bin/sh is bash")
def test_a_bash_expansion_fails_on_a_host_without_user_namespaces(ssh_servers, create_daemon):
    (ssh_servers.add_server("host").bin / "unshare").symlink_to("/bin/false")
    daemon = create_daemon(pools=[ssh_servers.configure_pool()]).start()
    assert daemon.build(render_spec(version="1.%(echo 2)"))["state"] == "succeeded"
    assert "needs bash" in daemon.build(render_spec(version="1%(c=012; echo ${c:0:2})"))["reason"]["message"]
