"""`--scratch`, `download`, `--cancel-on-exit`, `--env`, and the output of a waiting `build`."""

import io
import os
import signal
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from rpmsmith_backend.errors import BadRequest, NotFound
from rpmsmith_backend.system.tarstream import InvalidArchiveError, generate_archive
from rpmsmith_cli.arguments import parse_environment
from rpmsmith_cli.commands.download import _extract_rpms
from rpmsmith_cli.polling import wait_with_log
from tests.support.clients import list_locations
from tests.support.daemon import CHROOT, RPMSMITH
from tests.support.debugging_specs import open_terminal
from tests.support.specs import GATED, render_spec


def test_a_scratch_build_shows_its_output_publishes_nothing_and_downloads(daemon, project, tmp_path):
    (spec := tmp_path / "hello.spec").write_text(render_spec(build="seq 3"))
    log = daemon.run_cli("build", "-p", project, "--scratch", spec).stderr
    assert log.index("Starting remote build") < log.index("\n1\n2\n3\n") < log.index("Downloading results")
    assert log.count("Executing(%build)") == 1
    (build,) = daemon.client.builds(project=project)["builds"]
    assert (build["state"], build["scratch"], build["published"]) == ("succeeded", True, [])
    assert not daemon.list_announced_files(build["id"])
    assert not [*Path(build["tasks"][0]["repo_dir"]).glob("*/*.rpm")]
    daemon.run_cli("download", build["id"], "-o", tmp_path / "out")
    assert sorted(os.listdir(tmp_path / "out")) == ["hello-1-1.noarch.rpm", "hello-1-1.src.rpm"]
    subprocess.run(["rpm", "-K", "--quiet", *(tmp_path / "out").iterdir()], check=True)
    for name in ("../../pubkey.gpg", "scratch", "/etc/passwd"):
        with pytest.raises(NotFound):
            next(daemon.client.read_result_file(build["id"], CHROOT, name))


@pytest.mark.slow
def test_no_action_publishes_a_scratch_build_and_pruning_removes_it(daemon, project):
    task = daemon.build(render_spec("draft"), project, scratch=True)
    daemon.build(render_spec(), project)
    for command in (("project", "regenerate"), ("key", "resign", "-p")):
        daemon.run_cli(*command, project)
    daemon.run_cli("repo", task["repo_dir"])
    daemon.run_cli("project", "fork", project, f"{project}2")
    for repo_dir in (task["repo_dir"], task["repo_dir"].replace(project, f"{project}2")):
        assert {Path(href).name[:5] for href in list_locations(repo_dir)} == {"hello"}
    daemon.run_cli("prune", "-p", project, "--days", 0)
    assert not Path(task["result_dir"]).exists()


@pytest.mark.slow
def test_a_failed_build_downloads_its_logs_and_spares_the_users_spec(daemon, project, tmp_path):
    (spec := tmp_path / "hello.spec").write_text("edited")
    build_id = daemon.submit(render_spec(build=f"{GATED}; false"), project)
    assert "has not ended" in daemon.run_cli("download", build_id, status=2).stderr
    daemon.wait_for_gate(build_id)
    daemon.open_gate()
    daemon.wait(build_id)
    assert daemon.run_cli("download", build_id, cwd=tmp_path).stdout == "backend.log\nbuilder-live.log\n"
    assert "through the gate" in (tmp_path / "builder-live.log").read_text() and spec.read_text() == "edited"


@pytest.mark.parametrize("size", [100, 1000, 1536])
def test_a_truncated_download_is_an_error_and_leaves_no_partial_rpm(tmp_path, size):
    files = [(name, io.BytesIO(bytes(1024))) for name in ("a.rpm", "b.rpm")]
    with pytest.raises(InvalidArchiveError, match="truncated"):
        list(_extract_rpms(iter([b"".join(generate_archive(files, 100))[:size]]), tmp_path))
    assert os.listdir(tmp_path) == ["a.rpm"] * (size == 1536)


def test_a_pending_task_is_polled_with_backoff():
    timeouts, pending = [], {"chroot": CHROOT, "state": "pending", "waiting": "busy"}

    def get_build(_, wait):
        timeouts.append(wait)
        if len(timeouts) == 100:
            raise NotFound("the build was deleted")
        return {"tasks": [pending]}

    with pytest.raises(NotFound):
        wait_with_log(SimpleNamespace(build=get_build), {"id": 1, "tasks": [pending]})
    assert (timeouts[0], timeouts[-1]) == (0.25, 30)
    assert all(timeout <= 0.25 + sum(timeouts[:index]) / 10 + 1e-9 for index, timeout in enumerate(timeouts))


@pytest.mark.parametrize(
    "number",
    [
        signal.SIGKILL,
        *(pytest.param(each, marks=pytest.mark.slow) for each in (signal.SIGINT, signal.SIGTERM)),
    ],
)
def test_cancel_on_exit_cancels_after_any_signal(daemon, project, tmp_path, number):
    (spec := tmp_path / "hello.spec").write_text(render_spec(build=GATED))
    command = ["env", "--default-signal", RPMSMITH, "build", "-p", project, "--cancel-on-exit", spec]
    with subprocess.Popen(command, env=daemon.env, stderr=subprocess.PIPE, process_group=0) as process:
        assert b"at the gate\n" in process.stderr  # so the output is shown while the build runs
        os.killpg(process.pid, number)
        assert (b"is canceled" in process.stderr.read()) == (number != signal.SIGKILL)
    (build,) = daemon.client.builds(project=project)["builds"]
    assert daemon.wait(build["id"])["state"] == "canceled"


@pytest.mark.slow
def test_a_builds_output_cannot_control_the_terminal(daemon, project, tmp_path):
    (spec := tmp_path / "hello.spec").write_text(render_spec(build=r"printf '\33[31mred\33]0;title\7\n'"))
    with open_terminal(daemon, "build", "-p", project, "--cancel-on-exit", spec) as terminal:
        terminal.expect("\n\\x1b[31mred\\x1b]0;title\\x07")
        terminal.expect("succeeded: hello")
        assert terminal.process.wait(60) == 0


def test_env_takes_a_value_or_the_shells_and_never_repeats_one(monkeypatch):
    monkeypatch.setenv("PASSED", "a=b")
    monkeypatch.delenv("ABSENT", raising=False)
    assert parse_environment(["PASSED", "EMPTY=", "A=b=c"]) == {"PASSED": "a=b", "EMPTY": "", "A": "b=c"}
    for argument in ("ABSENT", "hunter-2", "A-B=hunter", "A=hunter\udcff"):
        with pytest.raises(BadRequest) as error:
            parse_environment([argument])
        assert "hunter" not in str(error.value)
