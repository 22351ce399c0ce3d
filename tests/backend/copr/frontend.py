"""A fake Copr frontend: its backend API over HTTP, with the real one's failure modes."""

import base64
import json
import re
import threading
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

FAILED, SUCCEEDED, CANCELED, RUNNING, PENDING, SKIPPED, STARTING, IMPORTING, FORKED, WAITING = range(10)
DELETE, CREATEREPO, UPDATE_COMPS, GEN_GPG_KEY, RAWHIDE_TO_RELEASE, FORK, REMOVE_DIRS = 0, 3, 4, 5, 6, 7, 11
CHROOT = "fedora-43-x86_64"
SOURCE = "srpm-builds"
LISTED = ("task_id", "build_id", "project_owner", "sandbox", "background", "chroot", "tags", "allow_user_ssh")
ERROR_PAGE = b"<html>Internal Server Error</html>"


@dataclass
class Job:
    """A source task or a chroot task."""

    record: dict
    status: int
    result_dir: str = ""
    ended_on: float | None = None  # only a final update sets it, and not the acknowledgement of a cancel
    packages: list = field(default_factory=list)
    updates: list = field(default_factory=list)  # every entry that was applied
    retired: bool = False  # its chroot is disabled: it stays listed, and its record is null

    @property
    def key(self):
        return self.record["task_id"]

    @property
    def statuses(self):
        return [entry["status"] for entry in self.updates]


@dataclass
class Build:
    id: int
    spec: str
    source: Job
    chroots: dict
    canceled: bool = False
    reported_fields: dict = field(default_factory=dict)  # pkg_name, pkg_version, srpm_url, built_packages

    @property
    def job(self):
        return next(iter(self.chroots.values()))


@dataclass
class Fault:
    """Applies to the requests that contain `pattern`. They have the form `METHOD PATH BODY`."""

    pattern: str
    response: object  # a status, the body of a 200 as bytes, or None to close the connection
    times: float
    applied: bool  # the request takes effect all the same
    by_proxy: bool  # the response lacks the frontend's version header
    triggered: int = 0


