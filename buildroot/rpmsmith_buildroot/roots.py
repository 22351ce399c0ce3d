"""The library's entry point: from a definition and dependencies to a root."""

import re
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from rpmsmith_buildroot.definition import Dependencies, Package, Repository, RootDefinition, compute_key
from rpmsmith_buildroot.errors import InstallError, OutdatedMetadataError, UnresolvableError
from rpmsmith_buildroot.layers import Layer, ensure_layers, list_transaction_files
from rpmsmith_buildroot.metadata import Snapshot
from rpmsmith_buildroot.packages import fetch_packages
from rpmsmith_buildroot.resolution import Resolver
from rpmsmith_buildroot.session import Session

type CheckPackages = Callable[[list[Package]], None]


@dataclass(frozen=True)
class Root:
    layers: list[Layer]
    """The shared layers, the top one first. They hold only packages of trusted repositories."""
    private_files: dict[str, str | Path]
    """If not empty, the input of `root.sh install` for a top layer, which the caller creates itself."""
    packages: list[tuple[Package, str]]
    """Every package of the root, with its repository's name."""

    @property
    def key(self) -> str:
        """Equal for equal roots."""
        return compute_key([layer.manifest["id"] for layer in self.layers], self.packages)


class RootFactory:
    def __init__(self, session: Session, definition: RootDefinition) -> None:
        self._session, self._definition = session, definition
        self._created_at = time.time()
        self._snapshots: list[Snapshot] = []

    def prepare_root(
        self, dependencies: Dependencies, check_packages: CheckPackages = lambda _: None
    ) -> Root:
        """Return a root with the base and `dependencies`, and nothing else.

        `check_packages` gets the root's packages before any is downloaded, and may raise.

        If cached metadata lacks a package or lists a deleted one, the metadata is fetched again once.
        """
        self._snapshots = self._snapshots or self._load_snapshots(None)
        started_at = time.time()
        try:
            return self._prepare_root(dependencies, check_packages)
        except (OutdatedMetadataError, UnresolvableError) as error:
            previous_keys = [snapshot.cache_key for snapshot in self._snapshots]
            self._snapshots = self._load_snapshots(
                self._created_at if isinstance(error, UnresolvableError) else started_at
            )
            if previous_keys == [snapshot.cache_key for snapshot in self._snapshots]:
                offline = [each.repository.name for each in self._snapshots if each.is_offline]
                if offline and isinstance(error, UnresolvableError):
                    note = (
                        f"the metadata of {', '.join(offline)} may be outdated, since no mirror provided it"
                    )
                    raise type(error)([*error.problems, note]) from None
                raise
        return self._prepare_root(dependencies, check_packages)

    def reload_repository(self, repository: Repository) -> None:
        """Let the next roots see the current content of a local repository."""
        self._snapshots = [
            Snapshot.load(self._session, repository) if each.repository == repository else each
            for each in self._snapshots
        ]

    def _load_snapshots(self, checked_since: float | None) -> list[Snapshot]:
        definition = self._definition
        repositories = (
            *definition.repositories,
            *definition.extra_repositories,
            *definition.local_repositories,
        )
        with ThreadPoolExecutor(4, "metadata") as executor:
            load = partial(Snapshot.load, self._session, checked_since=checked_since)
            return list(executor.map(load, dict.fromkeys(repositories)))

    def _prepare_root(self, dependencies: Dependencies, check_packages: CheckPackages) -> Root:
        plan = Resolver(self._session, self._definition, self._snapshots).resolve(dependencies)
        check_packages(plan.packages)
        fetch = partial(fetch_packages, self._session, self._snapshots)
        layers = ensure_layers(self._session, None, plan.base, fetch)
        if any(plan.shared):
            try:
                layers = ensure_layers(self._session, layers[0], plan.shared, fetch)
            except InstallError as error:
                if conflicts := re.findall(r"file .* conflicts (?:with|between) .*", str(error)):
                    raise UnresolvableError(conflicts) from None
                raise
        private_files = (
            list_transaction_files(plan.private, fetch(plan.private.install)) if any(plan.private) else {}
        )
        names = {snapshot.repository.cache_key: snapshot.repository.name for snapshot in self._snapshots}
        packages = sorted(plan.packages, key=lambda package: package.nevra)
        return Root(layers, private_files, [(package, names[package.repository_key]) for package in packages])
