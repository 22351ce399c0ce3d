"""A typed client for the HTTP API. The command line reaches the daemon only through it."""

import dataclasses
import json
import os
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, cast

from rpmsmith_backend import errors
from rpmsmith_backend.names import Project
from rpmsmith_backend.responses import (
    ActionInfo,
    AuditEntry,
    BuilderInfo,
    BuildInfo,
    BuildPage,
    ChrootInfo,
    EvaluationInfo,
    Event,
    LogEntry,
    LogLevel,
    LogPage,
    Overview,
    ProjectCheck,
    ProjectDetails,
    ProjectInfo,
    ProjectPackage,
    Promotion,
    PublishResult,
    ReloadResult,
    Resent,
    ResultFile,
    ShellInfo,
    TicketInfo,
    TokenInfo,
    UploadInfo,
    UsageGroup,
    UsageInfo,
)
from rpmsmith_backend.states import FINAL
from rpmsmith_cli.transport import CONNECTION_ERRORS, Transport

if TYPE_CHECKING:  # these are slow to import, and most commands need none of them
    from rpmsmith_backend.chroots.definition import ChrootDefinition
    from rpmsmith_backend.request import BuildRequest, Terminal
    from rpmsmith_cli.shell_session import ShellSession

IDLE_TIMEOUT = 120  # seconds; twice the daemon's longest long poll

LONG_POLL_SECONDS = 50  # below the common proxy read timeout of 60 s


