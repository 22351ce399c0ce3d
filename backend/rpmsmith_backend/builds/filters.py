"""Turns the filters of a listing into a query that reads one index, in the order of the build ids."""

from collections.abc import Sequence
from dataclasses import dataclass

from sqlalchemy import Select, func, select
from sqlalchemy.orm import Session, aliased

from rpmsmith_backend.states import State
from rpmsmith_backend.store.tables import Build, Label

MAX_COUNTED_ROWS = 1000


@dataclass(frozen=True)
class BuildFilter:
    project: str | None = None
    state: State | None = None
    owner: str | None = None
    package: str | None = None
    labels: Sequence[str] = ()  # each KEY=VALUE


def select_builds(session: Session, build_filter: BuildFilter, before: int | None) -> Select[Build]:
    """Newest first. SQLite has no statistics, so the query leaves it only the most selective index."""

    def count_builds(label: tuple[str, str]) -> int:
        rows = select(Label.build_id).filter_by(key=label[0], value=label[1]).limit(MAX_COUNTED_ROWS)
        return session.scalar(select(func.count()).select_from(rows.subquery())) or 0

    labels = sorted((label.partition("=")[::2] for label in build_filter.labels), key=count_builds)
    query, build_id, has_index = select(Build), Build.id, False
    if labels and not (build_filter.project or build_filter.package or build_filter.owner):
        (key, value), index = labels.pop(0), aliased(Label)
        query = query.join(index, index.build_id == Build.id).where(index.key == key, index.value == value)
        build_id, has_index = index.build_id, True
    for column in (Build.project, Build.package, Build.owner, Build.state):
        if expected := getattr(build_filter, column.key):
            query, has_index = query.where((column.concat("") if has_index else column) == expected), True
    for key, value in labels:
        query = query.where(Build.label_rows.any(key=key, value=value))
    query = query.where(build_id >= 0)  # as IS_LISTED, on the column of the index that is read
    return (query if before is None else query.where(build_id < before)).order_by(build_id.desc())
