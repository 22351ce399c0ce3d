"""Updates the rows of finished builds after an action has deleted or copied their files."""

import time
from collections.abc import Collection, Iterable, Sequence
from itertools import batched
from typing import Any

from sqlalchemy import ColumnElement, delete, insert, select
from sqlalchemy.orm import Session, selectinload

from rpmsmith_backend.builds import submission
from rpmsmith_backend.layout import parse_result_directory_name
from rpmsmith_backend.names import Project, format_evr, get_arch
from rpmsmith_backend.responses import PackageInfo
from rpmsmith_backend.states import FINAL, Origin, Stage, State, aggregate_states
from rpmsmith_backend.store.database import get_installation
from rpmsmith_backend.store.tables import Build, Task
from rpmsmith_backend.store.task_record import TaskRecord
from rpmsmith_createrepo.repository import PackageEntry
from rpmsmith_worker.results.chroot_repository import PackagesByDirectory

BATCH_SIZE = 1000  # ids per statement

type CopySources = dict[str, tuple[Project, str]]  # by a copy's name, the original's project and name


def is_in(project: Project, chroot: str | None = None) -> ColumnElement[bool]:
    """Return the SQL condition that selects the tasks of a project directory, or of one of its chroots."""
    condition = Task.build_id.in_(select(Build.id).where(Build.project == str(project)))
    return condition & (Task.chroot == chroot) if chroot else condition


def delete_tasks(
    session: Session, *conditions: ColumnElement[bool], directory_names: Collection[str] | None = None
) -> None:
    """Delete the finished tasks that match, and each build that is left without a task."""
    query = select(Task.id, Task.build_id, Task.directory_name).where(Task.state.in_(FINAL), *conditions)
    rows = [row for row in session.execute(query) if directory_names is None or row[2] in directory_names]
    for batch in batched(rows, BATCH_SIZE, strict=False):
        task_ids, build_ids, _ = zip(*batch, strict=True)
        session.connection().execute(delete(Task).where(Task.id.in_(task_ids)))
        session.connection().execute(delete(Build).where(Build.id.in_(build_ids), ~Build.tasks.any()))
        remaining = select(Build).where(Build.id.in_(build_ids)).options(selectinload(Build.tasks))
        for build in session.scalars(remaining, execution_options={"populate_existing": True}):
            build.state = aggregate_states([task.state for task in build.tasks])


def _delete_empty_builds(
    session: Session, project: Project, chroot: str, directory_names: Collection[str]
) -> None:
    """Delete each build whose last result directory is gone. Until then, it keeps every task."""
    layout = get_installation(session).layout
    rows = session.execute(select(Task.build_id, Task.directory_name).where(is_in(project, chroot))).all()
    for build in [
        session.get_one(Build, row.build_id) for row in rows if row.directory_name in directory_names
    ]:
        if all(task.state in FINAL and not layout.get_result_dir(task).exists() for task in build.tasks):
            session.delete(build)


def remove_results(
    session: Session, project: Project, chroot: str, directory_names: Collection[str], hrefs: Collection[str]
) -> None:
    """Update the builds whose `directory_names`, or whose RPMs at `hrefs`, have been deleted."""
    _delete_empty_builds(session, project, chroot, directory_names)
    changed_names = {href.partition("/")[0] for href in hrefs}
    rows = session.execute(select(Task.id, Task.directory_name).where(is_in(project, chroot))).all()
    for task in (session.get_one(Task, row.id) for row in rows if row.directory_name in changed_names):
        task.packages = [each for each in task.packages if _list_possible_hrefs(task, each).isdisjoint(hrefs)]


def _list_possible_hrefs(task: Task, package: PackageInfo) -> set[str]:
    stem = "{}/{name}-{version}-{release}".format(task.directory_name, **package)
    arches = ("src", "nosrc") if package["arch"] in ("src", "nosrc") else (package["arch"],)
    return {f"{stem}.{arch}.rpm" for arch in arches}


def reserve_copy_names(session: Session, project: Project, directory_names: Iterable[str]) -> dict[str, str]:
    """Map each of `directory_names` to a name with a newly reserved build id. The ids keep their order."""
    oldest_first = sorted((*parse_result_directory_name(name), name) for name in directory_names)
    first_id = submission.reserve_ids(session, project, len(oldest_first))
    return {
        name: f"{build_id:08}-{package or name}"[:200]
        for build_id, (_, package, name) in enumerate(oldest_first, first_id)
    }


def insert_forked_builds(
    session: Session, project: Project, chroot: str, builds: PackagesByDirectory, sources: CopySources
) -> None:
    """Insert the missing rows of copied builds, so that they can be shown and deleted like any other."""
    existing_ids = set(session.scalars(select(Build.id).where(Build.project == str(project))))
    rows = []
    for name, rpms in builds.items():
        build_id, package = parse_result_directory_name(name)
        main_rpm = min(rpms, key=lambda rpm: (rpm.name != package, bool(rpm.source_rpm)))
        version = format_evr(int(main_rpm.epoch or 0) or None, main_rpm.version, main_rpm.release)
        if build_id not in existing_ids:
            rows.append({"id": build_id, "package": package, "version": version})
    if rows:
        statement = insert(Build).values(
            project=str(project), state=State.SUCCEEDED, submitted_at=time.time(), request={}
        )
        session.connection().execute(statement, rows)
    insert_tasks(session, project, chroot, builds, sources)


def insert_tasks(
    session: Session,
    project: Project,
    chroot: str,
    builds: PackagesByDirectory,
    sources: CopySources | None = None,
) -> None:
    """Insert a succeeded task in `chroot` for each native build in `builds` that has none there."""
    native = select(Task.build_id).where(is_in(project), Task.origin == Origin.NATIVE)
    without_tasks = select(Build.id).where(Build.project == str(project), ~Build.tasks.any())
    build_ids = {*session.scalars(native), *session.scalars(without_tasks)}
    build_ids.difference_update(session.scalars(select(Task.build_id).where(is_in(project, chroot))))
    rows: list[dict[str, Any]] = [
        {
            "build_id": build_id,
            "key": f"{build_id}-{chroot}",
            "folder": name,
            "record": _create_record(*sources[name]) if sources else {},
            "packages": _describe_rpms(rpms),
        }
        for name, rpms in builds.items()
        if (build_id := parse_result_directory_name(name)[0]) in build_ids
    ]
    if rows:
        statement = (
            insert(Task)
            .values(chroot=chroot, arch=get_arch(chroot), owner=project.owner, scope=str(project.main))
            .values(state=State.SUCCEEDED, stage=Stage.FINISH, ended_at=time.time(), is_committed=True)
            .values(timeout=0, sandbox="", needs_queueing=False)
        )
        session.connection().execute(statement, rows)


def _create_record(source: Project, directory_name: str) -> TaskRecord:
    return {"copied_from": {"project": str(source), "build": parse_result_directory_name(directory_name)[0]}}


def _describe_rpms(rpms: Sequence[PackageEntry]) -> list[PackageInfo]:
    return [
        PackageInfo(
            name=rpm.name,
            epoch=int(rpm.epoch or 0) or None,
            version=rpm.version,
            release=rpm.release,
            arch=rpm.arch,
        )
        for rpm in rpms
    ]
