"""What users do during the faults: they submit builds, change projects, and install with dnf."""

import re
import shutil
import time
from collections import Counter
from contextlib import suppress
from functools import partial
from uuid import uuid4

from rpmsmith_backend.errors import RpmsmithError, Unavailable
from rpmsmith_backend.states import FINAL
from tests.support.clients import run_dnf
from tests.support.specs import render_spec

ROLLING = "rolling"  # the package whose older versions are pruned


def get_project(number):
    """Builds go to 10 projects at a time, 20 to each."""
    return f"owner{number % 5}/p{number % 2}-{number // 200}"


def get_package(number):
    """Return the name and the version of the package of build `number`."""
    return (ROLLING, number) if number % 7 == 0 else (f"p{number}", 1)


def is_deletable(number):
    return number % 7 == 1


class Workload:
    def __init__(self, daemon, interval):
        self.daemon, self.client, self.interval = daemon, daemon.client, interval
        self.succeeded = {}  # each number's task
        self.build_ids, self.deleted, self.forks, self.unexpected_failures = [], set(), [], []
        self.counts, self.install_errors = Counter(), []
        self.full_disk_periods, self.is_finished = [], False

    def sleep_interval(self, generator):
        time.sleep(self.interval * generator.uniform(0.1, 1.9))

    def build(self, number):
        """Build until the task succeeds. Only a full disk is a valid reason for a failure."""
        name, version = get_package(number)
        spec = render_spec(name, version=version, build=f"sleep {number % 3}")
        while True:
            build_id = repeat_while_unavailable(lambda: self.daemon.submit(spec, get_project(number)))
            self.build_ids.append(build_id)
            task = repeat_while_unavailable(partial(self.daemon.wait, build_id))
            if task["state"] == "succeeded":
                self.succeeded[number] = {**task, "build_id": build_id}
                if number % 100 == 99:
                    print_progress(f"{len(self.succeeded)} builds have succeeded")
                return
            if task["reason"]["code"] != "disk_full":
                _report(self.unexpected_failures, f"build {build_id}: {task['reason']}")
                return
            self.counts["builds repeated after disk_full"] += 1

    def change_projects(self, generator):
        while not self.is_finished:
            self.sleep_interval(generator)
            if numbers := self._list_recent_builds():
                number = generator.choice(numbers)
                path = f"/projects/{get_project(number)}"
                match generator.choice(["rotate", "fork", "prune", "delete"]):
                    case "rotate":
                        self._run_action("rotations", "POST", f"{path}/resign", rotate=True)
                    case "prune":
                        self._run_action("prunes", "POST", f"{path}/prune", {"days": 0})
                    case "fork":
                        self._replace_fork(number)
                    case _ if candidates := sorted(set(filter(is_deletable, numbers)) - self.deleted):
                        self._delete_build(generator.choice(candidates))

    def install_repeatedly(self, generator, root):
        """Each installation has a new root, and so imports the published key and checks both signatures."""
        while not self.is_finished:
            numbers = [number for number in self._list_recent_builds() if not is_deletable(number)]
            if not numbers:
                time.sleep(1)
                continue
            number = generator.choice(numbers)
            self.install(self.succeeded[number]["repo_file"], get_package(number)[0], root)
            time.sleep(self.interval / 10)

    def install(self, repo_file, package, root):
        result = run_dnf(repo_file, root, "install", package)
        shutil.rmtree(root)
        self.counts["installs"] += 1
        if result.returncode:
            _report(self.install_errors, f"{repo_file} {package}: {result.stderr[-500:]}")

    def _list_recent_builds(self):
        """Their projects are those that builds, changes and installs use at the same time."""
        return list(self.succeeded)[-100:]

    def _delete_build(self, number):
        self.deleted.add(number)
        while not self._run_action("deletions", "DELETE", f"/builds/{self.succeeded[number]['build_id']}"):
            time.sleep(1)

    def _replace_fork(self, number):
        """Only the latest forks are kept, which bounds the disk usage."""
        destination = f"forks/{uuid4().hex}"
        body = {"destination": destination}
        if self._run_action("forks", "POST", f"/projects/{get_project(number)}/fork", body):
            self.forks.append((destination, number))
        if len(self.forks) > 2:
            self._run_action("project deletions", "DELETE", f"/projects/{self.forks.pop(0)[0]}")

    def _run_action(self, kind, method, path, body=None, **query):
        """Return whether the action succeeded. Only a full disk is a valid reason for a failure."""
        try:
            action = repeat_while_unavailable(lambda: self.client.call(method, path, body, **query))
        except RpmsmithError as error:
            if method == "DELETE" and error.status == 404:  # an earlier request lost only its response
                return True
            raise
        poll = partial(self.client.call, "GET", f"/actions/{action['id']}", wait=30)
        while action["state"] not in FINAL:
            action = repeat_while_unavailable(poll)
        if action["error"] and not re.search("No space left|database or disk is full", action["error"]):
            _report(self.unexpected_failures, f"{method} {path}: {action['error']}")
        self.counts["actions that met a full disk" if action["error"] else kind] += 1
        return not action["error"]


def _report(failures, message):
    failures.append(message)
    print_progress(message)


def print_progress(message):
    print(time.strftime("%T"), message, flush=True)


def repeat_while_unavailable(request):
    """As a frontend would. The daemon is unavailable during a restart, and rejects writes on a full disk."""
    while True:
        with suppress(Unavailable):
            return request()
        time.sleep(0.5)
