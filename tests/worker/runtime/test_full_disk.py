"""Builds that fill the disk of the state directory: a small tmpfs in a mount namespace of its own."""

import shutil
import subprocess
import sys
from contextlib import suppress

import pytest

from rpmsmith_cli.client import Client
from tests.support.daemon import DaemonHarness
from tests.support.mount_namespace import MountNamespace
from tests.support.polling import wait_until
from tests.support.specs import GATED, render_spec

MiB = 2**20
DISK_SIZE, INODE_COUNT = 150 * MiB, 5000


class SmallDiskDaemon(DaemonHarness):
    def __init__(self, directory, namespace):
        super().__init__(directory)
        namespace.mount_tmpfs(self.state, f"size={DISK_SIZE},nr_inodes={INODE_COUNT}")
        self.namespace, self.state = namespace, namespace.resolve(self.state)
        self.client = Client(self.state / "run/api.sock")

    def start(self):
        return super().start(prefix=self.namespace.prefix)

    def get_task(self, build_id):
        task = super().get_task(build_id)
        return {**task, "result_dir": self.namespace.resolve(task["result_dir"])}

    @property
    def free_size(self):
        return shutil.disk_usage(self.state).free

    def fill_disk(self, free_size):
        self.wait_for_cleanup()
        self.namespace.fill_disk(self.dir / "state/filler", free_size)


@pytest.fixture(scope="module")
def _small(tmp_path_factory):
    with (
        MountNamespace() as namespace,
        SmallDiskDaemon(tmp_path_factory.mktemp("small"), namespace) as daemon,
    ):
        yield daemon.start()


@pytest.fixture
def small(_small):
    yield _small
    (_small.state / "filler").unlink(missing_ok=True)


def fill_completely(daemon):
    with suppress(OSError), (daemon.state / "filler").open("wb", buffering=0) as file:
        while True:
            file.write(bytes(MiB))


def assert_ended(daemon, build, code, blame="package"):
    reason = daemon.wait(build)["reason"]
    assert (reason["code"], reason["blame"]) == (code, blame), reason
    assert daemon.list_topics(build).count("build.end") == 1
    return reason["message"]


@pytest.mark.parametrize(
    ("script", "key"),
    [
        ("head -c 190M /dev/zero >big", "`disk`"),
        ("exec 3>/tmp/big; rm /tmp/big; head -c 190M /dev/zero >&3", "`disk`"),
        ("seq 6000 | xargs touch", "`files`"),
    ],
    ids=["file", "deleted", "inodes"],
)
@pytest.mark.slow
def test_a_build_that_fills_the_disk_is_blamed_and_another_continues(small, project, script, key):
    other = small.submit(render_spec("other", build=f"set +x; {GATED}"), project)
    small.wait_for_gate(other)
    build = small.submit(render_spec(build=f"{script} || true; sleep 1000"), project)
    assert key in assert_ended(small, build, "disk_limit")
    assert small.free_size > DISK_SIZE // 2
    small.open_gate()
    assert small.wait(other)["state"] == "succeeded"


def test_a_build_within_its_limit_is_stopped_before_it_takes_the_last_space(small, project):
    small.fill_disk(free_size=40 * MiB)
    build = small.submit(render_spec(build="head -c 60M /dev/zero >big || true; sleep 1000"), project)
    assert "used the most" in assert_ended(small, build, "disk_limit")


def test_a_disk_that_a_build_filled_while_the_daemon_was_stopped_is_freed(small, project):
    script = f"{GATED}; head -c 190M /dev/zero >big || true; sleep 1000"
    build = small.submit(render_spec(build=script), project)
    small.wait_for_gate(build)
    small.kill()
    small.open_gate()
    wait_until(lambda: small.free_size == 0)
    assert_ended(small.start(), build, "disk_limit")


def test_a_build_is_canceled_while_other_files_fill_the_disk(small, project):
    build = small.submit(render_spec(build=f"set +x; {GATED}"), project)
    small.wait_for_gate(build)
    wait_until((small.state / "db/spare-space").exists)
    checkpoint = [sys.executable, "-m", "sqlite3", small.dir / "state/db/rpmsmith.sqlite"]
    # With an empty write-ahead log, the next write needs new space.
    subprocess.run([*small.namespace.prefix, *checkpoint, "PRAGMA wal_checkpoint(TRUNCATE)"], check=True)
    fill_completely(small)
    small.client.cancel(build)
    assert_ended(small, build, "canceled", blame="user")
    assert small.list_sandboxes() == []


def test_the_results_of_a_failed_build_leave_room_for_the_next(small, project):
    small.fill_disk(free_size=20 * MiB)
    script = f"truncate -s {small.free_size - 4 * MiB} $OUT/big.log; echo kept >$OUT/small.log; "
    script += "truncate -s 1M $OUT/x{1..30}.log; exit 1"
    build = small.submit(render_spec(build=script), project)
    assert_ended(small, build, "build_failed")
    result_dir = small.get_task(build)["result_dir"]
    assert ((result_dir / "big.log").exists(), (result_dir / "small.log").exists()) == (False, True)
    assert 0 < len(list(result_dir.glob("x*.log"))) <= 6
    assert small.build(render_spec(), project)["state"] == "succeeded"


def test_an_endless_log_leaves_room_for_the_next_build(small, project):
    build = small.submit(render_spec(build="yes"), project)
    assert_ended(small, build, "disk_limit")
    assert small.build(render_spec(), project)["state"] == "succeeded"


@pytest.mark.parametrize("is_full_at_exit", [True, False], ids=["lost", "failed"])
def test_a_build_that_fails_while_other_files_fill_the_disk_is_repeated(small, project, is_full_at_exit):
    """The first attempt's write fails. It exits at once, or when there is space again."""
    handler = (
        "exit 1"
        if is_full_at_exit
        else "mv /tmp/gate /tmp/failed; until echo >probe; do sleep 0.1; done; exit 1"
    )
    script = f"set +x; {GATED}; head -c 2M /dev/zero >data || {{ {handler}; }}"
    small.wait_for_cleanup()  # which would free space later
    build = small.submit(render_spec(build=script), project)
    small.wait_for_gate(build)
    (sandbox,) = small.list_sandboxes()
    marker = small.state / "run/builder-disk-full"
    marked_at = marker.stat().st_mtime
    fill_completely(small)
    wait_until(lambda: marker.stat().st_mtime > marked_at)
    small.open_gate()
    wait_until((sandbox / ("box/work/job/status" if is_full_at_exit else "box/tmp/failed")).exists)
    (small.state / "filler").unlink()
    small.wait_for_gate(build, count=2)
    small.open_gate()
    task = small.wait(build)
    assert (task["state"], task["attempts"]) == ("succeeded", 2)
