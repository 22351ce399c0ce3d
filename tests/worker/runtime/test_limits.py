"""Limits on what a build may use and leave, and a full disk."""

import re
import subprocess
from pathlib import Path

import psutil
import pytest

from rpmsmith_worker.builders import sandbox_process
from rpmsmith_worker.builders.sandbox_usage import exceeds_memory_limit
from tests.support.clients import read_log
from tests.support.daemon import DaemonHarness
from tests.support.polling import wait_until
from tests.support.specs import GATED, render_spec

MiB = 2**20


@pytest.fixture(scope="module")
def strict(tmp_path_factory):
    limits = {"log_size": "1 MiB", "result_size": "4 MiB", "result_files": 50, "upload_size": "1 MiB"}
    pool = {"name": "small", "memory": "300 MiB", "processes": 60}
    with DaemonHarness(tmp_path_factory.mktemp("strict"), limits=limits, pools=[pool]) as daemon:
        yield daemon.start()


def test_a_long_log_keeps_its_start_and_end_and_notes_that_it_was_cut(strict, project):
    output_script = "echo the start; head -c 200M /dev/zero | tr '\\0' x; echo; echo the end"
    log = read_log(
        strict.assert_published_once(strict.submit(render_spec(build=output_script), project)),
        "builder-live.log",
    )
    assert MiB < len(log) < MiB + 200
    assert re.search(
        r"\nthe start\n.*\n\[rpmsmith: the log was cut here; 2\d{8} bytes .*\nthe end\n", log, re.S
    )
    assert strict.list_workers()[0].memory_info().rss < 200 * MiB


@pytest.mark.parametrize("names", ["a", "ab"], ids=["single", "variants"])
def test_a_long_log_is_cut_on_the_builder_too(strict, project, tmp_path, names):
    for name in names:
        script = f"yes | head -c 30M; touch /tmp/written; set +x; {GATED}" if name == "a" else ""
        (tmp_path / f"{name}.spec").write_text(render_spec(name, build=script))
    build = strict.run_json("build", "-p", project, "--nowait", *sorted(tmp_path.glob("*.spec")))["id"]
    box = wait_until(
        lambda: [each for each in strict.list_sandboxes() if (each / "box/tmp/written").exists()]
    )[0]
    logs = [box / "box/work/job" / name for name in ("log", "a.log")[: len(names)]]
    wait_until(lambda: all(log.stat().st_blocks * 512 < 1.1 * MiB for log in logs))
    strict.open_gate()
    assert "\0" not in read_log(strict.assert_published_once(build), "builder-live.log")


