"""Accepting a build. Once the transaction commits, it will end in a final state."""

import dataclasses
import re
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import PurePosixPath

from pydantic import TypeAdapter
from sqlalchemy import func, select
from sqlalchemy.orm import Session
from sqlalchemy.orm.interfaces import ORMOption

from rpmsmith_backend.errors import BadRequest, Conflict, Forbidden, NotFound
from rpmsmith_backend.layout import find_highest_build_id
from rpmsmith_backend.names import Project, format_result_directory_name, get_arch
from rpmsmith_backend.projects import ownership, private_repositories
from rpmsmith_backend.request import BuildRequest, Variant
from rpmsmith_backend.scheduling.routing import Router
from rpmsmith_backend.states import FINAL, UNFINISHED, Stage, State
from rpmsmith_backend.store import uploads
from rpmsmith_backend.store.database import get_installation, get_value, set_value
from rpmsmith_backend.store.permissions import Permissions
from rpmsmith_backend.store.tables import IS_LISTED, Build, Label, Task
from rpmsmith_backend.store.task_record import TaskRecord
from rpmsmith_backend.tasks import lifecycle
from rpmsmith_osutil.urls import has_url_prefix, redact_url

LAST_ID = "last build id"
READY_RPM_KEYS = (
    "rpms",
    "chroots",
    "package",
    "version",
    "submitter",
    "devel",
    "priority",
    "background",
    "after",
    "labels",
)
BACKGROUND_RANK = 1000  # ranks after every priority


def load_request(build: Build) -> BuildRequest:
    return _request_adapter.validate_python(build.request)


_request_adapter = TypeAdapter(BuildRequest)


def get_build(
    session: Session, build_id: int, reader: Permissions, options: Sequence[ORMOption] = ()
) -> Build:
    build = session.get(Build, build_id, options=options)
    if not build or not reader.can_read(session, build.scope):
        raise NotFound(f"there is no build {build_id}")
    return build


def get_task(build: Build, chroot: str) -> Task:
    for task in build.tasks:
        if task.chroot == chroot:
            return task
    raise NotFound(f"build {build.id} has no task for {chroot!r}")


def submit_build(
    session: Session, request: BuildRequest, caller: Permissions, idempotency_key: str | None = None
) -> Build:
    """Queue a request whose upload has been checked."""
    project = Project.parse(request.project)
    request = dataclasses.replace(request, variants=name_variants(request.variants))
    key = idempotency_key and f"{project.owner} {idempotency_key}"
    if key and (existing_build := session.scalar(select(Build).where(Build.idempotency_key == key))):
        if dataclasses.replace(load_request(existing_build), upload=request.upload) != request:
            raise Conflict(
                f"this idempotency key was used for a different request, build {existing_build.id}"
            )
        return existing_build

    ownership.claim_native(session, project)
    dependency = get_build(session, request.after, caller) if request.after is not None else None
    build = create_build(session, reserve_ids(session, project), request, caller)
    build.idempotency_key = key
    for task in build.tasks:
        task.after = dependency.id if dependency and dependency.state in UNFINISHED else None
    session.add(build)
    session.flush()
    if dependency and dependency.state in FINAL and dependency.state is not State.SUCCEEDED:
        for task in build.tasks:
            lifecycle.finish_task(session, task, lifecycle.create_dependency_reason(dependency))
    return build


def create_build(session: Session, build_id: int, request: BuildRequest, caller: Permissions) -> Build:
    """Check `request`, whose variants have names, and return its rows without adding them to `session`."""
    _check_kind(request)
    _check_paths(request)
    project = Project.parse(request.project)
    chroots, timeout = _select_chroots(session, request), _select_timeout(session, request)
    record = _check_repos(session, request, chroots, caller) | _check_debugging_options(session, request)
    if request.rpms:
        record["has_ready_rpms"] = True
    package = request.package or _get_package_stem(
        request.rpms[0] if request.rpms else request.variants[0].file
    )
    build = Build(
        id=build_id,
        project=str(project),
        package=package,
        version=request.version,
        submitter=request.submitter or caller.token_name,
        token_name=caller.token_name,
        label_rows=[Label(key=key, value=value) for key, value in request.labels.items()],
        request=dataclasses.asdict(request),
        upload=request.upload,
        submitted_at=time.time(),
    )
    build.tasks = [
        Task(
            key=f"{build.id}-{chroot}",
            chroot=chroot,
            arch=get_arch(chroot),
            directory_name=format_result_directory_name(build.id, package),
            timeout=timeout,
            stage=Stage.CHECK if request.rpms else Stage.ALLOCATE,
            devel=request.devel,
            record=record | {"secret": private_repositories.generate_secret()},
            owner=project.owner,
            scope=str(project.main),
            sandbox=f"{project.main}--{request.submitter or project.owner}",
            tags=sorted(set(request.tags)),
            rank=BACKGROUND_RANK * request.background - request.priority,
        )
        for chroot in chroots
    ]
    return build


