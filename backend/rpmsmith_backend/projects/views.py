"""Describes projects for the API."""

from itertools import islice, product

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from rpmsmith_backend.names import Project
from rpmsmith_backend.projects import catalog, operations, ownership
from rpmsmith_backend.responses import ProjectDetails, ProjectInfo, ProjectPage, RepositoryInfo
from rpmsmith_backend.states import Origin
from rpmsmith_backend.store.database import get_installation
from rpmsmith_backend.store.permissions import Permissions, is_public
from rpmsmith_backend.store.tables import IS_LISTED, Build


def list_projects(
    session: Session, reader: Permissions, after: Project | None, limit: int, search: str = ""
) -> ProjectPage:
    found = list(islice(catalog.list_projects(session, reader, after, search), limit + 1))
    return ProjectPage(
        projects=_summarize_projects(
            session, {row.project: directories for row, directories in found[:limit]}
        ),
        next_after=str(found[limit - 1][0].project) if len(found) > limit else None,
    )


def describe_project(session: Session, reader: Permissions, project: Project) -> ProjectDetails:
    """`project` may be a side directory. A project whose visibility has been set needs no build."""
    if project.suffix or not (catalog.find_row(session, project) and reader.can_read(session, str(project))):
        operations.require_project(session, project, reader)
    installation = get_installation(session)
    layout, get_url = installation.layout, installation.get_url
    directories = [project] if project.suffix else layout.list_project_directories(project)
    (summary,) = _summarize_projects(session, {project: directories})
    repositories = [
        RepositoryInfo(
            chroot=chroot,
            devel=devel,
            url=get_url(layout.get_repository_dir(project, chroot, devel=devel)) + "/",
            repo_file_url=get_url(layout.get_repo_file(project, chroot, devel=devel)),
        )
        for chroot, devel in product(summary["chroots"], (False, True))
        if layout.get_repomd_file(project, chroot, devel=devel).exists()
    ]
    return {**summary, "key_url": get_url(layout.get_pubkey_file(project)), "repositories": repositories}


def _summarize_projects(session: Session, projects: dict[Project, list[Project]]) -> list[ProjectInfo]:
    """`projects` maps each project to its directories."""
    installation = get_installation(session)
    names = {
        str(directory) for project, directories in projects.items() for directory in (project, *directories)
    }
    query = (
        select(Build.project, func.count())
        .where(Build.project.in_(names))
        .where(IS_LISTED)
        .group_by(Build.project)
    )
    build_counts = {name: count for name, count in session.execute(query)}  # noqa: C416
    return [
        ProjectInfo(
            name=str(project),
            origin="native" if ownership.get_origin(session, project) is Origin.NATIVE else "copr",
            private=not is_public(session, str(project.main)),
            chroots=installation.layout.list_chroots(project),
            side_folders=[each.dirname for each in directories if each.suffix and each != project],
            builds=sum(build_counts.get(str(directory), 0) for directory in {project, *directories}),
            url=installation.get_url(installation.layout.get_project_dir(project)),
        )
        for project, directories in projects.items()
    ]