class Client:
    """`address` is the daemon's URL, or the path of its unix socket. A URL's user and password are sent as
    basic authentication.

    An idempotent request is retried for `patience` seconds, so it survives a restart of the daemon.
    `on_connect_error` is called after each failed connection attempt. Threads may share a client.
    """

    def __init__(
        self,
        address: str | Path,
        token: str | None = None,
        *,
        patience: float = 90,
        on_connect_error: Callable[[], None] = lambda: None,
    ) -> None:
        self._transport = Transport(address, token, patience, on_connect_error)
        self.address = self._transport.address

    def disable_outage_retries(self) -> None:
        """Raise Unavailable at the first 503 response. Failed connections are still retried."""
        self._transport.retries_outages = False

    def upload(self, content: Iterable[bytes], filename: str | None = None) -> UploadInfo:
        """Upload a tar stream or, with `filename`, one regular file."""
        upload: UploadInfo = self.call("POST", "/uploads", content=content, filename=filename)
        return upload

    def delete_upload(self, upload_id: str) -> None:
        self.call("DELETE", f"/uploads/{upload_id}")

    def submit(self, request: BuildRequest, idempotency_key: str | None = None) -> BuildInfo:
        key = idempotency_key or str(uuid.uuid4())
        build: BuildInfo = self.call("POST", "/builds", _omit_defaults(request), key=key)
        return build

    def add(
        self,
        project: str,
        rpms: Iterable[str | Path],
        *,
        wrap_chunks: Callable[[Iterable[bytes], int], Iterable[bytes]] = lambda chunks, _: chunks,
        **options: Any,
    ) -> BuildInfo:
        """Upload ready RPMs, and queue a build that publishes them. `options` are those of BuildRequest.

        `wrap_chunks` gets the upload and its size, for a progress bar.
        """
        from rpmsmith_backend.request import BuildRequest
        from rpmsmith_cli.ready_rpms import add_rpms
        from rpmsmith_cli.sources.upload_archive import UploadArchive

        project, archive = str(Project.parse(project)), UploadArchive(Path(os.devnull), ())
        members, package = add_rpms(archive, map(Path, rpms))
        options["package"] = options.get("package") or package
        request = BuildRequest(project, "", rpms=members, **options)
        upload = self.upload(wrap_chunks(archive.generate_chunks(), archive.size))
        with self.delete_upload_on_rejection(upload["id"]):
            return self.submit(dataclasses.replace(request, upload=upload["id"]))

    @contextmanager
    def delete_upload_on_rejection(self, upload_id: str) -> Iterator[None]:
        """The upload of a rejected build would count towards the token's quota."""
        try:
            yield
        except errors.BadRequest:
            with suppress(errors.RpmsmithError):
                self.delete_upload(upload_id)
            raise

    def submit_evaluation(self, request: BuildRequest) -> EvaluationInfo:
        """Have each chroot's rpm parse the request's specs."""
        evaluation: EvaluationInfo = self.call("POST", "/evaluations", _omit_defaults(request))
        return evaluation

    def get_evaluation(self, evaluation_id: int, wait: float = 0) -> EvaluationInfo:
        evaluation: EvaluationInfo = self.call("GET", f"/evaluations/{evaluation_id}", wait=wait)
        return evaluation

    def delete_evaluation(self, evaluation_id: int) -> None:
        self.call("DELETE", f"/evaluations/{evaluation_id}")

    def retry(self, build_id: int, idempotency_key: str | None = None, *, failed: bool = False) -> BuildInfo:
        """With `failed`, build only the chroots and variants that have not succeeded."""
        key = idempotency_key or str(uuid.uuid4())
        build: BuildInfo = self.call("POST", f"/builds/{build_id}/retry", key=key, failed=failed or None)
        return build

    def build(self, build_id: int, wait: float = 0) -> BuildInfo:
        """Return the build. If it is unfinished, wait up to `wait` seconds for it to end."""
        build: BuildInfo = self.call("GET", f"/builds/{build_id}", wait=wait)
        return build

    def wait(self, build_id: int) -> BuildInfo:
        while (build := self.build(build_id, wait=LONG_POLL_SECONDS))["state"] not in FINAL:
            pass
        return build

    def builds(
        self,
        project: str | None = None,
        state: str | None = None,
        before: int | None = None,
        limit: int = 50,
        *,
        owner: str | None = None,
        package: str | None = None,
        labels: Mapping[str, str] | None = None,
    ) -> BuildPage:
        label = [f"{key}={value}" for key, value in (labels or {}).items()]
        filters: dict[str, Any] = {"project": project, "state": state, "owner": owner, "package": package}
        page: BuildPage = self.call("GET", "/builds", before=before, limit=limit, label=label, **filters)
        return page

    def all_builds(
        self, project: str | None = None, state: str | None = None, **filters: Any
    ) -> Iterator[BuildInfo]:
        """Yield every matching build, newest first, fetching one page at a time."""
        before = None
        while True:
            page = self.builds(project, state, before, limit=200, **filters)
            yield from page["builds"]
            if (before := page["next_before"]) is None:
                return

    def list_projects(self) -> Iterator[ProjectInfo]:
        return self._iter_pages("/projects", "projects", "after", limit=200)

    def get_project(self, project: str) -> ProjectDetails:
        details: ProjectDetails = self.call("GET", f"/projects/{Project.parse(project)}")
        return details

    def list_packages(
        self,
        project: str,
        chroot: str | None = None,
        *,
        name: str | None = None,
        latest: bool = False,
        devel: bool = False,
    ) -> Iterator[ProjectPackage]:
        """Yield the RPMs that the project's public repositories list or, with `devel`, its devel ones."""
        path = f"/projects/{Project.parse(project)}/packages"
        query: dict[str, Any] = {"chroot": chroot, "name": name, "latest": latest, "devel": devel}
        return self._iter_pages(path, "packages", "after", limit=1000, **query)

    def check_project(self, project: str, chroot: str | None = None, *, devel: bool = False) -> ProjectCheck:
        """Return which of the listed packages cannot be installed.

        The result always matches the project's packages. For a caller that may not change the project, the
        metadata of the chroot's repositories can be as old as `build_roots.metadata_expire`.
        """
        path = f"/projects/{Project.parse(project)}/check"
        with suppress(errors.Unauthorized, errors.Forbidden):
            self.act("POST", path, {"chroot": chroot, "devel": devel})
        first: ProjectCheck = self.call("GET", path, chroot=chroot, devel=devel)
        outdated = {each["chroot"]: each["checked_at"] for each in first["chroots"] if not each["current"]}
        check = first
        # A project that changes faster than it is checked never has a current result.
        while any(
            not each["current"] and outdated.get(each["chroot"], 0) == each["checked_at"]
            for each in check["chroots"]
        ):
            check = self.call("GET", path, chroot=chroot, devel=devel, wait=LONG_POLL_SECONDS)
        return check

    def promote(
        self, build_ids: Iterable[int], project: str, *, force: bool = False, public: bool = False
    ) -> Promotion:
        """Copy the builds to `project`. Raise RpmsmithError if they could not be installed there."""
        from rpmsmith_backend.request import PromoteRequest

        request = dataclasses.asdict(PromoteRequest(list(build_ids), force, public))
        result = self.act("POST", f"/projects/{Project.parse(project)}/promote", request)["result"]
        return cast(Promotion, {key: result[key] for key in Promotion.__annotations__})

    def set_visibility(self, project: str, *, private: bool) -> ActionInfo:
        """Return once the project's files have moved."""
        return self.act("PUT", f"/projects/{Project.parse(project)}/visibility", {"private": private})

    def publish_project(
        self, project: str, destination: str | Path | None = None, **settings: Any
    ) -> list[PublishResult]:
        """Have the daemon publish to `destination`, or to every configured one, with its own credentials.

        `settings` are the other fields of `PublishRequest`.
        """
        from rpmsmith_backend.request import PublishRequest

        request = PublishRequest(None if destination is None else str(destination), **settings)
        action = self.act("POST", f"/projects/{Project.parse(project)}/publish", dataclasses.asdict(request))
        results: list[PublishResult] = action["result"]["destinations"]
        return results

    def list_audit_entries(self, project: str | None = None) -> Iterator[AuditEntry]:
        """Yield the entries of the audit log, newest first."""
        return self._iter_pages("/audit", "entries", "before", project=project)

    def cancel(self, build_id: int) -> BuildInfo:
        build: BuildInfo = self.call("POST", f"/builds/{build_id}/cancel")
        return build

    @contextmanager
    def open_shell(
        self,
        build_id: int,
        chroot: str,
        command: Sequence[str] = (),
        *,
        variant: str | None = None,
        terminal: Terminal | None = None,
    ) -> Iterator[ShellSession]:
        """Run `command`, or else bash, in the build directory on the task's kept builder."""
        from rpmsmith_backend.request import ShellRequest
        from rpmsmith_cli.shell_session import ShellSession

        body = dataclasses.asdict(ShellRequest(list(command), variant, terminal))
        shell: ShellInfo = self.call("POST", f"/builds/{build_id}/tasks/{chroot}/shells", body)
        with self._transport.open_websocket(f"/shells/{shell['id']}") as connection:
            yield ShellSession(connection, shell["variant"])

    def release_builder(self, build_id: int, chroot: str) -> BuildInfo:
        build: BuildInfo = self.call("DELETE", f"/builds/{build_id}/tasks/{chroot}/builder")
        return build

    def list_result_files(self, build_id: int, chroot: str) -> list[ResultFile]:
        files: list[ResultFile] = self.call("GET", f"/builds/{build_id}/tasks/{chroot}/files")
        return files

    def read_result_file(self, build_id: int, chroot: str, name: str) -> Iterator[bytes]:
        """Yield the file's content. NAME.log is also served after its compression to NAME.log.gz."""
        return self.stream(f"/builds/{build_id}/tasks/{chroot}/files/{name}")

    def read_rpm_archive(self, build_id: int, chroot: str) -> Iterator[bytes]:
        """Yield a tar archive of the task's RPMs."""
        return self.stream(f"/builds/{build_id}/tasks/{chroot}/rpms.tar")

    def get_provenance(self, build_id: int, chroot: str) -> dict[str, Any]:
        """Return the task's in-toto statement. Its signature covers the bytes of `read_result_file`."""
        from rpmsmith_backend.layout import PROVENANCE

        if all(file["name"] != PROVENANCE for file in self.list_result_files(build_id, chroot)):
            raise errors.NotFound(
                f"build {build_id} has no provenance for {chroot}: only published native builds have one"
            )
        statement: dict[str, Any] = json.loads(b"".join(self.read_result_file(build_id, chroot, PROVENANCE)))
        return statement

    def delete(self, build_id: int) -> ActionInfo:
        return self.act("DELETE", f"/builds/{build_id}")

    def act(self, method: str, path: str, body: object = None, **query: object) -> ActionInfo:
        """Queue an action, and wait until it has ended."""
        return self.wait_for_action(self.call(method, path, body, **query))

    def wait_for_action(self, action: ActionInfo) -> ActionInfo:
        """Return `action` once it has succeeded, or raise its error."""
        while action["state"] not in FINAL:
            action = self.call("GET", f"/actions/{action['id']}", wait=LONG_POLL_SECONDS)
        if action["error"]:
            raise errors.RpmsmithError(action["error"])
        return action

    def list_actions(self) -> list[ActionInfo]:
        actions: list[ActionInfo] = self.call("GET", "/actions")
        return actions

    def retry_action(self, action_id: int, *, frontend: bool = False) -> list[ActionInfo]:
        """Run a failed action again, and return the actions that did its work, once they have succeeded."""
        action = self.act("POST", f"/actions/{action_id}/retry", frontend=frontend)
        part_ids = action["result"].get("actions", [action["id"]])
        return [self.act("GET", f"/actions/{part_id}") for part_id in part_ids]

    def log(
        self,
        build_id: int,
        chroot: str,
        name: Literal["backend", "builder"] = "backend",
        *,
        offset: int = 0,
        follow: bool = False,
    ) -> Iterator[bytes]:
        """Yield the log from `offset`.

        With `follow`, continue until the task ends, across daemon restarts.
        """
        path = f"/builds/{build_id}/tasks/{chroot}/logs/{name}"
        failure_count = 0
        while True:
            try:
                for chunk in self.stream(path, offset=offset, follow=follow):
                    offset, failure_count = offset + len(chunk), 0
                    yield chunk
            except CONNECTION_ERRORS as error:
                if (failure_count := failure_count + 1) > self._transport.retry_timeout:
                    raise errors.Unavailable(
                        f"the log stream failed {failure_count} times at offset={offset}: {error}"
                    ) from None
                time.sleep(1)
                continue
            if not follow:
                return
            tasks = self.build(build_id)["tasks"]
            follow = any(task["chroot"] == chroot and task["state"] not in FINAL for task in tasks)

    def read_daemon_log(
        self,
        project: str | None = None,
        chroot: str | None = None,
        level: LogLevel = "info",
        *,
        tail: int = 2**20,
        follow: bool = False,
    ) -> Iterator[LogEntry]:
        """Yield the matching entries in the last `tail` bytes of the daemon's log.

        With `follow`, also yield each later one once, indefinitely and across restarts and rotations.
        """
        query: dict[str, Any] = {"project": project, "chroot": chroot, "level": level, "tail": tail}
        while True:
            try:
                page: LogPage = self.call("GET", "/log/entries", **query)
            except errors.Unavailable:
                if not follow or "after" not in query:
                    raise
                time.sleep(1)
                continue
            yield from page["entries"]
            if not follow and not page["has_more"]:
                return
            query |= {"after": page["next_after"], "wait": 30 if follow else 0}

    def events(self, after: int = 0, build_id: int | None = None) -> Iterator[Event]:
        while page := self.call("GET", "/events", after=after, build=build_id):
            yield from page
            after = page[-1]["sequence"]

    def follow_events(self, after: int = 0, build_id: int | None = None) -> Iterator[Event]:
        """Yield each event once, indefinitely and across daemon restarts."""
        while True:
            lines = self._transport.open(
                "GET", "/events/stream", {"after": after, "build": build_id}, timeout=IDLE_TIMEOUT
            )
            with closing(lines), suppress(*CONNECTION_ERRORS):
                for line in lines:
                    if line.startswith(b"data: ") and line.endswith(b"\n"):
                        event: Event = json.loads(line[6:])
                        after = event["sequence"]
                        yield event
            time.sleep(0.3)

    def resend(self, after: int = 0, build_id: int | None = None, broker: str | None = None) -> Resent:
        result: Resent = self.call("POST", "/events/resend", after=after, build=build_id, broker=broker)
        return result

    def overview(self) -> Overview:
        overview: Overview = self.call("GET", "/status")
        return overview

    def list_builders(self) -> list[BuilderInfo]:
        builders: list[BuilderInfo] = self.call("GET", "/builders")
        return builders

    def list_tickets(self) -> list[TicketInfo]:
        tickets: list[TicketInfo] = self.call("GET", "/tickets")
        return tickets

    def disable_builder(self, host: str) -> list[BuilderInfo]:
        """Give `host` no new task, and return its entry in each pool."""
        builders: list[BuilderInfo] = self.call("POST", f"/builders/{host}/disable")
        return builders

    def enable_builder(self, host: str) -> list[BuilderInfo]:
        builders: list[BuilderInfo] = self.call("POST", f"/builders/{host}/enable")
        return builders

    def reload_config(self) -> ReloadResult:
        """Raise BadRequest with the file's errors if it is invalid."""
        result: ReloadResult = self.call("POST", "/reload")
        return result

    def list_usage(self, by: UsageGroup = "owner") -> list[UsageInfo]:
        usage: list[UsageInfo] = self.call("GET", "/usage", by=by)
        return usage

    def list_chroots(self) -> list[ChrootInfo]:
        chroots: list[ChrootInfo] = self.call("GET", "/chroots")
        return chroots

    def add_chroot(self, definition: ChrootDefinition) -> ChrootInfo:
        chroot: ChrootInfo = self.call("POST", "/chroots", dataclasses.asdict(definition))
        return chroot

    def remove_chroot(self, name: str) -> None:
        self.call("DELETE", f"/chroots/{name}")

    def create_token(self, name: str, owners: list[str], *, read_only: bool = False) -> TokenInfo:
        token: TokenInfo = self.call(
            "POST", "/tokens", {"name": name, "owners": owners, "read_only": read_only}
        )
        return token

    def tokens(self) -> list[TokenInfo]:
        tokens: list[TokenInfo] = self.call("GET", "/tokens")
        return tokens

    def revoke_token(self, name: str) -> None:
        self.call("DELETE", f"/tokens/{name}")

    def call(
        self,
        method: str,
        path: str,
        body: object = None,
        *,
        content: Any = None,
        key: Any = None,
        **query: object,
    ) -> Any:
        """Request any endpoint below /api/v1. `key` is the idempotency key."""
        headers = {"Idempotency-Key": key} if key else {}
        if body is not None:
            content, headers["Content-Type"] = json.dumps(body).encode(), "application/json"
        timeout = IDLE_TIMEOUT if method == "GET" else None  # validating a large upload can take longer
        with closing(self._transport.open(method, path, query, content, headers, timeout)) as response:
            try:
                data = response.read()
            except CONNECTION_ERRORS as error:
                raise errors.Unavailable(f"the daemon's response is truncated: {error}") from None
            is_json = response.headers.get_content_type() == "application/json"
        return json.loads(data) if is_json and data else data.decode()

    def _iter_pages(self, path: str, key: str, cursor: str, /, **query: Any) -> Iterator[Any]:
        """Yield the items in each page's `key`. The next page is requested with the parameter `cursor`."""
        while True:
            page = self.call("GET", path, **query)
            yield from page[key]
            query[cursor] = page[f"next_{cursor}"]
            if query[cursor] is None:
                return

    def stream(self, path: str, **query: object) -> Iterator[bytes]:
        with closing(self._transport.open("GET", path, query)) as response:
            while chunk := response.read1(2**20):
                yield chunk


def _omit_defaults(value: Any) -> Any:
    """Convert dataclasses to JSON. A field with its default is omitted, since an older daemon may lack it."""
    if isinstance(value, list):
        return list(map(_omit_defaults, value))
    if not dataclasses.is_dataclass(value):
        return value
    return {
        field.name: _omit_defaults(item)
        for field in dataclasses.fields(value)
        if (item := getattr(value, field.name))
        != (field.default if field.default_factory is dataclasses.MISSING else field.default_factory())
    }
