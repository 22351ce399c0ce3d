"""Specs and assertions that each native recipe must handle alike."""

import json
import os
import re
import select
import subprocess
import termios
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

from tests.support.clients import read_log
from tests.support.daemon import RPMSMITH
from tests.support.specs import render_spec

SECRET = "s3cr.t/[to]ken&$x"


def assert_launcher_applies(daemon, project, directory, *options):
    """Build a spec that needs bash, its sources directory, --env and --nocheck."""
    (directory / "VERSION").write_text("2.5\n")
    (directory / "common.inc").write_text("%global short %(c=0123456789; echo ${c:0:7})\n")
    version = "%(cat VERSION).%{short}.%{getenv:SNAPSHOT}"
    text = render_spec(version=version, build='test ${#TOKEN} = 17 && echo "$TOKEN"', extra="%check\nexit 1")
    (directory / "hello.spec").write_text(f"%include common.inc\n{text}")
    result = daemon.run_cli(
        *("build", "-p", project, "--json", "--sources", directory, directory / "hello.spec", *options),
        *("--nocheck", "--env", "SNAPSHOT=20270108", "--env", "TOKEN"),
        env={**daemon.env, "TOKEN": SECRET},
    )
    task = daemon.get_task(json.loads(result.stdout)["id"])
    assert {package["version"] for package in task["packages"]} == {"2.5.0123456.20270108"}
    logs = [read_log(task, path.name.removesuffix(".gz")) for path in Path(task["result_dir"]).glob("*.log*")]
    assert "\n${TOKEN}\n" in read_log(task, "builder-live.log")
    assert SECRET not in "".join([result.stdout, result.stderr, daemon.read_daemon_log(), *logs])


def render_failing_spec(name="hello", **options):
    """Return a spec that fails in %build, in the directory hello-1, which has the file `evidence`."""
    text = render_spec(name, build="echo found-$((6 * 7)) > evidence; false", **options)
    return text.replace("%build", "%prep\n%setup -q -c -T\n\n%build")


@contextmanager
def open_terminal(daemon, *arguments):
    """Run the CLI on a pseudo-terminal. Yield its process, and functions for input and output."""
    master, slave = os.openpty()
    termios.tcsetwinsize(master, (31, 97))
    command = ["setsid", "--ctty", RPMSMITH, *map(str, arguments)]
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), slave)
    process = subprocess.Popen(command, env={**daemon.env, "TERM": "xterm"}, **streams)
    output = bytearray()

    def expect(text):
        while text.encode() not in output:
            assert select.select([master], [], [], 60)[0], output
            output.extend(os.read(master, 4096))
        del output[: output.index(text.encode()) + len(text)]

    try:
        yield SimpleNamespace(
            process=process, master=master, expect=expect, type=lambda text: os.write(master, text.encode())
        )
    finally:
        process.kill()
        process.wait()
        os.close(master)
        os.close(slave)


def assert_terminal_works(daemon, *arguments):
    with open_terminal(daemon, "shell", *arguments) as terminal:
        terminal.expect("[builder hello-1]")
        terminal.type(
            "cat evidence; stty size; echo $TERM; sh -c 'echo sleeping-$((1 + 1)); exec sleep 600'\n"
        )
        for text in ("found-42", "31 97", "xterm", "sleeping-2"):
            terminal.expect(text)
        terminal.type("\x03")
        terminal.expect("[builder hello-1]")
        termios.tcsetwinsize(terminal.master, (40, 120))
        terminal.type("until stty size | grep '^40 '; do sleep 0.1; done; exit 7\n")
        terminal.expect("40 120")
        assert terminal.process.wait(60) == 7
        assert termios.tcgetattr(terminal.master)[3] & termios.ECHO


def assert_shell_works(daemon, project, *, tags="", **options):
    """Return the id of a failed build whose builder is kept."""
    spec = render_failing_spec(tags=tags)
    build_id = daemon.submit(spec, project, keep=True, environment={"TOKEN": SECRET}, **options)
    task = daemon.wait(build_id)
    assert task["kept_until"], (task["reason"], read_log(task))
    script = 'cat evidence -; echo "${PWD##*/} $RPM_PACKAGE_NAME $TOKEN" >&2; exit 3'
    result = daemon.run_cli(
        "shell", build_id, "-r", task["chroot"], "--", "sh", "-c", script, input="typed\n", status=3
    )
    assert (result.stdout, result.stderr) == ("found-42\ntyped\n", f"hello-1 hello {SECRET}\n")
    assert_terminal_works(daemon, build_id)
    return build_id


FAULTS = {
    "%frobnicate_build": render_spec(build="%frobnicate_build --fast"),
    "%{toolchain_arches}": render_spec(tags="ExclusiveArch: %{toolchain_arches}").replace(
        "BuildArch: noarch", ""
    ),
    "%{_servicedir}": render_spec(
        build="for index in $(seq 12); do echo text > NOTICE.$index; done",
        extra="%{_servicedir}/hello.service\n%license NOTICE.?\n%doc NOTICE.??",
    ),
    "--env SNAPSHOT=VALUE": render_spec(version="1.%{getenv:SNAPSHOT}"),
}


def assert_causes_are_named(daemon, project, **options):
    build_ids = {cause: daemon.submit(spec, project, **options) for cause, spec in FAULTS.items()}
    for cause, build_id in build_ids.items():
        reason = daemon.wait(build_id)["reason"]
        assert reason["code"] == "build_failed"
        assert (f"does not define {cause}" if cause[0] == "%" else cause) in reason["message"]
        assert not re.search("job control|NOTICE|unexpanded", reason["message"])