class Frontend:
    password = "the backend's password"

    def __init__(self):
        self.builds, self.actions, self.cancel_requests = {}, {}, []
        self.files = {}  # public path: bytes
        self.projects = {}  # "owner/name": the fields of `api_3/project` beyond its defaults
        self.chroots = {CHROOT: {"active": True, "final_prunerepo_done": False}}
        self.requests = []  # as `Fault` reads them
        self.extra_jobs = []  # listed as they are
        self.faults = []
        self.before = lambda request: None  # called with each request; may inspect state or block
        self.api_version = "9"
        self.lock = threading.RLock()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler, bind_and_activate=False)
        self._server.request_queue_size, self._server.frontend = 128, self
        self._server.server_bind()
        self._server.server_activate()
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def render_config(self, **more):
        """The `copr` table of a daemon's configuration."""
        return {"frontend_url": self.url, "password": self.password, "poll_seconds": 0.1, **more}

    def fail(self, pattern="", response=500, *, times=float("inf"), applied=False, by_proxy=False):
        self.faults.append(fault := Fault(pattern, response, times, applied, by_proxy))
        return fault

    def count(self, pattern):
        return sum(bool(re.search(pattern, request)) for request in list(self.requests))

    # What users and dist-git do

    def submit(self, spec, project="acme/tools", chroots=(CHROOT,), *, imported=True, id=None, **fields):
        """`project` may name a side directory. `fields` overrule those of the chroots' records."""
        with self.lock:
            number = id or max(self.builds, default=0) + 1
            owner, dirname = project.split("/")
            name, package = dirname.partition(":")[0], spec.split()[1]
            url = f"{self.url}/tmp/{number}/{package}.spec"
            self.files[urlsplit(url).path] = spec.encode()
            common = {
                "build_id": number,
                "project_owner": owner,
                "project_name": name,
                "project_dirname": dirname,
                "submitter": "user1",
                "sandbox": f"{owner}/{name}--user1",
                "background": fields.get("background", False),
                "appstream": False,
                "repos": [],
            }
            systems = sorted({chroot.rpartition("-")[0] for chroot in chroots})
            source = {
                **common,
                "task_id": str(number),
                "chroot": None,
                "package_name": None,
                "source_type": 2,
                "source_json": json.dumps({"url": url}),
                "distributions_in_build": systems,
                "distributions_in_project": systems,
            }
            binary = {
                **common,
                "package_name": package,
                "package_version": "1-1",
                "git_repo": url,
                "git_hash": "0" * 40,
                "tags": [],
                "allow_user_ssh": False,
                "ssh_public_keys": None,
                "storage": 0,
                "timeout": 18000,
                "uses_devel_repo": False,
                "enable_net": False,
                "memory_reqs": 2048,
            }
            jobs = {
                chroot: Job(
                    {**binary, "task_id": f"{number}-{chroot}", "chroot": chroot, **fields},
                    PENDING if imported else WAITING,
                )
                for chroot in chroots
            }
            self.builds[number] = Build(number, spec, Job(source, SUCCEEDED if imported else PENDING), jobs)
            return self.builds[number]

    def finish_import(self, build):
        with self.lock:
            assert build.source.status == IMPORTING
            build.source.status = SUCCEEDED
            for job in build.chroots.values():
                job.status = PENDING if job.status == WAITING else job.status

    def cancel(self, build):
        with self.lock:
            build.canceled = True
            self.cancel_requests += [job.key for job in (build.source, *build.chroots.values())]

    def add_action(self, action_type, object_type, data, *, priority=0, **fields):
        """The action's record, whose `result` and `message` the backend fills in. `reports` counts those."""
        with self.lock:
            number = max(self.actions, default=0) + 1
            self.actions[number] = {
                "id": number,
                "action_type": action_type,
                "object_type": object_type,
                "object_id": 0,
                "data": json.dumps(data),
                "old_value": None,
                "new_value": None,
                "priority": priority,
                "result": 0,
                "message": None,
                "created_on": int(time.time()),
                "ended_on": None,
                "copr_id": 1,
                "reports": 0,
                **fields,
            }
            return self.actions[number]

    # The API

    def respond(self, method, target, body):
        """A status, and a body: bytes, or something for JSON. An exception is a 500, as in the real one."""
        url = urlsplit(target)
        if url.path in self.files:
            return 200, self.files[url.path]
        if url.path.rstrip("/") == "/api_3/project":
            return self._get_project(**dict(parse_qsl(url.query)))
        match method, *url.path.rstrip("/").split("/")[1:]:
            case "GET", "backend", "pending-jobs":
                return 200, self.list_pending_jobs()
            case "GET", "backend", "get-build-task" | "get-srpm-build-task", key:
                if not (job := self._get_job(key)):
                    return 404, {"msg": "Specified task ID not found"}
                return 200, None if job.retired else _serialize_record(job.record)
            case "POST", "backend", "starting_build":
                build = self.builds.get(body["build_id"])
                if can_start := bool(build and not build.canceled):
                    self._update_build(build, body)
                return 200, {"can_start": can_start}
            case "POST", "backend", "update":
                return 200, self._update(body)
            case "GET", "backend", "build-tasks", "cancel-requests":
                return 200, list(self.cancel_requests)
            case "POST", "backend", "build-tasks", "canceled", key:
                self.cancel_requests = [each for each in self.cancel_requests if each != key]
                if (job := self._get_job(key)) and job.status not in (FAILED, SUCCEEDED, SKIPPED, FORKED):
                    job.status = CANCELED
                return 200, "success"
            case "GET", "backend", "pending-actions":
                return 200, [_serialize_action(each) for each in self.actions.values() if not each["result"]]
            case "GET", "backend", "action", number:  # an unknown id is a 500
                return 200, {k: v for k, v in self.actions[int(number)].items() if k != "reports"}
            case "GET", "backend", "chroots-prunerepo-status":
                return 200, self.chroots
            case "POST", "backend", "final-prunerepo-done":
                for name in body:
                    self.chroots[name]["final_prunerepo_done"] |= not self.chroots[name]["active"]
                return 200, True
        return 404, b"<html>Not Found</html>"

    def list_pending_jobs(self):
        builds = sorted(
            (build for build in self.builds.values() if not build.canceled),
            key=lambda build: (build.source.record["background"], build.id),
        )
        jobs = [build.source for build in builds] + [job for each in builds for job in each.chroots.values()]
        records = [
            _serialize_record(job.record) for job in jobs if job.status in (PENDING, STARTING, RUNNING)
        ]
        return [{key: record[key] for key in LISTED if key in record} for record in records] + self.extra_jobs

    def _get_project(self, ownername, projectname):
        if (settings := self.projects.get(f"{ownername}/{projectname}")) is None:
            return 404, {"error": f"Project {ownername}/{projectname} does not exist."}
        defaults = {"devel_mode": False, "persistent": False, "auto_prune": True, "appstream": False}
        return 200, {"ownername": ownername, "name": projectname, **defaults, **settings}

    def _get_job(self, key):
        number, _, chroot = key.partition("-")
        build = self.builds.get(int(number))
        return build and (build.chroots.get(chroot) if chroot else build.source)

    def _update(self, body):
        response = {}
        for kind, find_task in (("builds", self.builds), ("actions", self.actions)):
            if kind not in body:
                continue
            entries = {entry["id"]: entry for entry in body[kind]}  # of two with one id, the last
            for number in (found := [number for number in entries if number in find_task]):
                (self._update_build if kind == "builds" else _update_action)(
                    find_task[number], entries[number]
                )
            response[f"updated_{kind}_ids"] = found
            response[f"non_existing_{kind}_ids"] = [number for number in entries if number not in find_task]
        return response

    def _update_build(self, build, entry):
        is_source = entry.get("task_id") == str(build.id)
        if job := build.source if is_source else build.chroots.get(entry.get("chroot")):
            _update_source(build, entry) if is_source else _update_chroot(job, entry)
            job.result_dir = entry.get("result_dir", "")
            job.updates.append(entry)
        for name in ("pkg_name", "pkg_version", "srpm_url", "built_packages"):
            if entry.get(name):
                build.reported_fields[name] = entry[name]


