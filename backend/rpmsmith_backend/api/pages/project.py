"""The list of projects, and a project's page."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from fastapi import APIRouter, Request, Response

from rpmsmith_backend.api import checks, packages, projects
from rpmsmith_backend.api.authentication import Reader
from rpmsmith_backend.api.context import Search, SharedContext
from rpmsmith_backend.api.pages.commands import create_disk_commands, create_pulp_commands
from rpmsmith_backend.api.pages.links import get_link
from rpmsmith_backend.api.pages.rendering import render_page
from rpmsmith_backend.builds import task_lists
from rpmsmith_backend.builds.views import Views
from rpmsmith_backend.config.installation import Installation
from rpmsmith_backend.config.settings import Pulp
from rpmsmith_backend.errors import Conflict, NotFound
from rpmsmith_backend.layout import parse_result_directory_name
from rpmsmith_backend.names import Project, format_evr
from rpmsmith_backend.projects import catalog, views
from rpmsmith_backend.projects.pulp_paths import get_base_path, get_content_url
from rpmsmith_backend.responses import (
    ChrootCheck,
    PackagePage,
    ProjectPackage,
    RepositoryInfo,
    UninstallablePackage,
)
from rpmsmith_backend.store.tables import Storage, Task

router = APIRouter()

PROJECTS_PER_PAGE, PACKAGES_PER_PAGE, BUILD_COUNT = 50, 100, 10


class PackageRow(NamedTuple):
    name: str
    version: str
    arch: str
    path: Path
    build_id: int
    problems: list[str]


@router.get("/projects")
def show_projects_page(
    request: Request, context: SharedContext, reader: Reader, search: Search = "", after: str | None = None
) -> Response:
    page = projects.list_projects(context, reader, after, PROJECTS_PER_PAGE, search.strip())
    return render_page(request, "projects.html", page=page, search=search, after=after)


@router.get("/projects/{owner}/{name}")
def show_project_page(
    request: Request,
    context: SharedContext,
    reader: Reader,
    project: projects.AnyProject,
    chroot: str | None = None,
    devel: bool | None = None,
    search: Search = "",
    after: str | None = None,
) -> Response:
    installation, layout = context.installation, context.installation.layout
    with context.database.begin_read() as session:
        details = views.describe_project(session, reader, project)
        task_filter = task_lists.TaskFilter(project=str(project))
        tasks = task_lists.list_page(session, reader, task_filter, BUILD_COUNT).tasks
        builds = Views(session, reader).describe_tasks(tasks)
        is_in_pulp = catalog.get_storage(session, project) is Storage.PULP
    if is_in_pulp and (pulp := installation.config.pulp):
        details["repositories"] = _list_pulp_repositories(pulp, project, details["chroots"], tasks)
    elif is_in_pulp:
        details["repositories"] = []  # any repodata on disk is from before a migration
    matches = (
        each
        for each in details["repositories"]
        if chroot in (None, each["chroot"]) and devel in (None, each["devel"])
    )
    if not (repository := next(matches, None)) and chroot and chroot not in details["chroots"]:
        raise NotFound(f"{project} has no chroot {chroot!r}")
    commands, rows, check, problem = {}, [], None, None
    page = PackagePage(packages=[], next_after=None)
    if repository and is_in_pulp:
        commands = create_pulp_commands(request, installation, project, repository)
    elif repository:
        chroot, devel = repository["chroot"], repository["devel"]
        commands = create_disk_commands(request, installation, project, repository)
        try:
            page = packages.list_packages(
                project, context, reader, chroot, devel, None, search.strip(), True, after, PACKAGES_PER_PAGE
            )
            check = next(iter(checks.read_check(context, reader, project, chroot, devel)["chroots"]), None)
        except Conflict as error:  # the repodata is unreadable
            problem = str(error)
        rows = list(_describe_packages(installation, layout.get_chroot_dir(project, chroot), page, check))
    key_file, project_dir = layout.get_pubkey_file(project), layout.get_project_dir(project)
    return render_page(
        request,
        "project.html",
        project=project,
        details=details,
        is_in_pulp=is_in_pulp,
        repository=repository,
        repo_file=repository
        and layout.get_repo_file(project, repository["chroot"], devel=repository["devel"]),
        commands=commands,
        key_file=key_file if key_file.is_file() else None,
        project_dir=project_dir if project_dir.is_dir() else None,
        packages=rows,
        next_after=page["next_after"],
        check=check,
        problem=problem,
        builds=builds,
        search=search,
        after=after,
        get_link=partial(get_link, layout),
    )


def _list_pulp_repositories(
    config: Pulp, project: Project, chroots: list[str], latest_tasks: list[Task]
) -> list[RepositoryInfo]:
    """Pulp is not queried, so a devel repository is listed only if one of `latest_tasks` has used it."""
    devel_chroots = {task.chroot for task in latest_tasks if task.devel and task.is_committed}
    return [
        RepositoryInfo(
            chroot=chroot,
            devel=devel,
            url=get_content_url(config, get_base_path(project, chroot, devel=devel)) + "/",
            repo_file_url="",
        )
        for chroot in chroots
        for devel in sorted({False, chroot in devel_chroots})
    ]


def _describe_packages(
    installation: Installation, chroot_dir: Path, page: PackagePage, check: ChrootCheck | None
) -> Iterator[PackageRow]:
    def get_key(package: ProjectPackage | UninstallablePackage) -> tuple[str, str, str]:
        version = format_evr(package["epoch"] or None, package["version"], package["release"])
        return package["name"], version, package["arch"]

    problems = {get_key(each): each["problems"] for each in (check["uninstallable"] if check else ())}
    chroot_url = installation.get_url(chroot_dir) + "/"
    for package in page["packages"]:
        key, href = get_key(package), unquote(package["url"].removeprefix(chroot_url)).lstrip("/")
        build_id, _ = parse_result_directory_name(href.partition("/")[0])
        yield PackageRow(*key, chroot_dir / href, build_id, problems.get(key, []))
