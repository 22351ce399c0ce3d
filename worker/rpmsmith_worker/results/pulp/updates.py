"""Turns the additions and removals of builds into one new repository version."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import filterfalse
from pathlib import Path

from rpmsmith_backend.layout import list_subdirectories, parse_result_directory_name
from rpmsmith_worker.results.chroot_repository import VerifyClaim
from rpmsmith_worker.results.pulp import packages
from rpmsmith_worker.results.pulp.client import PulpClient
from rpmsmith_worker.results.pulp.distributions import ChrootObjects, ServedPublication
from rpmsmith_worker.results.pulp.packages import Unit
from rpmsmith_worker.results.pulp.references import Reference, ReferenceTable, plan_changes

UNITS_PER_REQUEST = 200  # listing this many units takes about as long as the query for one build

type References = dict[Reference, Unit]


@dataclass
class Update:
    verify_claim: VerifyClaim
    added: References = field(default_factory=dict)  # to the latest version
    pinned: References = field(default_factory=dict)  # added to the pinned version, if there is one
    removed: Collection[str] = ()  # result directories and hrefs, from both versions
    devel: bool = False  # it needs the devel distribution
    served: list[ServedPublication] = field(default_factory=list)  # the outcome


class ChrootUpdater:
    """The caller holds the chroot's lock."""

    def __init__(self, client: PulpClient, objects: ChrootObjects, table: ReferenceTable, path: Path) -> None:
        self._client, self.objects, self._table, self._path = client, objects, table, path

    def find_references(self, version: str, build_ids: Collection[int] | None) -> References:
        """Return the references of `build_ids`, or with None of all builds, that `version` lists."""
        if build_ids is None or (
            len(build_ids) > 2
            and packages.count_units(self._client, version) < len(build_ids) * UNITS_PER_REQUEST
        ):
            units = set(packages.list_units(self._client, repository_version=version))
        else:
            find_labeled = partial(packages.find_labeled_units, self._client, version)
            units = {unit for build_id in build_ids for unit in find_labeled(build_id)}
            prns = {each.prn for each in self._table.find_by_builds(build_ids)} - {unit.prn for unit in units}
            units.update(packages.find_units(self._client, "prn", prns, repository_version=version))
        references = self._table.resolve_units(units).items()
        return {each: unit for each, unit in references if build_ids is None or each.build_id in build_ids}

    def apply(self, updates: Sequence[Update]) -> None:
        """A row is written before its unit is listed, and deleted after it is unlisted."""
        objects, removal = self.objects, Removal([path for update in updates for path in update.removed])
        if objects.exists or not all(update.removed for update in updates):
            objects.create(devel=any(update.devel for update in updates))
            added = {key: unit for update in updates for key, unit in update.added.items()}
            pinned = {key: unit for update in updates for key, unit in update.pinned.items()}
            listed, references = self._select_references(objects.latest_version, added, removal)
            self._table.store(references)  # also copr-backend's, which may be about to be shadowed
            shadowed = self._find_shadowed(listed, references, removal)
            objects.modify_latest(*plan_changes(listed, [*shadowed, *references]))
            if version := objects.pinned_version:
                # Nothing is restored here, because a shadowed build may not have been released.
                listed, references = self._select_references(version, pinned, removal)
                self._table.store(pinned.keys() - added.keys())
                objects.modify_pinned(*plan_changes(listed, references))
            served = objects.publish()
            for update in updates:
                update.served = served
        self._table.delete(list(filter(removal.includes, self._table.find_by_builds(removal.build_ids))))

    def _select_references(
        self, version: str, added: References, removal: Removal
    ) -> tuple[set[Unit], list[Reference]]:
        """Return the affected units of `version`, and the references that remain for their file names."""
        listed = packages.find_conflicting_units(self._client, version, added.values())
        removed = self.find_references(version, removal.build_ids)
        listed.update(unit for reference, unit in removed.items() if removal.includes(reference))
        references = [*self._table.resolve_units(listed), *added]
        return listed, [reference for reference in references if not removal.includes(reference)]

    def _find_shadowed(
        self, listed: set[Unit], references: list[Reference], removal: Removal
    ) -> list[Reference]:
        """Return the references that can replace a removed unit. Pulp may have deleted theirs as orphans."""
        file_names = {unit.file_name for unit in listed} - {reference.file_name for reference in references}
        if not (stored := [*filterfalse(removal.includes, self._table.find_by_file_names(file_names))]):
            return []
        # copr-backend may have deleted a build since its rows were written.
        build_ids = {parse_result_directory_name(name)[0] for name in list_subdirectories(self._path)}
        prns = {unit.prn for unit in packages.find_units(self._client, "prn", (each.prn for each in stored))}
        return [each for each in stored if each.build_id in build_ids and each.prn in prns]


class Removal:
    def __init__(self, paths: Collection[str]) -> None:
        parts = (path.partition("/") for path in paths)
        self._keys = {(parse_result_directory_name(name)[0], file_name) for name, _, file_name in parts}
        self._keys.discard((0, ""))  # a directory that is no build's does not own the unlabeled units
        self.build_ids = {build_id for build_id, _ in self._keys}

    def includes(self, reference: Reference) -> bool:
        return not self._keys.isdisjoint(((reference.build_id, ""), reference[:2]))
