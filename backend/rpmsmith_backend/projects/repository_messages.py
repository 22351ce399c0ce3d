"""Turns a change of a repository's packages into `rpmsmith.repository.changed` messages."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from urllib.parse import quote

from sqlalchemy import Select, select
from sqlalchemy.orm import Session

from rpmsmith_backend.layout import DEVEL
from rpmsmith_backend.names import Project
from rpmsmith_backend.projects import action_types
from rpmsmith_backend.projects.published_repodata import RepositoryId, Rpm
from rpmsmith_backend.responses import PackageFile
from rpmsmith_backend.states import ACTIVE, State
from rpmsmith_backend.store.tables import Action, Build, Delivery, Task
from rpmsmith_backend.tasks import outbox

MAX_PACKAGE_BYTES = 60_000  # of JSON in one message
SCAN, MOVE = "scan", "move"
ACTION_CAUSES = {
    action_types.Branch.kind: "branch",
    action_types.DeleteBuild.kind: "delete",
    action_types.DeleteBuilds.kind: "delete",
    action_types.DeleteChroot.kind: "delete",
    action_types.DeleteProject.kind: "delete",
    action_types.Fork.kind: "fork",
    action_types.MoveProject.kind: MOVE,
    action_types.Promote.kind: "promote",
    action_types.Prune.kind: "prune",
    action_types.PruneRound.kind: "prune",
    action_types.Regenerate.kind: "regenerate",
    action_types.Resign.kind: "resign",
}


@dataclass(frozen=True)
class ListChange:
    repository: RepositoryId
    chroot_url: str
    cause: str
    removed: list[Rpm]
    added: list[Rpm]
    is_reset: bool = False  # `added` is the whole list
    build: Build | None = None


def find_action_cause(session: Session, project: Project) -> str | None:
    """Return the cause of the changes that the running action of `project` makes. It has at most one."""
    kind = session.scalar(select(Action.kind).filter_by(state=State.RUNNING, scope=str(project.main)))
    return ACTION_CAUSES.get(kind or "")


def select_publishing_tasks(repository: RepositoryId) -> Select[Task]:
    query = select(Task).where(Task.state.in_(ACTIVE), Task.is_committed).order_by(Task.id)
    return query.filter_by(
        scope=str(repository.project.main), chroot=repository.chroot, devel=repository.devel
    )


def enqueue_messages(session: Session, change: ListChange, delivery: Delivery) -> None:
    """Each task that is publishing gets its own messages, whichever process has noticed its packages."""
    build_changes = []
    for task in session.scalars(select_publishing_tasks(change.repository)).all():
        if task.project == change.repository.project:
            change, build_change = _extract_build_change(change, task)
            build_changes += [build_change] if build_change.removed or build_change.added else []
    if change.removed or change.added or (change.is_reset and not build_changes):
        changes = [change, *build_changes]
    else:
        changes = build_changes
    for index, each in enumerate(changes):
        _enqueue_parts(session, replace(each, is_reset=change.is_reset and not index), delivery)


def describe_package(chroot_url: str, rpm: Rpm) -> PackageFile:
    return PackageFile(
        name=rpm.name,
        epoch=rpm.epoch,
        version=rpm.version,
        release=rpm.release,
        arch=rpm.arch,
        url=chroot_url + quote(rpm.href, safe="/@:+"),
        sha256=rpm.sha256,
    )


def _extract_build_change(change: ListChange, task: Task) -> tuple[ListChange, ListChange]:
    """Return the rest of `change`, and the part with the RPMs of `task` and those that they shadow."""
    rpms, prefix = [*change.removed, *change.added], f"{task.directory_name}/"
    nevras = {rpm[1:6] for rpm in rpms if rpm.href.startswith(prefix)}
    hrefs = {rpm.href for rpm in rpms if rpm[1:6] in nevras}
    rest, own = (
        replace(
            change,
            removed=[rpm for rpm in change.removed if (rpm.href in hrefs) == is_own],
            added=[rpm for rpm in change.added if (rpm.href in hrefs) == is_own],
        )
        for is_own in (False, True)
    )
    return rest, replace(own, cause="build_failed" if task.reason else "build", build=task.build)


def _enqueue_parts(session: Session, change: ListChange, delivery: Delivery) -> None:
    repository, build, parts = change.repository, change.build, list(_split_packages(change))
    for number, packages in enumerate(parts, 1):
        counts = f"{len(packages['added'])} added, {len(packages['removed'])} removed"
        body = {
            "chroot": repository.chroot,
            "devel": repository.devel,
            "repository_url": change.chroot_url + f"{DEVEL}/" * repository.devel,
            "cause": change.cause,
            "build": build.id if build else None,
            "labels": build.labels if build else {},
            "reset": change.is_reset and number == 1,
            **packages,
            "part": number,
            "parts": len(parts),
            "what": f"{change.cause}: {counts} in {repository}",
        }
        outbox.enqueue_project_message(session, repository.project, outbox.REPOSITORY_CHANGED, body, delivery)


def _split_packages(change: ListChange) -> Iterator[dict[str, list[PackageFile]]]:
    """All removals come first, because a URL may be removed and added with another checksum."""
    part: dict[str, list[PackageFile]] = {"removed": [], "added": []}
    size = 0
    for key, rpms in (("removed", change.removed), ("added", change.added)):
        for package in (describe_package(change.chroot_url, rpm) for rpm in rpms):
            package_size = len(json.dumps(package)) + 2
            if size and size + package_size > MAX_PACKAGE_BYTES:
                yield part
                part, size = {"removed": [], "added": []}, 0
            part[key].append(package)
            size += package_size
    yield part