def retry_build(
    session: Session,
    build: Build,
    caller: Permissions,
    idempotency_key: str | None = None,
    *,
    only_failed: bool = False,
) -> Build:
    """With `only_failed`, each task reuses the variants that have succeeded in its chroot."""
    if build.state not in FINAL:
        raise Conflict(f"build {build.id} is still {build.state}: cancel it or let it end first")
    if only_failed and build.state not in (State.FAILED, State.CANCELED):
        raise Conflict(f"nothing of build {build.id} has failed: its state is {build.state}")
    if not build.upload or not uploads.get_archive_path(get_installation(session), build.upload).exists():
        raise Conflict(f"the sources of build {build.id} are not kept here: submit them again")
    request, chroots = (
        dataclasses.replace(load_request(build), after=None),
        [task.chroot for task in build.tasks],
    )
    # Naming the host's own chroot would select a clean root, where it has a definition.
    if request.chroots or chroots != [Router(session).get_default_chroot()]:
        request = dataclasses.replace(request, chroots=chroots)
    retry = submit_build(session, request, caller, idempotency_key)
    if retry is not build and retry.retry_of is None and retry.state in UNFINISHED:
        retry.retry_of = build.id
        is_reusing = only_failed and not request.rpms  # ready RPMs are taken from the upload again
        for task, earlier_task in zip(retry.tasks, build.tasks, strict=True) if is_reusing else ():
            task.record = task.record | {
                "reused_task_id": earlier_task.id,
                "release_build_id": earlier_task.release_build_id,
            }
    return retry


def reserve_ids(session: Session, project: Project, count: int = 1) -> int:
    """Return the first of `count` ids that have no result directory, even in an older tree."""
    installation = get_installation(session)
    last: int = get_value(session, LAST_ID, 0)
    # An id above the last reserved one is a frontend's, even if that is no longer configured.
    if installation.config.copr or (session.scalar(select(func.max(Build.id))) or 0) > last:
        last = max(last, ownership.FIRST_NATIVE_ID - 1)
    if not session.scalar(select(Build.id).where(Build.project == str(project)).where(IS_LISTED).limit(1)):
        last = max(last, find_highest_build_id(installation.layout.get_project_dir(project).glob("*/*")))
    set_value(session, LAST_ID, last + count)
    return last + 1


def _select_chroots(session: Session, request: BuildRequest) -> list[str]:
    router = Router(session)
    if not (chroots := list(dict.fromkeys(request.chroots))):
        if not (default := router.get_default_chroot()):
            raise BadRequest(f"name a chroot with -r; {router.describe_choices()}")
        chroots = [default]
    existing = (
        get_installation(session).layout.list_chroots(Project.parse(request.project)) if request.rpms else ()
    )
    for chroot in chroots:
        if not request.rpms:
            router.check_chroot(chroot, request.tags)
        elif chroot not in existing:  # ready RPMs need no builder
            router.check_known(chroot)
        if request.chain and len(request.variants) > 1 and not router.can_install_dependencies(chroot):
            raise BadRequest(
                f"a chain installs its packages in clean roots, which {chroot} does not have: "
                "select a distribution of `rpmsmith chroot list` with -r"
            )
    return chroots


