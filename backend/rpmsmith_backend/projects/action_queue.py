"""Enqueues actions, and selects those that may start."""

import re
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import count

from sqlalchemy import delete, exists, or_, select
from sqlalchemy.orm import Session, aliased, defer

from rpmsmith_backend.errors import BadRequest, NotFound
from rpmsmith_backend.layout import RESERVED_NAMES
from rpmsmith_backend.names import CHROOT, Project
from rpmsmith_backend.outages import MAX_RETRY_DELAY, get_retry_delay
from rpmsmith_backend.projects.action_types import (
    ActionArguments,
    DeleteBuild,
    ExtendKeys,
    Fork,
    Promote,
    PruneRound,
    dump_arguments,
)
from rpmsmith_backend.responses import ActionInfo
from rpmsmith_backend.states import ACTIVE, FINAL, UNFINISHED, State
from rpmsmith_backend.store.database import get_database_time, get_installation, get_value, set_value
from rpmsmith_backend.store.permissions import Permissions
from rpmsmith_backend.store.tables import Action, Build, Task
from rpmsmith_backend.store.uploads import DAY
from rpmsmith_backend.tasks import lifecycle
from rpmsmith_backend.tasks.origins import POLICIES

BACKGROUND_RANK = 100  # a lower rank runs first
RETENTION_PERIOD = 7 * DAY  # of a finished action's row
MAX_COMPS_SIZE = 8 * 2**20
LAST_DAILY_RUN_KEY = "daily actions"


def validate_chroot_name(name: str) -> str:
    if not re.fullmatch(CHROOT, name):
        raise BadRequest(f"{name!r} is not the name of a chroot, such as fedora-43-x86_64")
    return name


def validate_result_directory_name(name: str) -> str:
    if not re.fullmatch(r"(?!\.)[^/\x00-\x1f\ud800-\udfff]{1,255}", name) or name in RESERVED_NAMES:
        raise BadRequest(f"{name!r} is not the name of a result directory")
    return name


def enqueue_action(
    session: Session,
    arguments: ActionArguments,
    project: Project | None,
    *,
    rank: int = 0,
    exclusive: bool = False,
    build_id: int | None = None,
) -> Action:
    """The action runs after the earlier actions of `project`, and after build `build_id` has finished.

    An `exclusive` action never runs concurrently with a task of the project.
    """
    action = Action(
        kind=arguments.kind,
        arguments=dump_arguments(arguments),
        owner=project.owner if project else "",
        scope=str(project.main) if project else arguments.kind,
        source=str(arguments.source.main) if isinstance(arguments, Fork | Promote) else None,
        rank=rank,
        exclusive=exclusive,
        build_id=build_id,
        created_at=time.time(),
    )
    session.add(action)
    session.flush()
    return action


def postpone_action(outage: str, session: Session, action: Action) -> None:
    """Queue a running action again, which frees its slot. It keeps its position in its project's queue."""
    action.state, action.worker_id, action.slot = State.PENDING, None, None
    action.outage, action.outage_count = outage, action.outage_count + 1
    action.retry_at = get_database_time(session) + get_retry_delay(action.outage_count)


def delete_build(session: Session, build: Build) -> Action:
    for task in build.tasks:
        POLICIES[task.origin].check_deletable(task)
        lifecycle.cancel_task(session, task)
    return enqueue_action(session, DeleteBuild(build.id), build.target, build_id=build.id)


def enqueue_daily_actions(session: Session) -> None:
    now, last_run_at = time.time(), get_value(session, LAST_DAILY_RUN_KEY)
    if last_run_at is not None and now - last_run_at <= DAY:
        return
    set_value(session, LAST_DAILY_RUN_KEY, now)
    is_expired = Action.state.in_(FINAL) & (Action.created_at < now - RETENTION_PERIOD)
    session.execute(delete(Action).where(is_expired, Action.frontend_id.is_(None) | Action.is_reported))
    if last_run_at is None:  # a new installation needs no maintenance
        return
    unfinished_kinds = set(session.scalars(select(Action.kind).where(Action.state.in_(UNFINISHED))))
    is_pruning_enabled = get_installation(session).config.prune.days is not None
    for arguments in (ExtendKeys(), PruneRound()) if is_pruning_enabled else (ExtendKeys(),):
        if arguments.kind not in unfinished_kinds:
            enqueue_action(session, arguments, None, rank=BACKGROUND_RANK)


def list_ready_actions(
    session: Session, limit: int, last_starts: Mapping[str, int] | None = None
) -> list[Action]:
    """Return up to `limit` actions that can start together: by rank, then round-robin among owners.

    `last_starts` maps each owner to a number that increases with each start of an action.
    """
    other, now = aliased(Action), get_database_time(session)
    projects = (Action.scope, Action.source)
    earlier = exists().where(other.state.in_(UNFINISHED), other.id < Action.id)
    query = select(
        Action.id, Action.owner, Action.rank, Action.scope, Action.source, Action.is_queued_in_source
    ).where(
        Action.state == State.PENDING,
        (Action.retry_at <= now) | (Action.retry_at > now + MAX_RETRY_DELAY),  # or the clock was set back
        ~earlier.where(other.scope.in_(projects)),
        ~earlier.where(other.source.in_(projects), other.is_queued_in_source),
        or_(~Action.exclusive, ~exists().where(Task.state.in_(ACTIVE), Task.scope == Action.scope)),
        ~exists().where(Build.id == Action.build_id, Build.state.in_(UNFINISHED)),
    )
    if not (rows := session.execute(query.order_by(Action.rank, Action.id)).all()):
        return []
    # A fork that is not queued in its source lets that project's own actions go first.
    own_scopes = {row.scope for row in rows if row.is_queued_in_source}
    positions, last_starts = defaultdict[str, Iterator[int]](count), last_starts or {}
    candidates = sorted(
        (row for row in rows if row.is_queued_in_source or row.source not in own_scopes),
        key=lambda row: (row.rank, next(positions[row.owner]), last_starts.get(row.owner, 0), row.id),
    )
    running = session.execute(select(*projects).filter_by(state=State.RUNNING))
    busy_projects, actions = {project for row in running for project in row if project}, list[Action]()
    for row in candidates:
        if len(actions) < limit and busy_projects.isdisjoint((row.scope, row.source)):
            busy_projects.update(filter(None, (row.scope, row.source)))
            actions.append(session.get_one(Action, row.id, options=[defer(Action.arguments)]))
    return actions


def get_action(session: Session, action_id: int, reader: Permissions) -> Action:
    """An action without an owner is about all projects, so only an operator can read it."""
    action = session.get(Action, action_id)
    if not action or not (
        (action.owner or reader.is_operator)
        and reader.can_read(session, action.scope)
        # The requester of a fork knows its source, and has to learn that it has failed.
        and (not action.source or reader.has_owner(action.owner) or reader.can_read(session, action.source))
    ):
        raise NotFound(f"there is no action {action_id}")
    return action


def describe_action(action: Action) -> ActionInfo:
    return ActionInfo(
        id=action.id,
        kind=action.kind,
        project=action.scope if action.owner else None,
        frontend_id=action.frontend_id,
        state=action.state,
        waiting=action.outage,
        error=action.error,
        result=action.result,
        created_at=action.created_at,
    )
