"""The status page's lists. They select tasks and not builds, since a build's chroots may differ in state."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from sqlalchemy import (
    ColumnElement,
    Select,
    Text,
    exists,
    or_,
    select,
    type_coerce,
    union_all,
)
from sqlalchemy.orm import Session, selectinload

from rpmsmith_backend.states import ACTIVE, State
from rpmsmith_backend.store.permissions import Permissions
from rpmsmith_backend.store.search import match_substring
from rpmsmith_backend.store.tables import Build, Task

# Expressions, so that SQLite, which has no statistics, does not choose these columns' indexes.
IS_LISTED_TASK = Task.build_id + 0 >= 0
STATE_TEXT = type_coerce(Task.state, Text).concat("")
MAX_MATCH_COUNT = 1000
MAX_TASK_COUNT = 100  # on a page, since a build may have dozens of chroots


@dataclass(frozen=True)
class TaskFilter:
    search: str = ""  # a part of the package's or the project's name
    project: str = ""
    state: State | None = None

    @property
    def states(self) -> Sequence[State]:
        """Empty for any state. The front page counts a starting task as running."""
        return ACTIVE if self.state is State.RUNNING else [self.state] if self.state else []


class TaskPage(NamedTuple):
    tasks: list[Task]
    older: int | None  # the `before` of the next page
    newer: int | None  # the `after` of the previous page


def list_running(session: Session, reader: Permissions, limit: int) -> list[Task]:
    return list(
        session.scalars(_select_tasks(reader).where(Task.state.in_(ACTIVE)).order_by(Task.id).limit(limit))
    )


def list_waiting(session: Session, reader: Permissions, next_ids: list[int], limit: int) -> list[Task]:
    """Return the tasks of `next_ids` that are still pending, in that order, and then the oldest others."""
    is_pending = STATE_TEXT.in_([State.PENDING.value])
    found = {
        task.id: task
        for task in session.scalars(_select_tasks(reader).where(Task.id.in_(next_ids), is_pending))
    }
    tasks = [found[each] for each in next_ids if each in found][:limit]
    others = _select_tasks(reader).where(Task.state == State.PENDING, Task.id.not_in(found)).order_by(Task.id)
    return [*tasks, *session.scalars(others.limit(limit - len(tasks)))]


def list_finished(session: Session, reader: Permissions, limit: int) -> list[Task]:
    """The latest end is first."""
    query = _select_tasks(reader).where(Task.ended_at.is_not(None))
    return list(session.scalars(query.order_by(Task.ended_at.desc()).limit(limit)))


def list_page(
    session: Session,
    reader: Permissions,
    task_filter: TaskFilter,
    limit: int,
    *,
    before: int | None = None,
    after: int | None = None,
) -> TaskPage:
    """Return the matching tasks of up to `limit` builds, newest first. A build's failed tasks come first."""
    state_conditions = (
        [STATE_TEXT.in_([each.value for each in task_filter.states])] if task_filter.state else []
    )
    conditions = [reader.filter_readable(Build.scope)]
    if task_filter.project:
        conditions.append(Build.project == task_filter.project)
    matching_ids = None
    if task_filter.search:
        matches = [match_substring(column, task_filter.search) for column in (Build.package, Build.project)]
        matching_ids = None if task_filter.project else _find_few_builds(session, matches)
        conditions.append(or_(*matches) if matching_ids is None else Build.id.in_(matching_ids))
    query, build_id = select(Build.id), Build.id
    if state_conditions and not task_filter.project and matching_ids is None:
        query, build_id = select(Task.build_id).distinct().join(Build).where(*state_conditions), Task.build_id
    elif state_conditions:
        query = query.where(exists().where(Task.build_id == Build.id, *state_conditions))
    query = query.where(*conditions).limit(limit + 1)
    if after is None:
        query = query.where(build_id >= 0, *([] if before is None else [build_id < before]))
        found_ids = session.scalars(query.order_by(build_id.desc())).all()
    else:
        found_ids = session.scalars(query.where(build_id > after).order_by(build_id)).all()
    if not (ids := _limit_task_count(session, found_ids[:limit], state_conditions)):
        return TaskPage([], None, None)
    has_more = len(found_ids) > len(ids)
    has_older, has_newer = (has_more, before is not None) if after is None else (True, has_more)
    tasks = session.scalars(_select_tasks(reader).where(Task.build_id.in_(ids), *state_conditions))
    return TaskPage(
        sorted(tasks, key=lambda task: (-task.build_id, task.state is not State.FAILED, task.id)),
        min(ids) if has_older else None,
        max(ids) if has_newer else None,
    )


def _limit_task_count(
    session: Session, build_ids: Sequence[int], conditions: Sequence[ColumnElement[bool]]
) -> Sequence[int]:
    """Return the first of `build_ids`, and those that follow it within MAX_TASK_COUNT tasks."""
    counts = Counter(session.scalars(select(Task.build_id).where(Task.build_id.in_(build_ids), *conditions)))
    totals = list(accumulate(counts[each] for each in build_ids))
    return build_ids[: max(1, bisect_right(totals, MAX_TASK_COUNT))]


def _find_few_builds(session: Session, matches: Sequence[ColumnElement[bool]]) -> Sequence[int] | None:
    """Return the ids that satisfy any of `matches`, or None if a scan of the table would soon fill a page.

    Each match scans only its column's index, which is a small fraction of the table's size.
    """
    query = union_all(*(select(Build.id).where(match) for match in matches))
    ids = session.scalars(query.limit(MAX_MATCH_COUNT + 1)).all()
    return ids if len(ids) <= MAX_MATCH_COUNT else None


def _select_tasks(reader: Permissions) -> Select[Task]:
    query = select(Task).options(selectinload(Task.build).selectinload(Build.label_rows))
    return query.where(IS_LISTED_TASK, reader.filter_readable(Task.scope))
