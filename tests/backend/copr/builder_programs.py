#!/usr/bin/python3 -IS
"""The programs of a fake Copr builder, chosen by the name that this file is run under.

A task's record may carry `afterwards`, a shell command that corrupts the results.
"""

import fcntl
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

STATE = Path("/var/lib/copr-rpmbuild")
RESULTS, LOG = STATE / "results", STATE / "main.log"
FAULTS = Path("/opt/copr/faults").read_text().split()


def rpm(*arguments):
    if arguments[:2] != ("-q", "copr-rpmbuild"):
        os.execv("/usr/bin/rpm", ["rpm", *arguments])
    print("1.6" if "old" in FAULTS else "1.10")


def copr_builder_ready(chroot):
    if "unready" in FAULTS:
        sys.exit(f"Chroot config /etc/mock/{chroot}.cfg not found")
    print("Builder is ready to be used")


def copr_rpmbuild_log():
    if "mute" in FAULTS:
        sys.exit("Unable to wait for copr-rpmbuild process, exit.")
    while not (LOG.exists() and (STATE / "logger_pid").exists()):
        time.sleep(5)
    pid = (STATE / "logger_pid").read_text().strip()
    os.execvp("tail", ["tail", "-F", "-n", "+0", "-s", "0.05", f"--pid={pid}", LOG])


def copr_rpmbuild_cancel():
    group = int((STATE / "pid").read_text())
    with suppress(ProcessLookupError):
        while True:
            os.killpg(group, signal.SIGINT)
            time.sleep(3)
    print("success")


def copr_rpmbuild(*arguments):
    """Detaches, and reports no exit status. A second start deletes the results of the first."""
    assert {"--verbose", "--drop-resultdir", "--detached"} <= set(arguments)
    assert ("--srpm" in arguments) != ("--chroot" in arguments)
    if os.fork():
        return
    os.setsid()
    log = os.open(LOG, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    (STATE / "pid").write_text(str(os.getpgrp()))
    (STATE / "logger_pid").write_text(f"{os.getpid()}\n")
    fcntl.lockf(os.open(STATE / "lockfile", os.O_RDWR | os.O_CREAT), fcntl.LOCK_EX)
    shutil.rmtree(RESULTS)
    RESULTS.mkdir()
    os.chdir(RESULTS)
    task = json.loads(fetch(arguments[arguments.index("--task-url") + 1]))
    print("Task:", task, flush=True)
    try:
        results = build_source(task) if "--srpm" in arguments else build_chroot(task)
    except subprocess.SubprocessError as error:
        if isinstance(error, subprocess.TimeoutExpired):
            print(" !! Copr timeout => sending INT", *["cleaning the chroot"] * 30, sep="\n", flush=True)
        sys.exit("Copr build error: Build failed")
    Path("success").write_text("done")
    Path("results.json").write_text(json.dumps(results))
    subprocess.run(task.get("afterwards", ":"), shell=True)


def build_source(task):
    run_rpmbuild("-bs", json.loads(task["source_json"])["url"])
    (srpm,) = RESULTS.glob("*.src.rpm")
    tags = {
        "exclusivearch": query_rpm(srpm, "[%{EXCLUSIVEARCH} ]"),
        "excludearch": query_rpm(srpm, "[%{EXCLUDEARCH} ]"),
    }
    tags = {name: arches for name, arches in tags.items() if arches}
    systems = task["distributions_in_build"] or task["distributions_in_project"]
    return {**read_version(srpm), "architecture_specific_tags": dict.fromkeys(systems, tags)}


def build_chroot(task):
    os.truncate(LOG, 0)
    for name in ("root.log", "state.log", "configs.tar.gz"):  # mock's
        Path(name).touch()
    Path("provenance.json").write_text("{}")  # as a hostile build could
    run_rpmbuild("-ba", task["git_repo"], timeout=task["timeout"] or None)
    packages = [
        {**read_version(path), "arch": path.name.split(".")[-2]} for path in sorted(RESULTS.glob("*.rpm"))
    ]
    return {"packages": packages}


def run_rpmbuild(stage, url, timeout=None):
    spec = Path(url.rpartition("/")[2])
    spec.write_bytes(fetch(url))
    names = "_build_name_fmt %%{NAME}-%%{VERSION}-%%{RELEASE}.%%{ARCH}.rpm"
    macros = (f"_rpmdir {RESULTS}", f"_srcrpmdir {RESULTS}", "__os_install_post %{nil}", names)
    subprocess.run(
        ["rpmbuild", stage, *(f"-D{macro}" for macro in macros), spec], check=True, timeout=timeout
    )


def read_version(path):
    name, epoch, version, release = query_rpm(path, "%{NAME} %{EPOCH} %{VERSION} %{RELEASE}")
    return {
        "name": name,
        "epoch": int(epoch) if epoch.isdigit() else None,
        "version": version,
        "release": release,
    }


def query_rpm(path, template):
    return subprocess.check_output(["/usr/bin/rpm", "-qp", "--qf", template, path], text=True).split()


def fetch(url):
    """Like the real one, it survives only a short outage."""
    from urllib.request import urlopen

    for _ in range(5):
        with suppress(OSError), urlopen(url) as response:
            return response.read()
        time.sleep(0.1)
    sys.exit("Network error")


if __name__ == "__main__":
    globals()[Path(sys.argv[0]).name.replace("-", "_")](*sys.argv[1:])