def _check_repos(
    session: Session, request: BuildRequest, chroots: list[str], caller: Permissions
) -> TaskRecord:
    """Return what the worker needs to know about the caller's access to `request.repos`."""
    if not request.repos:
        return {}
    installation, router = get_installation(session), Router(session)
    prefixes, private_scopes = installation.config.build_roots.allowed_repos, []
    for url in request.repos:
        if location := private_repositories.parse_private_url(installation, url):
            caller.require_owner(location[0].owner)
            private_scopes.append(str(location[0].main))
            continue
        # mock fetches on its own builder. The worker checks each URL again, with its variables expanded.
        is_fetched_here = url.startswith("file:") or any(map(router.has_clean_roots, chroots))
        if is_fetched_here and not caller.is_local and not has_url_prefix(url, prefixes):
            raise Forbidden(f"the repository {redact_url(url)} is not below one of build_roots.allowed_repos")
    return {"trusted_repos": caller.is_local, "private_scopes": private_scopes}


def _check_debugging_options(session: Session, request: BuildRequest) -> TaskRecord:
    limits, record = get_installation(session).config.limits, TaskRecord()
    if request.scratch:
        if request.devel:
            raise BadRequest("a scratch build publishes nothing, so it cannot publish in devel/")
        record["scratch"] = True
    if request.keep or request.keep_time:
        if (request.keep_time or 1) > limits.max_keep_time:
            raise BadRequest(
                f"a builder may be kept for at most {limits.max_keep_time} seconds (limits.max_keep_time)"
            )
        record["keep_time"] = request.keep_time or min(limits.keep_time, limits.max_keep_time)
    return record


def _select_timeout(session: Session, request: BuildRequest) -> int:
    limits = get_installation(session).config.limits
    if request.timeout and request.timeout > limits.max_timeout:
        raise BadRequest(f"the timeout may be at most {limits.max_timeout} seconds (limits.max_timeout)")
    return request.timeout or limits.timeout


def _check_kind(request: BuildRequest) -> None:
    if bool(request.variants) == bool(request.rpms):
        raise BadRequest("a build needs either variants or rpms")
    default = BuildRequest(request.project, request.upload)
    for name in (each.name for each in dataclasses.fields(request) if request.rpms):
        if name not in READY_RPM_KEYS and getattr(request, name) != getattr(default, name):
            raise BadRequest(f"{name} does not apply to rpms, which are not built")


def _check_paths(request: BuildRequest) -> None:
    mounts: dict[PurePosixPath, str] = {}
    for tree in (tree for variant in request.variants for tree in variant.inputs):
        if tree.at is None:
            if not tree.macro:
                raise BadRequest(f"input {tree.path!r} needs a macro or an absolute path to appear at")
            continue
        if not re.fullmatch(r"(/(?!\.\.?(/|$))[^/]+)+/?", tree.at):
            raise BadRequest(f"input {tree.path!r}: {tree.at!r} is not a plain absolute path")
        if mounts.setdefault(PurePosixPath(tree.at), tree.path) != tree.path:
            raise BadRequest(f"two different inputs are to appear at {tree.at}")
    if nested := [mount_point for mount_point in mounts if not mounts.keys().isdisjoint(mount_point.parents)]:
        raise BadRequest(f"the input at {nested[0]} is inside another input")


def name_variants(variants: list[Variant]) -> list[Variant]:
    name_counts = Counter(variant.name for variant in variants if variant.name)
    if repeated := [name for name, count in name_counts.items() if count > 1]:
        raise BadRequest(f"two variants are named {repeated[0]}")
    named, used_names, suffixes = [], set(name_counts), Counter[str]()
    for variant in variants:
        if not (name := variant.name):
            name = stem = re.sub(r"^[.+-]|[^A-Za-z0-9_.+-]", "_", _get_package_stem(variant.file))[:90]
            while name in used_names:
                suffixes[stem] += 1
                name = f"{stem}-{suffixes[stem] + 1}"
            used_names.add(name)
        named.append(dataclasses.replace(variant, name=name))
    return named


def _get_package_stem(file: str) -> str:
    name = PurePosixPath(file).name
    return (
        re.sub(r"(?i)\.spec$|(-[^-]+-[^-]+)?\.(no)?src\.rpm$|(-[^-]+-[^-]+\.\w+)?\.rpm$", "", name)
        or "package"
    )
