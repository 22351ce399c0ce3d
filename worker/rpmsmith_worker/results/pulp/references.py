"""Which build each unit of a repository belongs to, and which unit is listed under each file name.

A unit's label cannot say this, because builds with equal files share one unit. SQL therefore has a row for
each RPM of each published build, listed or not. For a unit without a row, its label applies.
"""

from collections.abc import Collection, Iterable
from itertools import batched
from typing import Any, NamedTuple

from sqlalchemy import delete, insert, select, tuple_
from sqlalchemy.orm import InstrumentedAttribute, Session

from rpmsmith_backend.store.database import Database
from rpmsmith_backend.store.tables import PulpPackage
from rpmsmith_worker.results.pulp.packages import Unit

BATCH_SIZE = 400  # rows per statement


class Reference(NamedTuple):
    build_id: int
    file_name: str
    prn: str

    @classmethod
    def create(cls, build_id: int, unit: Unit) -> Reference:
        return cls(build_id, unit.file_name, unit.prn)


class UnitChanges(NamedTuple):
    added: set[str]  # PRNs
    removed: set[str]


def plan_changes(listed: Iterable[Unit], references: Iterable[Reference]) -> UnitChanges:
    """Return how to replace `listed` by the newest build's unit of each file name in `references`.

    Of two references of one build, the later wins. Pulp is left no choice, since it would prefer a higher
    epoch, or the unit that was added last.
    """
    newest_last = sorted(references, key=lambda reference: reference.build_id)
    expected = set({reference.file_name: reference.prn for reference in newest_last}.values())
    current = {unit.prn for unit in listed}
    return UnitChanges(expected - current, current - expected)


class ReferenceTable:
    """The rows of the repository `name`."""

    def __init__(self, database: Database, name: str) -> None:
        self._database, self._name = database, name

    def find_by_builds(self, build_ids: Iterable[int]) -> list[Reference]:
        return self._find(PulpPackage.build_id, build_ids)

    def find_by_file_names(self, file_names: Iterable[str]) -> list[Reference]:
        return self._find(PulpPackage.file_name, file_names)

    def resolve_units(self, units: Collection[Unit]) -> dict[Reference, Unit]:
        """Return the references to `units`: each one's rows, or else its label."""
        by_prn = {unit.prn: unit for unit in units}
        stored = self.find_by_file_names(unit.file_name for unit in units)
        references = {reference: by_prn[reference.prn] for reference in stored if reference.prn in by_prn}
        unstored = by_prn.keys() - {reference.prn for reference in references}
        return references | {
            Reference.create(unit.label_build_id, unit): unit for unit in units if unit.prn in unstored
        }

    def store(self, references: Iterable[Reference]) -> None:
        """A reference replaces an earlier one with its build and its file name."""
        latest = list({reference[:2]: reference for reference in references}.values())

        def replace_rows(session: Session) -> None:
            self._delete_rows(session, latest)
            rows = [{"repository": self._name, **reference._asdict()} for reference in latest]
            session.connection().execute(insert(PulpPackage), rows)

        if latest:
            self._database.write_with_retry(replace_rows)

    def delete(self, references: Collection[Reference]) -> None:
        if references:
            self._database.write_with_retry(lambda session: self._delete_rows(session, references))

    def list_all(self) -> list[Reference]:
        return self._select()

    def _delete_rows(self, session: Session, references: Collection[Reference]) -> None:
        for keys in batched((reference[:2] for reference in references), BATCH_SIZE, strict=False):
            is_selected = tuple_(PulpPackage.build_id, PulpPackage.file_name).in_(keys)
            session.execute(delete(PulpPackage).filter_by(repository=self._name).where(is_selected))

    def _find(self, column: InstrumentedAttribute[Any], values: Iterable[object]) -> list[Reference]:
        batches = batched(set(values), BATCH_SIZE, strict=False)
        return [reference for batch in batches for reference in self._select(column.in_(batch))]

    def _select(self, *conditions: Any) -> list[Reference]:
        query = select(PulpPackage.build_id, PulpPackage.file_name, PulpPackage.prn)
        query = query.filter_by(repository=self._name).where(*conditions)
        return self._database.read_with_retry(lambda session: [*map(Reference._make, session.execute(query))])


def delete_references(database: Database, name: str, *, is_prefix: bool) -> None:
    """Delete the rows of the repository `name`, or of every repository whose name starts with it."""
    column = PulpPackage.repository
    # A range, because SQLite's LIKE ignores case and uses no index.
    condition = column.between(name, f"{name}\U0010ffff") if is_prefix else column == name
    database.write_with_retry(lambda session: session.execute(delete(PulpPackage).where(condition)))
