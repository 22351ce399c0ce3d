"""A fault of an SSH host is never blamed on the package, and `doctor` finds it too."""

import shutil
from contextlib import ExitStack

import pytest

from rpmsmith_backend.config.installation import Installation
from rpmsmith_backend.config.settings import load_config
from rpmsmith_backend.store.database import Database
from rpmsmith_backend.store.tables import Lease
from rpmsmith_worker.builders.base import CancellationToken, CheckError, create_pool
from tests.support.clients import read_log
from tests.support.daemon import DaemonHarness
from tests.support.mount_namespace import MountNamespace
from tests.support.polling import wait_until
from tests.support.specs import render_spec
from tests.support.ssh_servers import SshServers


class HostHarness:
    """One host, whose `work_dir` is an 8 MiB tmpfs, and a daemon that builds on it."""

    def __init__(self, directory, stack):
        self.namespace, servers = stack.enter_context(MountNamespace()), SshServers(directory / "ssh", stack)
        self.work_dir, self.server = servers.work, servers.add_server("host")
        self.namespace.mount_tmpfs(self.work_dir, "size=8m")
        self.server.prefix = self.namespace.prefix
        self.restart_server()
        pool = servers.configure_pool(set_aside=0.01)
        self.daemon = stack.enter_context(
            DaemonHarness(directory, pools=[pool], limits={"attempts": 2})
        ).start()
        config = load_config(directory / "rpmsmith.toml")
        self.pool = create_pool(config.pools[0], Database(Installation(self.daemon.state, config)))

    def restart_server(self, *settings):
        self.server.stop()
        self.server.extra_settings = settings
        self.server.start()

    def assert_fault(self, code, text):
        reason = self.daemon.build(render_spec())["reason"]
        assert (reason["code"], reason["blame"]) == (code, "infrastructure")
        assert text in reason["message"]
        with pytest.raises(CheckError) as raised:
            self.pool.check_health("host")
        assert text in raised.value.problem and raised.value.remedy


@pytest.fixture(scope="module")
def _host(tmp_path_factory):
    with ExitStack() as stack:
        yield HostHarness(tmp_path_factory.mktemp("unfit"), stack)


@pytest.fixture
def host(_host):
    yield _host
    wait_until(lambda: not any(_host.namespace.resolve(_host.work_dir).iterdir()))
    assert _host.namespace.remount(_host.work_dir, "rw,exec")
    (_host.server.dir / ".bashrc").unlink(missing_ok=True)
    if _host.server.extra_settings:
        _host.restart_server()


@pytest.mark.parametrize(
    ("option", "text"), [("noexec", "is mounted noexec"), ("ro", "Read-only file system")]
)
@pytest.mark.slow
def test_a_work_dir_with_an_unusable_mount_option(host, option, text):
    assert host.namespace.remount(host.work_dir, option)
    host.assert_fault("builder_lost", text)


def test_a_disk_that_is_full_before_the_build(host):
    filler = host.namespace.fill_disk(host.work_dir / "filler")
    host.assert_fault("disk_full", "is full")
    filler.unlink()


@pytest.mark.parametrize(
    "script",
    [
        "head -c 20M /dev/zero >big",
        "head -c 20M /dev/zero >big 2>/dev/null || { truncate -s -64K big; exit 1; }",
    ],
    ids=["without an exit status", "without a message"],
)
def test_a_disk_that_fills_during_the_build(host, script):
    task = host.daemon.build(render_spec(build=script))
    assert (task["reason"]["code"], task["attempts"]) == ("disk_full", 1)


def test_a_disk_that_fills_while_the_sources_are_sent(host):
    task = host.daemon.build(render_spec() + "#" * 9 * 2**20)
    assert (task["reason"]["code"], task["attempts"]) == ("disk_full", 1)


def test_another_login_shell_and_its_output(host):
    shell = shutil.which("dash") or "sh"
    host.restart_server(f"""ForceCommand printf Welcome; exec {shell} -c "$SSH_ORIGINAL_COMMAND\"""")
    task = host.daemon.build(render_spec())
    assert task["state"] == "succeeded" and "Welcome" not in read_log(task, "builder-live.log")
    assert host.pool.check_health("host").startswith("logged in; it has RPM version")
    with host.pool.connect_to_host(Lease(handle={"host": "host"}), CancellationToken()) as connection:
        assert connection.run("echo '\\c \\x41 !! é %s\n'\\'$#") == "\\c \\x41 !! é %s\n'0\n"


def test_a_login_shell_that_runs_no_command(host):
    host.restart_server("ForceCommand echo This account is not available; exit 1")
    host.assert_fault("builder_lost", "login shell did not run bash (status 1): 'This account")


def test_a_missing_program(host):
    (host.server.dir / ".bashrc").write_text(f"PATH={host.server.bin}")
    for name in ("bash", "rm"):
        (host.server.bin / name).symlink_to(shutil.which(name))
    host.assert_fault("builder_lost", "it has no flock")
