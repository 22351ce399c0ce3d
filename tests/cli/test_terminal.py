"""Terminal-only behaviour: completion, progress, and escaping of a build's control characters."""

import os
import pty
import subprocess
import termios
from contextlib import suppress

import pytest

from tests.support.daemon import RPMSMITH
from tests.support.specs import GATED, render_spec


def run_on_terminal(daemon, *arguments, on_output=lambda output: None):
    primary, secondary = pty.openpty()
    termios.tcsetwinsize(secondary, (24, 100))
    with subprocess.Popen(
        [RPMSMITH, *map(str, arguments)], env=daemon.env, stdout=secondary, stderr=secondary
    ):
        os.close(secondary)
        output = b""
        with (
            open(primary, "rb", buffering=0) as terminal,
            suppress(OSError),
        ):  # a pty reports end of file as EIO
            while chunk := terminal.read(4096):
                output += chunk
                on_output(output)
    return output.decode()


@pytest.mark.parametrize(
    ("command_line", "expected"),
    [
        ("do", "doctor download"),
        ("build -p a/b he", "hello hello.spec"),
        ("build --sources he", "hello"),
        ("backup hello.", "hello.spec"),
        ("key import -p a/b hello.", "hello.spec"),
    ],
)
def test_completion_offers_commands_and_paths(daemon, tmp_path, command_line, expected):
    (tmp_path / "hello").mkdir()
    (tmp_path / "hello.spec").touch()
    script = daemon.run_cli("completion", "bash").stdout
    script += (
        f"COMP_WORDS=(rpmsmith {command_line}) COMP_CWORD={len(command_line.split())}; _shtab_rpmsmith\n"
    )
    script += 'echo "${COMPREPLY[@]}"'
    result = subprocess.run(["bash", "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert sorted(result.stdout.split()) == expected.split()


def test_a_terminal_gets_progress_and_a_pipe_gets_the_plain_bytes(daemon, project, tmp_path):
    def open_gate(output):
        if b"running, build" in output:
            daemon.open_gate()

    (tmp_path / "hello.spec").write_text(render_spec(build=rf"printf '\033[31mred\n'; {GATED}"))
    terminal_output = run_on_terminal(
        daemon, "build", "-q", "-p", project, tmp_path / "hello.spec", on_output=open_gate
    )
    build_id = daemon.client.builds(project)["builds"][0]["id"]
    assert f"Build {build_id}: running, build" in terminal_output
    assert f"\r\033[KBuild {build_id} succeeded" in terminal_output
    assert "\n\\x1b[31mred\r\n" in run_on_terminal(daemon, "logs", build_id, "--builder")
    assert "\n\033[31mred\n" in daemon.run_cli("logs", build_id, "--builder").stdout
    piped = daemon.run_cli(
        "retry", daemon.client.wait(daemon.submit(render_spec(), project))["id"], "--quiet"
    )
    assert (piped.stderr, "\033" in piped.stdout) == ("", False)
