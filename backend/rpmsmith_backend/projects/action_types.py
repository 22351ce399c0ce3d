"""The arguments of each kind of action.

`Action.kind` and the keys of `Action.arguments` are stored, so a renamed field keeps its old key as an alias.
"""

from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, ClassVar

from pydantic import Base64Bytes, Field, PlainSerializer, PlainValidator, TypeAdapter

from rpmsmith_backend.errors import BadRequest
from rpmsmith_backend.names import Project
from rpmsmith_backend.request import PublishRequest

ProjectName = Annotated[Project, PlainValidator(Project.parse), PlainSerializer(str, return_type=str)]


class ActionArguments:
    kind: ClassVar[str]


@dataclass(frozen=True)
class Branch(ActionArguments):
    """Copy builds from chroot `source` to `destination`. With `directory_names=None`, all public builds."""

    kind = "branch"
    project: ProjectName
    source: str
    destination: str
    directory_names: Annotated[list[str] | None, Field(alias="builds")] = None
    appstream: bool = False


@dataclass(frozen=True)
class CheckProject(ActionArguments):
    """Update the outdated checks of `chroot`, or of every chroot. With `refresh`, the current ones too."""

    kind = "check_project"
    project: ProjectName
    chroot: str | None
    devel: bool
    refresh: bool = False


@dataclass(frozen=True)
class CreateKey(ActionArguments):
    kind = "create_key"
    project: ProjectName


@dataclass(frozen=True)
class DeleteBuild(ActionArguments):
    """Delete a native build."""

    kind = "delete_build"
    build_id: Annotated[int, Field(alias="build")]


@dataclass(frozen=True)
class DeleteBuilds(ActionArguments):
    """Delete a Copr frontend's builds. `directory_names` is keyed by project directory, then by chroot."""

    kind = "delete_builds"
    directory_names: Annotated[dict[ProjectName, dict[str, list[str]]], Field(alias="folders")]
    build_ids: Annotated[list[int], Field(alias="builds")]
    appstream: bool = False


@dataclass(frozen=True)
class DeleteChroot(ActionArguments):
    kind = "delete_chroot"
    project: ProjectName
    chroot: str


@dataclass(frozen=True)
class DeleteProject(ActionArguments):
    """Delete `directories` of the project in `Action.scope`. With None, the whole project."""

    kind = "delete_project"
    directories: Annotated[list[ProjectName] | None, Field(alias="folders")]


@dataclass(frozen=True)
class DeletePruned(ActionArguments):
    """Delete the pruned RPMs whose grace period is over."""

    kind = "delete_pruned"
    project: ProjectName


@dataclass(frozen=True)
class ExtendKeys(ActionArguments):
    kind = "extend_keys"


@dataclass(frozen=True)
class Fork(ActionArguments):
    """`directory_names` maps, per chroot, each result directory to its copy. With None, all public builds."""

    kind = "fork"
    source: ProjectName
    destination: ProjectName
    directory_names: Annotated[dict[str, dict[str, str]] | None, Field(alias="builds")] = None


@dataclass(frozen=True)
class MoveProject(ActionArguments):
    """Move the project's files to the tree that `ProjectRow.is_private` selects."""

    kind = "move_project"
    project: ProjectName


@dataclass(frozen=True)
class Promote(ActionArguments):
    """Copy builds to `destination`. `source` is that of `Action.source`, and each build has its own."""

    kind = "promote"
    source: ProjectName
    destination: ProjectName
    build_ids: list[int]
    force: bool
    may_publish: bool  # the builds of a private project may go into a public one
    token_name: str | None
    owners: list[str] | None  # as the requester's `Permissions.owners`


@dataclass(frozen=True)
class Prune(ActionArguments):
    kind = "prune"
    project: ProjectName
    days: float
    dry_run: bool
    finalized: bool = False  # also a frontend's chroots that have had their final pruning


@dataclass(frozen=True)
class PruneRound(ActionArguments):
    """One step of the daily pruning, which enqueues later steps. The first has no `project`.

    `chroots` are the frontend's chroots that may be pruned, and `retired` those that are pruned a last time.
    """

    kind = "prune_round"
    project: ProjectName | None = None
    chroots: list[str] | None = None
    retired: list[str] | None = None


@dataclass(frozen=True)
class Refetch(ActionArguments):
    """Fetch an action that the frontend no longer lists, and queue it again."""

    kind = "refetch"
    frontend_id: int


@dataclass(frozen=True)
class Publish(ActionArguments):
    """`is_local` says that the request came over the private socket."""

    kind = "publish"
    project: ProjectName
    request: PublishRequest
    is_local: bool


@dataclass(frozen=True)
class Regenerate(ActionArguments):
    """Index `chroots` of each of `directories` again. With `chroots=None`, the existing chroots.

    With `keep_packages`, the same packages stay listed, and only their URLs are updated.
    """

    kind = "regenerate"
    directories: Annotated[list[ProjectName], Field(alias="folders")]
    chroots: list[str] | None
    devel: bool
    appstream: bool
    keep_packages: bool = False
    ends_devel_mode: bool = False


@dataclass(frozen=True)
class Resign(ActionArguments):
    """With `is_resumed`, it continues a key change, and skips the RPMs that have the key's signature."""

    kind = "resign"
    project: ProjectName
    rotate: bool
    is_resumed: bool = False


@dataclass(frozen=True)
class SetComps(ActionArguments):
    """`content=None` removes the package groups."""

    kind = "set_comps"
    project: ProjectName
    chroot: str
    content: Base64Bytes | None


@dataclass(frozen=True)
class SyncDestination(ActionArguments):
    """Update an automatic destination, and delete its expired files."""

    kind = "sync_destination"
    destination: str


@dataclass(frozen=True)
class ActionGroup(ActionArguments):
    """A frontend's action that maps to no row or to several. It never runs; its result lists their ids."""

    kind = "whole"


def dump_arguments(arguments: ActionArguments) -> dict[str, Any]:
    stored: dict[str, Any] = _get_adapter(arguments.kind).dump_python(arguments, mode="json", by_alias=True)
    return stored


def load_arguments(kind: str, stored: dict[str, Any]) -> ActionArguments:
    return _get_adapter(kind).validate_python(stored)


@cache
def _get_adapter(kind: str) -> TypeAdapter[ActionArguments]:
    for arguments_type in ActionArguments.__subclasses__():
        if arguments_type.kind == kind:
            return TypeAdapter(arguments_type)
    raise BadRequest(f"unknown action kind {kind!r}")
