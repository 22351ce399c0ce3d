"""Parses a Copr frontend's action into the arguments of one or more local actions."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from pydantic import BaseModel, TypeAdapter, ValidationError

from rpmsmith_backend.copr.frontend import FrontendClient
from rpmsmith_backend.copr.storages import parse_storage
from rpmsmith_backend.errors import BadRequest
from rpmsmith_backend.names import SOURCE_BUILDS, Project
from rpmsmith_backend.projects import action_types
from rpmsmith_backend.projects.action_queue import (
    MAX_COMPS_SIZE,
    validate_chroot_name,
    validate_result_directory_name,
)
from rpmsmith_backend.store.tables import Storage
from rpmsmith_backend.validation import format_validation_error

DEVEL_MODE_TOGGLED = 3  # a createrepo action's reason

DirectoriesByChroot = dict[str, list[str | None]]  # None is a build that never started


@dataclass(frozen=True)
class ActionRequest:
    project: Project
    arguments: action_types.ActionArguments
    storage: Storage | None = None


class ActionRecord(BaseModel):
    action_type: int
    object_type: str | None = None
    object_id: int | None = None
    old_value: str | None = None
    new_value: str | None = None
    data: str | None = None


class OwnerPayload(BaseModel):
    ownername: str

    def parse_directory(self, dirname: str) -> Project:
        return Project.parse(f"{self.ownername}/{dirname}")


class ProjectPayload(OwnerPayload):
    projectname: str
    appstream: bool = False

    @property
    def project(self) -> Project:
        if (project := self.parse_directory(self.projectname)).suffix:
            raise BadRequest(f"projectname names the side directory {project}, not a project")
        return project

    def parse_project_directory(self, dirname: str) -> Project:
        if (directory := self.parse_directory(dirname)).main != self.project:
            raise BadRequest(f"{directory} is not a directory of {self.project}")
        return directory


class CreaterepoPayload(ProjectPayload):
    project_dirnames: list[str]
    chroots: list[str]
    devel: bool = False
    reason: int | None = None


class DeleteProjectPayload(OwnerPayload):
    project_dirnames: list[str | None]


class DeleteChrootPayload(ProjectPayload):
    chrootname: str


class DeleteBuildPayload(ProjectPayload):
    project_dirname: str
    chroot_builddirs: DirectoriesByChroot


class DeleteBuildsPayload(ProjectPayload):
    project_dirnames: dict[str, DirectoriesByChroot]
    build_ids: list[int] = []


class CompsPayload(ProjectPayload):
    chroot: str
    comps_present: bool
    url_path: str = ""


class BranchPayload(ProjectPayload):
    copr_dir: str | None = None
    rawhide_chroot: str
    dest_chroot: str
    builds: list[str | None]


class ForkPayload(BaseModel):
    builds_map: dict[str, dict[str, str | None]]


def parse_action(response: Any, frontend: FrontendClient) -> list[ActionRequest]:
    """Return one request per project that the action changes. Raise BadRequest if it is not supported."""
    try:
        record = ActionRecord.model_validate(response)
        parser = _DELETE_PARSERS.get(record.object_type) if record.action_type == 0 else None
        if not (parser := parser or _PARSERS.get(record.action_type)):
            raise BadRequest(f"unknown action: type {record.action_type}, on {record.object_type!r}")
        data = json.loads(record.data or "null")
        storage = parse_storage(data.get("storage")) if isinstance(data, dict) else None
        return [replace(request, storage=storage) for request in parser(record, data, frontend)]
    except ValidationError as error:
        raise BadRequest(f"invalid action: {format_validation_error(error, root='data')}") from None
    except ValueError, RecursionError:
        raise BadRequest("invalid action: its data is not JSON") from None


def _parse_createrepo(_: ActionRecord, data: Any, __: FrontendClient) -> list[ActionRequest]:
    payload = CreaterepoPayload.model_validate(data)
    arguments = action_types.Regenerate(
        directories=[payload.parse_project_directory(name) for name in payload.project_dirnames],
        chroots=[validate_chroot_name(name) for name in payload.chroots],
        devel=payload.devel,
        ends_devel_mode=not payload.devel and payload.reason == DEVEL_MODE_TOGGLED,
        appstream=payload.appstream,
    )
    return [ActionRequest(payload.project, arguments)]


def _parse_create_key(_: ActionRecord, data: Any, __: FrontendClient) -> list[ActionRequest]:
    project = ProjectPayload.model_validate(data).project
    return [ActionRequest(project, action_types.CreateKey(project))]


def _parse_comps(_: ActionRecord, data: Any, frontend: FrontendClient) -> list[ActionRequest]:
    payload, content = CompsPayload.model_validate(data), None
    project, chroot = payload.project, validate_chroot_name(payload.chroot)
    if payload.comps_present:
        if not payload.url_path.startswith("/") or not all("!" <= char <= "~" for char in payload.url_path):
            raise BadRequest(f"url_path {payload.url_path!r} is not a path on the frontend")
        if len(content := frontend.download(payload.url_path)) > MAX_COMPS_SIZE:
            raise BadRequest(f"comps.xml is larger than {MAX_COMPS_SIZE} bytes")
    return [ActionRequest(project, action_types.SetComps(project, chroot, content))]


def _parse_branch(_: ActionRecord, data: Any, __: FrontendClient) -> list[ActionRequest]:
    payload = BranchPayload.model_validate(data)
    arguments = action_types.Branch(
        project=payload.parse_project_directory(payload.copr_dir or payload.projectname),
        source=validate_chroot_name(payload.rawhide_chroot),
        destination=validate_chroot_name(payload.dest_chroot),
        directory_names=_validate_directory_names(payload.builds),
        appstream=payload.appstream,
    )
    return [ActionRequest(payload.project, arguments)]


def _parse_fork(record: ActionRecord, data: Any, _: FrontendClient) -> list[ActionRequest]:
    source, destination = Project.parse(record.old_value or ""), Project.parse(record.new_value or "")
    directory_names = {
        _validate_chroot_directory(chroot): {
            validate_result_directory_name(original): validate_result_directory_name(copy)
            for original, copy in names.items()
            if original and copy
        }
        for chroot, names in ForkPayload.model_validate(data).builds_map.items()
    }
    return [ActionRequest(destination, action_types.Fork(source, destination, directory_names))]


def _parse_delete_project(_: ActionRecord, data: Any, __: FrontendClient) -> list[ActionRequest]:
    payload = DeleteProjectPayload.model_validate(data)
    return _create_directory_deletions(
        payload.parse_directory(name) for name in payload.project_dirnames if name
    )


def _parse_remove_dirs(_: ActionRecord, data: Any, __: FrontendClient) -> list[ActionRequest]:
    directories = [Project.parse(name) for name in TypeAdapter(list[str]).validate_python(data)]
    for directory in directories:
        if not directory.suffix.startswith(":pr:"):
            raise BadRequest(f"{directory} is not the directory of a pull request")
    return _create_directory_deletions(directories)


def _create_directory_deletions(directories: Iterable[Project]) -> list[ActionRequest]:
    by_project = defaultdict[Project, list[Project]](list)
    for directory in directories:
        by_project[directory.main].append(directory)
    return [
        ActionRequest(project, action_types.DeleteProject(group)) for project, group in by_project.items()
    ]


def _parse_delete_chroot(_: ActionRecord, data: Any, __: FrontendClient) -> list[ActionRequest]:
    payload = DeleteChrootPayload.model_validate(data)
    arguments = action_types.DeleteChroot(payload.project, validate_chroot_name(payload.chrootname))
    return [ActionRequest(payload.project, arguments)]


def _parse_delete_build(record: ActionRecord, data: Any, _: FrontendClient) -> list[ActionRequest]:
    payload = DeleteBuildPayload.model_validate(data)
    build_ids = [record.object_id] if record.object_id else []
    return _create_build_deletion(payload, {payload.project_dirname: payload.chroot_builddirs}, build_ids)


def _parse_delete_builds(_: ActionRecord, data: Any, __: FrontendClient) -> list[ActionRequest]:
    payload = DeleteBuildsPayload.model_validate(data)
    return _create_build_deletion(payload, payload.project_dirnames, payload.build_ids)


def _create_build_deletion(
    payload: ProjectPayload, directories: dict[str, DirectoriesByChroot], build_ids: list[int]
) -> list[ActionRequest]:
    arguments = action_types.DeleteBuilds(
        directory_names={
            payload.parse_project_directory(dirname): {
                _validate_chroot_directory(chroot): _validate_directory_names(names)
                for chroot, names in chroots.items()
            }
            for dirname, chroots in directories.items()
        },
        build_ids=[build_id for build_id in build_ids if 0 < build_id < 2**62],
        appstream=payload.appstream,
    )
    return [ActionRequest(payload.project, arguments)]


def _validate_directory_names(names: list[str | None]) -> list[str]:
    return [validate_result_directory_name(name) for name in names if name]


def _validate_chroot_directory(name: str) -> str:
    return name if name == SOURCE_BUILDS else validate_chroot_name(name)


Parser = Callable[[ActionRecord, Any, FrontendClient], list[ActionRequest]]

_PARSERS: dict[int, Parser] = {  # by action_type
    3: _parse_createrepo,
    4: _parse_comps,
    5: _parse_create_key,
    6: _parse_branch,
    7: _parse_fork,
    11: _parse_remove_dirs,
}
_DELETE_PARSERS: dict[str | None, Parser] = {  # by object_type, for action_type 0
    "copr": _parse_delete_project,
    "chroot": _parse_delete_chroot,
    "build": _parse_delete_build,
    "builds": _parse_delete_builds,
}
