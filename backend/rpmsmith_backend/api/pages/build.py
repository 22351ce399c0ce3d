"""A build's page, and the text of its log pane."""

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import JSONResponse

from rpmsmith_backend.api.authentication import Reader
from rpmsmith_backend.api.context import Offset, RowId, SharedContext
from rpmsmith_backend.api.pages import log_pane
from rpmsmith_backend.api.pages.links import get_link, quote_path
from rpmsmith_backend.api.pages.provenance import read_provenance
from rpmsmith_backend.api.pages.rendering import HEADERS, get_root_link, render_page
from rpmsmith_backend.builds import submission
from rpmsmith_backend.builds.views import Views
from rpmsmith_backend.config.settings import Pulp
from rpmsmith_backend.errors import NotFound
from rpmsmith_backend.layout import (
    BACKEND_LOG,
    BUILDER_LOG,
    SCRATCH_DIRECTORY,
    get_live_variant_log,
    get_variant_log,
)
from rpmsmith_backend.names import SOURCE_BUILDS, Project
from rpmsmith_backend.projects import catalog
from rpmsmith_backend.projects.pulp_paths import get_base_path, get_content_url, get_package_path
from rpmsmith_backend.responses import BuildInfo
from rpmsmith_backend.states import FINAL, Origin, State
from rpmsmith_backend.store.tables import Build, Storage, Task
from rpmsmith_backend.system.ansi import SGR_PATTERN
from rpmsmith_backend.system.logfiles import get_log_size

router = APIRouter()

type LogName = Literal["backend", "builder"]

ROOT_LOGS = ("root.log", "installed_pkgs.log")
MAX_PACKAGE_COUNT = 200
MIN_REFRESH_INTERVAL, ENDED_REFRESH_INTERVAL, MAX_REFRESH_INTERVAL = 2, 5, 60


@router.get("/builds/{build_id}")
def show_build_page(
    request: Request,
    context: SharedContext,
    reader: Reader,
    build_id: RowId,
    chroot: str | None = None,
    log: LogName = "builder",
    variant: str = "",
) -> Response:
    layout = context.installation.layout
    with context.database.begin_read() as session:
        build = submission.get_build(session, build_id, reader)
        task = _select_task(build, chroot)
        info, result_dir = Views(session, reader).describe_build(build), layout.get_result_dir(task)
        source = task.record.get("copied_from")
        is_source_readable = source and reader.can_read(session, str(Project.parse(source["project"]).main))
        package_dir = result_dir / (SCRATCH_DIRECTORY if info["scratch"] else "")
        has_provenance = task.origin == Origin.NATIVE and task.state is State.SUCCEEDED
        variant_dir = get_variant_log(result_dir, variant).parent if variant else result_dir
        package_dir_link = get_root_link(request) + get_link(layout, package_dir)
        is_in_pulp = task.is_committed and catalog.get_storage(session, task.project) is Storage.PULP
        pulp = context.installation.config.pulp if is_in_pulp and task.chroot != SOURCE_BUILDS else None
        log_file = _find_log(task, result_dir, log, variant)
        return render_page(
            request,
            "build.html",
            build=info,
            refresh_interval=_get_refresh_interval(info),
            task=next(each for each in info["tasks"] if each["chroot"] == task.chroot),
            is_chain=len(task.summary) > 1 and build.request.get("chain"),
            source=source if is_source_readable else None,
            log=log,
            variant=variant,
            log_file=log_file if (log_size := get_log_size(log_file)) else None,
            log_size=log_size,
            result_dir=result_dir if result_dir.is_dir() else None,
            package_links=list(
                islice(_link_packages(task, package_dir, package_dir_link, pulp), MAX_PACKAGE_COUNT)
            ),
            repo_file=_find_file(layout.get_repo_file(task.project, task.chroot, devel=task.devel)),
            key_file=_find_file(layout.get_pubkey_file(task.project)),
            root_logs=[path for name in ROOT_LOGS if (path := _find_file(variant_dir / name))],
            provenance=read_provenance(result_dir) if has_provenance else None,
            get_link=partial(get_link, layout),
        )


@router.get("/builds/{build_id}/log")
def read_log_pane(
    context: SharedContext,
    reader: Reader,
    build_id: RowId,
    chroot: str | None = None,
    log: LogName = "builder",
    variant: str = "",
    offset: Offset = 0,
    style: Annotated[str, Query(pattern=f"^({SGR_PATTERN})?$")] = "",
) -> Response:
    """The pane polls this. A stream would hold one of the six connections that a browser opens to a host."""
    with context.database.begin_read() as session:
        task = _select_task(submission.get_build(session, build_id, reader), chroot)
        path = _find_log(task, context.installation.layout.get_result_dir(task), log, variant)
        has_ended = task.state in FINAL
    update = log_pane.read_update(path, offset, style)
    return JSONResponse({**update._asdict(), "has_ended": has_ended}, headers=HEADERS)


def _get_refresh_interval(build: BuildInfo) -> int:
    """A change appears at most a tenth of the shortest `log_idle_seconds` late."""
    idle_times = [task["log_idle_seconds"] or 0 for task in build["tasks"] if task["state"] not in FINAL]
    if not idle_times:
        return ENDED_REFRESH_INTERVAL
    return min(max(int(min(idle_times) / 10), MIN_REFRESH_INTERVAL), MAX_REFRESH_INTERVAL)


def _select_task(build: Build, chroot: str | None) -> Task:
    """Without `chroot`, a failed task is preferred."""
    if chroot is not None:
        return submission.get_task(build, chroot)
    return min(build.tasks, key=lambda task: task.state is not State.FAILED)


def _find_log(task: Task, result_dir: Path, log: LogName, variant: str) -> Path:
    if not variant:
        return result_dir / (BACKEND_LOG if log == "backend" else BUILDER_LOG)
    # The summary is empty between two attempts.
    names = [each["name"] for each in task.summary or task.build.request.get("variants", ())]
    if variant not in names:
        raise NotFound(f"build {task.build_id} has no variant {variant!r}")
    return _find_file(get_variant_log(result_dir, variant)) or get_live_variant_log(result_dir, variant)


def _find_file(path: Path) -> Path | None:
    return path if path.is_file() else None


def _link_packages(
    task: Task, directory: Path, directory_link: str, pulp: Pulp | None
) -> Iterator[str | None]:
    """Yield the address of each of `task.packages`: in `directory`, or else in `pulp`, or else None."""
    stored_names, base_path = {}, get_base_path(task.project, task.chroot, devel=task.devel)
    with suppress(FileNotFoundError):
        stored_names = {name.replace(".nosrc.rpm", ".src.rpm"): name for name in os.listdir(directory)}
    for name in map("{name}-{version}-{release}.{arch}.rpm".format_map, task.packages):
        if stored_name := stored_names.get(name.replace(".nosrc.rpm", ".src.rpm")):
            yield f"{directory_link}/{quote_path(stored_name)}"
        else:
            yield get_content_url(pulp, get_package_path(base_path, name)) if pulp else None