def test_a_log_that_is_cut_survives_a_restart(strict, project):
    build = strict.submit(render_spec(build=f"set +x; seq 500000; {GATED}"), project)
    wait_until(lambda: len(read_log(strict.get_task(build), "builder-live.log")) == MiB // 2)
    strict.kill()
    strict.start().open_gate()
    log = read_log(strict.assert_published_once(build), "builder-live.log")
    assert (log.count("was cut here"), log.count("\n1\n2\n3\n"), log.count("\n500000\nat the gate\n")) == (
        1,
        1,
        1,
    )


@pytest.mark.parametrize(
    ("script", "key"),
    [
        ("truncate -s 1T $OUT/big.log", "limits.result_size"),
        ("touch $OUT/{1..60}.log", "limits.result_files"),
    ],
)
def test_too_much_of_a_result_is_rejected(strict, project, script, key):
    task = strict.assert_nothing_published(
        strict.submit(render_spec(build=script), project), "results_too_large"
    )
    assert key in task["reason"]["message"]


def test_a_log_that_is_cut_among_the_packages_publishes_none_of_them(strict, project):
    output_script = (
        "%define _use_internal_dependency_generator 0\n%define __find_provides sh -c 'seq 300000 >&2'"
    )
    output_script += "\n%define _rpmformat 4"  # format 6 has no external dependency generator
    strict.assert_nothing_published(
        strict.submit(render_spec(tags=output_script), project), "results_too_large"
    )


def test_too_large_an_upload_is_rejected(strict, project, tmp_path):
    (tmp_path / "a.spec").write_text(render_spec(tags="Source: big"))
    (tmp_path / "big").write_bytes(bytes(30 * MiB))
    before = set((strict.state / "uploads").iterdir())
    assert (
        "limits.upload_size" in strict.run_cli("build", "-p", project, tmp_path / "a.spec", status=2).stderr
    )
    assert set((strict.state / "uploads").iterdir()) == before


def test_a_build_that_takes_too_much_memory_is_stopped(strict, project):
    allocation_script = (
        "for n in 1 2 3 4; do python3 -c 'import time; x = b\"x\" * 2**27; time.sleep(100)' & done; wait"
    )
    strict.assert_nothing_published(
        strict.submit(render_spec(build=allocation_script), project), "out_of_memory"
    )


@pytest.mark.parametrize(
    "statement",
    [
        'fd = os.memfd_create("m"); [os.write(fd, bytes(2**20)) for _ in range(400)]',
        '[(fd := os.memfd_create("m"), os.write(fd, bytes(2**24)), libc.mmap(0, 2**24, 1, 1, fd, 0),'
        " os.close(fd)) for _ in range(25)]",
        # Detached segments, which no process has.
        "[(libc.memset(a := c_void_p(libc.shmat(libc.shmget(0, 2**24, 0o600), 0, 0)), 1, 2**24),"
        " libc.shmdt(a)) for _ in range(25)]",
    ],
    ids=["memfd", "mapped", "sysv"],
)
def test_memory_outside_the_heap_counts(strict, project, statement):
    setup = "import os, time; from ctypes import *; libc = CDLL(None); libc.shmat.restype = c_void_p"
    script = f"python3 -c '{setup}; {statement}; time.sleep(1000)'"
    strict.assert_nothing_published(strict.submit(render_spec(build=script), project), "out_of_memory")


def test_a_mapped_memfd_counts_once(strict, project):
    program = 'import mmap, os; fd = os.memfd_create("m"); os.ftruncate(fd, size := 200 << 20)\n'
    program += "m = mmap.mmap(fd, size); [m.write(bytes(2**20)) for _ in range(200)]\n"
    build = strict.submit(render_spec(build=f"python3 -c '{program}os.system(\"{GATED}\")'"), project)
    strict.wait_for_gate(build)
    pid = sandbox_process.find_init_pid(strict.list_sandboxes()[0])
    assert [exceeds_memory_limit(pid, limit * MiB) for limit in (200, 300)] == [True, False]
    strict.open_gate()
    strict.assert_published_once(build)


def test_a_sandbox_that_has_not_changed_its_root_does_not_count_the_hosts_processes():
    with subprocess.Popen(["unshare", "-Upf", "--kill-child", "sleep", "1000"]) as launcher:
        try:
            (init,) = wait_until(psutil.Process(launcher.pid).children)
            assert not exceeds_memory_limit(init.pid, 20 * MiB)
        finally:
            launcher.kill()


def test_a_build_cannot_start_more_processes_than_allowed(strict, project):
    program = 'import subprocess; [subprocess.Popen(["sleep", "1"]) for _ in range(100)]'
    many = f"python3 -c '{program}'"
    task = strict.assert_nothing_published(strict.submit(render_spec(build=many), project), "build_failed")
    assert "Resource temporarily unavailable" in task["reason"]["message"]


@pytest.mark.slow
def test_new_tasks_wait_while_disk_space_is_low(create_daemon):
    daemon = create_daemon(limits={"min_free_disk": "900 PiB"}).start()
    build = daemon.submit(render_spec())
    assert daemon.client.build(build, wait=1.5)["state"] == "pending"
    assert "disk space is low" in daemon.run_cli("status", build).stdout
    daemon.stop()
    daemon.configure(limits={})
    daemon.start().assert_published_once(build)


@pytest.mark.slow
def test_results_that_do_not_fit_blame_the_infrastructure(create_daemon):
    """The daemon runs in a mount namespace of its own, where its results are on an 8 MiB tmpfs."""
    daemon = create_daemon()
    results = daemon.state / "results"
    results.mkdir()
    tmpfs_prefix = [
        "bwrap",
        "--dev-bind",
        "/",
        "/",
        "--size",
        str(8 * MiB),
        "--tmpfs",
        str(results),
        "--die-with-parent",
    ]
    daemon.start(prefix=tmpfs_prefix)
    small = daemon.build(render_spec("small"))
    big = daemon.submit(render_spec("big").replace("echo hello", "head -c 12M /dev/urandom"))
    reason = daemon.wait(big)["reason"]
    assert (reason["code"], reason["blame"]) == ("disk_full", "infrastructure")
    assert daemon.build(render_spec("after"))["state"] == small["state"] == "succeeded"
    seen = Path(f"/proc/{daemon.pid}/root{results}")
    assert sorted({rpm.name.partition("-")[0] for rpm in seen.rglob("*.rpm")}) == ["after", "small"]
    assert "Disk full" in daemon.run_cli("logs", big).stdout
