"""Whether packages can be installed from a project's repositories and those of their chroot."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple

from sqlalchemy.orm import Session

from rpmsmith_backend.chroots.definition import ChrootDefinition
from rpmsmith_backend.config.installation import Installation
from rpmsmith_backend.names import Project, get_arch
from rpmsmith_backend.projects.package_checks import find_distribution
from rpmsmith_backend.responses import UninstallablePackage
from rpmsmith_backend.scheduling.routing import Router
from rpmsmith_backend.system.daemon_log import escape_control_characters
from rpmsmith_buildroot import records
from rpmsmith_buildroot.child_call import call_in_child
from rpmsmith_buildroot.dependency_names import is_host_name, is_secondary_path
from rpmsmith_buildroot.local_repository import LocalRepository, read_chunks
from rpmsmith_buildroot.metadata import Snapshot
from rpmsmith_buildroot.pool_input import create_pool_input, solve_with_filelists
from rpmsmith_worker.results import distributions
from rpmsmith_worker.results.chroot_repository import ChrootRepository

if TYPE_CHECKING:
    from rpmsmith_buildroot.closure import ClosureReport, Uninstallable

MAX_LINE_LENGTH = 500
# What Fedora's chroots call an architecture, and what rpm calls it.
RPM_ARCHES = {"i386": "i686", "armhfp": "armv7hl"}


class CheckResult(NamedTuple):
    package_count: int
    uninstallable: list[UninstallablePackage]


def find_build_distribution(session: Session, chroot: str) -> ChrootDefinition | None:
    """Return None unless the daemon fetches the chroot's metadata for its builds, unlike with mock."""
    definition = find_distribution(session, chroot)
    return definition if definition and Router(session).has_clean_roots(chroot) else None


@dataclass
class DependencyChecker:
    """Its methods raise BuildRootError or OSError if metadata cannot be read."""

    installation: Installation
    open_repository: Callable[[Project], ChrootRepository]
    project: Project
    distribution: ChrootDefinition | None  # None: the chroot's packages are unknown
    slot: str
    refreshes_metadata: bool = False
    call_solver: Callable[..., Any] = call_in_child
    report: Callable[[str], None] = lambda _: None

    def identify_distribution(self) -> str:
        """Return a string that changes with the chroot's packages, or an empty one if they are unknown."""
        return " ".join(snapshot.cache_key for snapshot in self._snapshots)

    def check_repository(self, *, devel: bool) -> CheckResult:
        """Check every package that the project's public or devel repository lists."""
        if not (subjects := self._repositories[-1].find_metadata(devel=devel)):
            return CheckResult(0, [])
        others = [each for each in self._list_metadata(devel) if each != subjects]
        return self._solve(subjects, others, self._read_known_names(self._repositories))

    def check_copies(self, copies: LocalRepository, origins: Sequence[ChrootRepository]) -> CheckResult:
        """Check the public repository as it will be with `copies`, which come from `origins`."""
        return self._solve(
            copies,
            self._list_metadata(devel=False),
            self._read_known_names([*self._repositories, *origins]),
            origins=[metadata for each in origins for metadata in each.list_metadata()],
            includes_regressions=True,
        )

    def check_build(self, packages: LocalRepository, *, devel: bool) -> list[UninstallablePackage]:
        """Check a task's packages before they are listed. The cost rarely depends on the project's size."""
        required = records.list_required_names(read_chunks(packages.primary))
        if not self.distribution:
            required = {name for name in required if not is_host_name(name)}
        if not required:
            return []
        names = self._read_known_names(self._repositories)
        if not self.distribution:
            own_names = records.list_provided_names(read_chunks(packages.primary))
            required = (required & {*names, *own_names}) | set(filter(is_secondary_path, required))
        # What installs without the project's other packages also installs with them.
        if not required or not self._solve(packages, [], required).uninstallable:
            return []
        return self._solve(packages, self._list_metadata(devel), names).uninstallable

    def find_needed(self, candidate_hrefs: set[str], *, devel: bool) -> set[str]:
        """Return the candidates for removal that the other packages of one repository need."""
        from rpmsmith_buildroot.needed_packages import find_needed  # loads libsolv

        if not (subjects := self._repositories[-1].find_metadata(devel=devel)):
            return set()
        others = [each for each in self._list_metadata(devel) if each != subjects]
        function = partial(find_needed, candidate_hrefs=candidate_hrefs)
        return self._run_solver(
            function, subjects, others, self._read_known_names(self._repositories)
        ).needed_hrefs

    @cached_property
    def _repositories(self) -> list[ChrootRepository]:
        """The clients of a side directory enable the main one too."""
        return list(map(self.open_repository, dict.fromkeys((self.project.main, self.project))))

    @cached_property
    def _snapshots(self) -> list[Snapshot]:
        if not self.distribution:
            return []
        session = distributions.open_session(self.installation, self.slot, self.report)
        load = partial(Snapshot.load, session, checked_since=time.time() if self.refreshes_metadata else None)
        with ThreadPoolExecutor(4, "metadata") as executor:
            return list(
                executor.map(load, distributions.list_repositories(self.installation, self.distribution))
            )

    def _list_metadata(self, devel: bool) -> list[LocalRepository]:
        found = (each.find_metadata(devel=flag) for each in self._repositories for flag in {False, devel})
        return [metadata for metadata in found if metadata]

    def _read_known_names(self, repositories: Sequence[ChrootRepository]) -> set[str]:
        return (
            set()
            if self.distribution
            else set().union(*(each.provided_names.read() for each in repositories))
        )

    def _solve(
        self, subjects: LocalRepository, others: list[LocalRepository], known_names: set[str], **options: Any
    ) -> CheckResult:
        from rpmsmith_buildroot.closure import find_uninstallable  # loads libsolv

        report = self._run_solver(find_uninstallable, subjects, others, known_names, **options)
        if report.provided_paths and (repository := self._repositories[-1]).exists():
            repository.provided_names.add(report.provided_paths)
        return CheckResult(report.package_count, list(map(_describe_package, sorted(report.uninstallable))))

    def _run_solver(
        self,
        function: Callable[..., ClosureReport],
        subjects: LocalRepository,
        others: list[LocalRepository],
        known_names: set[str],
        **options: Any,
    ) -> ClosureReport:
        from rpmsmith_buildroot.closure import ClosureProblem

        arch = get_arch(self._repositories[-1].chroot)
        pool_input = create_pool_input(RPM_ARCHES.get(arch, arch), self._snapshots, self._snapshots)
        problem = ClosureProblem(subjects, others, pool_input, frozenset(known_names), **options)
        solve: Callable[[], ClosureReport] = partial(self.call_solver, function, problem)
        return solve_with_filelists(self._snapshots, pool_input, solve, lambda each: each.missing_paths)


def _describe_package(package: Uninstallable) -> UninstallablePackage:
    epoch, _, version_release = package.evr.rpartition(":")
    version, _, release = version_release.rpartition("-")
    return UninstallablePackage(
        name=package.name,
        epoch=int(epoch) if epoch.isdecimal() else None,
        version=version,
        release=release,
        arch=package.arch,
        problems=[escape_control_characters(line)[:MAX_LINE_LENGTH] for line in package.problems],
    )