def _serialize_record(record):
    if record.get("allow_user_ssh"):
        return {**record, "sandbox": f"{record['sandbox'].rpartition('--')[0]}--{uuid.uuid4()}"}
    return record


def _update_source(build, entry):
    """No state is protected."""
    status, excluded = entry.get("status"), set()
    for chroot in build.chroots if entry.get("chroot") == SOURCE and entry.get("results") else ():
        system, _, arch = chroot.rpartition("-")
        tags = entry["results"]["architecture_specific_tags"][system]
        if arch in tags.get("excludearch", []) or arch not in (tags.get("exclusivearch") or [arch]):
            excluded.add(chroot)
    build.source.status = IMPORTING if status == SUCCEEDED else status
    for chroot, job in build.chroots.items():
        job.status = {SUCCEEDED: WAITING, FAILED: FAILED, SKIPPED: SKIPPED}.get(status, job.status)
        job.status = SKIPPED if chroot in excluded else job.status


def _update_chroot(job, entry):
    wait_for_end = (FAILED, SUCCEEDED, CANCELED)
    if entry["status"] in wait_for_end:
        packages = (entry.get("results") or {}).get("packages", [])
        if any(set(package) != {"name", "epoch", "version", "release", "arch"} for package in packages):
            raise TypeError("not the columns of a package")
        job.packages += packages
        job.ended_on = entry.get("ended_on") or time.time()
    if job.status not in wait_for_end:
        job.status = entry["status"]


def _serialize_action(action):
    data = json.loads(action["data"])
    owner = data.get("ownername", data.get("user")) if isinstance(data, dict) else None
    return {"id": action["id"], "priority": action["priority"], "project_owner": owner}


def _update_action(action, entry):
    action.update(message=entry.get("message"), ended_on=int(time.time()), reports=action["reports"] + 1)
    action["result"] = entry["result"]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        frontend = self.server.frontend
        text = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        request = f"{self.command} {self.path} {text}"
        frontend.before(request)
        with frontend.lock:
            faults = (f for f in frontend.faults if f.triggered < f.times and re.search(f.pattern, request))
            if not (fault := next(faults, None)) or fault.applied:
                status, body = self._handle_request(frontend, text)
            if fault:
                fault.triggered += 1
                is_body = isinstance(fault.response, bytes)
                status, body = (200, fault.response) if is_body else (fault.response, ERROR_PAGE)
            data = body if isinstance(body, bytes) else json.dumps(body).encode()
            frontend.requests.append(request)
        if status is None:
            return
        self.send_response(status)
        if frontend.api_version and self.path.startswith("/backend/") and not (fault and fault.by_proxy):
            self.send_header("Copr-FE-BE-API-Version", frontend.api_version)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_POST = do_GET

    def _handle_request(self, frontend, text):
        if self.command == "POST":
            credentials = base64.b64decode(self.headers.get("Authorization", "").removeprefix("Basic "))
            if credentials.decode().partition(":")[2] != frontend.password:
                return 401, b"You have to provide the correct password\n"
            if self.headers.get("Content-Type") != "application/json":
                return 415, ERROR_PAGE
        try:
            return frontend.respond(self.command, self.path, json.loads(text) if text else None)
        except KeyError, TypeError, ValueError:
            return 500, ERROR_PAGE

    def handle(self):
        with suppress(ConnectionError):  # the daemon was stopped in mid-request
            super().handle()

    def log_message(self, *_):
        pass
