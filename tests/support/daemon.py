"""A real daemon in its own directory, controlled through its CLI and its API."""

import json
import os
import sqlite3
import subprocess
import sys
from contextlib import closing, suppress
from pathlib import Path

import psutil
import tomli_w

from rpmsmith_backend.names import get_host_chroot
from rpmsmith_backend.request import BuildRequest, Variant
from rpmsmith_backend.tasks.outbox import BUILD_FINISHED
from rpmsmith_cli.client import Client
from rpmsmith_osutil.files import remove_tree
from rpmsmith_worker.builders import sandbox_process
from tests.support.clients import is_signed, list_locations, read_log
from tests.support.polling import wait_until
from tests.support.replay import select_bodies

ROOT = Path(__file__).parents[2]
RPMSMITH = str(Path(sys.executable).with_name("rpmsmith"))
CHROOT = get_host_chroot()


class DaemonHarness:
    def __init__(self, directory, **config):
        self.dir, self.config = Path(directory), config
        self.state = self.dir / "state"
        self.state.mkdir(parents=True, exist_ok=True)
        self.client = Client(self.state / "run/api.sock")
        self.process = None
        # The path lets workers import the drivers in tests/support.
        self.env = {**os.environ, "RPMSMITH_STATE_DIR": str(self.state), "PYTHONPATH": str(ROOT)}
        self.env["RPMSMITH_CONFIG"] = str(self.dir / "rpmsmith.toml")
        self.env["XDG_CACHE_HOME"] = f"{self.dir}-cache"
        self.configure()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
        for sandbox_dir in self.state.glob("builders/sandbox-*"):
            sandbox_process.kill_sandbox(sandbox_dir)
            remove_tree(sandbox_dir)
        remove_tree(self.state / "build-roots")

    def configure(self, **changes):
        self.config.update(changes)
        (self.dir / "rpmsmith.toml").write_text(tomli_w.dumps(self.config))

    def start_process(self, command="serve", prefix=()):
        with (self.dir / "daemon.out").open("ab") as output:
            self.process = subprocess.Popen(
                [*prefix, RPMSMITH, command], env=self.env, stdout=output, stderr=output
            )

    def start(self, command="serve", prefix=()):
        self.start_process(command, prefix)
        if command == "serve":
            workers = self.config.get("workers", {}).get("slots") != 0
            wait_until(lambda: self._is_up() and (not workers or self.client.overview()["workers"]))
        return self

    def _is_up(self):
        assert self.process.poll() is None, (self.dir / "daemon.out").read_text()
        with suppress(FileNotFoundError):
            return (
                self.pid in [each.pid for each in self.list_processes()]
                and (self.state / "run/api.sock").exists()
            )

    @property
    def pid(self):
        return int((self.state / "run/daemon.lock").read_text().partition(" ")[0] or 0)

    def stop(self):
        if self.process:
            self._end(self.process.terminate)

    def kill(self):
        self._end(self.process.kill)

    def _end(self, send_signal):
        processes_before = self.list_processes()
        send_signal()
        self.process.wait(20)
        wait_until(lambda: not any(map(is_alive, processes_before)))
        self.process = None

    def list_processes(self, containing=""):
        """The daemon's own processes. Sandboxes are not among them: they outlive it."""
        found = []
        with suppress(psutil.NoSuchProcess):
            daemon = psutil.Process(self.process.pid)
            for process in (daemon, *daemon.children(recursive=True)):
                with suppress(psutil.NoSuchProcess):
                    words = " ".join(process.cmdline())
                    if containing in words and "bwrap" not in words and "qemu" not in words:
                        found.append(process)
        return found

    def list_workers(self):
        return self.list_processes("rpmsmith_worker.runtime.main")

    def list_sandboxes(self):
        """Return the directories of the running sandboxes."""
        return [
            sandbox_dir
            for sandbox_dir in self.state.glob("builders/sandbox-*")
            if sandbox_process.find_init_pid(sandbox_dir)
        ]

    def run_cli(self, *arguments, status=0, **options):
        options = {"text": True, "env": self.env, **options}
        result = subprocess.run([RPMSMITH, *map(str, arguments)], capture_output=True, **options)
        assert result.returncode == status, (result.stdout, result.stderr)
        assert "Traceback" not in str(result.stderr)
        return result

    def run_json(self, *arguments, status=0, **options):
        return json.loads(self.run_cli(*arguments, "--json", status=status, **options).stdout)

    def submit(self, spec, project="acme/tools", **options):
        """Return the new build's id."""
        data = spec if isinstance(spec, bytes) else spec.encode()
        name = data.split()[1].decode()
        upload = self.client.upload([data], filename=f"{name}.spec")
        return self.client.submit(BuildRequest(project, upload["id"], [Variant(f"{name}.spec")], **options))[
            "id"
        ]

    def get_task(self, build_id):
        return self.client.build(build_id)["tasks"][0]

    def wait(self, build_id):
        """The build's first task, once the build has ended."""
        return self.client.wait(build_id)["tasks"][0]

    def build(self, spec, project="acme/tools", **options):
        return self.wait(self.submit(spec, project, **options))

    def wait_for_output(self, build_id, text, count=1):
        task = self.get_task(build_id)
        wait_until(lambda: read_log(task, "builder-live.log").count(text) >= count)

    def wait_for_gate(self, build_id, count=1):
        self.wait_for_output(build_id, "\nat the gate\n", count)

    def open_gate(self):
        for sandbox_dir in self.list_sandboxes():
            (sandbox_dir / "box/tmp/gate").touch()

    def list_copr_events(self, build_id):
        return [
            event for event in self.client.events(build_id=build_id) if event["topic"].startswith("copr.")
        ]

    def list_topics(self, build_id):
        return [event["topic"].removeprefix("copr.") for event in self.list_copr_events(build_id)]

    def list_announced_files(self, build_id):
        """Return the names of the build's RPMs that its messages leave listed, with any duplicates."""
        names = []
        for body in select_bodies(self.client.events(build_id=build_id)):
            removed = {rpm["url"].rpartition("/")[2] for rpm in body["removed"]}
            names = [name for name in names if name not in removed]
            names += [
                rpm["url"].rpartition("/")[2] for rpm in body["added"] if f"/{build_id:08}-" in rpm["url"]
            ]
        return sorted(names)

    def execute_sql(self, statement):
        with closing(sqlite3.connect(self.state / "db/rpmsmith.sqlite", timeout=30)) as database, database:
            return database.execute(statement).fetchall()

    def read_daemon_log(self):
        return (self.state / "log/rpmsmith.log").read_text()

    def assert_published_once(self, build_id):
        task = self.wait(build_id)
        assert task["state"] == "succeeded", task["reason"]
        directory = Path(task["result_dir"])
        rpms = sorted(directory.glob("*.rpm"))
        assert len(rpms) == len(task["packages"])
        assert is_signed(directory.parents[1] / "pubkey.gpg", *rpms)
        own_locations = [href for href in list_locations(task["repo_dir"]) if href.startswith(directory.name)]
        assert own_locations == [f"{directory.name}/{rpm.name}" for rpm in rpms]
        assert self.list_topics(build_id) == ["build.start", "chroot.start", "build.end"]
        if "copr" not in self.config:
            assert self.list_announced_files(build_id) == [rpm.name for rpm in rpms]
            assert len(select_bodies(self.client.events(build_id=build_id), BUILD_FINISHED)) == 1
        assert sorted(path.name for path in directory.glob("b*.log*") if path.name != "build.log") == [
            "backend.log.gz",
            "builder-live.log.gz",
        ]
        return task

    def assert_nothing_published(self, build_id, code):
        task = self.wait(build_id)
        assert (task["reason"] or {}).get("code") == code, task
        directory = Path(task["result_dir"])
        assert not [*directory.rglob("*.rpm"), *directory.glob("success"), *directory.glob(".*")]
        assert not [href for href in list_locations(task["repo_dir"]) if href.startswith(directory.name)]
        assert self.list_topics(build_id).count("build.end") == 1
        assert not self.list_announced_files(build_id)
        return task

    def wait_for_cleanup(self):
        wait_until(lambda: not any((*self.state.glob("builders/sandbox-*"), *self.state.glob("staging/*-*"))))


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
