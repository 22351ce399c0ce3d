"""Decides with libsolv whether each package of a repository can be installed, on its own and from nothing.

libsolv holds the GIL and parses untrusted XML in C, so this module is used in a child process.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import batched, zip_longest
from tempfile import TemporaryFile
from typing import Any, NamedTuple

import solv

from rpmsmith_buildroot import package_pool, records
from rpmsmith_buildroot.dependency_names import is_host_name, is_secondary_path, list_names, split_conjunction
from rpmsmith_buildroot.local_repository import LocalRepository, read_chunks
from rpmsmith_buildroot.package_pool import PoolInput

MAX_PROBLEM_LINE_COUNT = 20  # of one package
BATCH_SIZE = 500  # packages that are first tried in one transaction
INSTALL = solv.Job.SOLVER_INSTALL | solv.Job.SOLVER_SOLVABLE


@dataclass(frozen=True)
class ClosureProblem:
    subjects: LocalRepository
    """The packages to decide on. Each replaces a package of `others` with its NEVRA."""
    others: Sequence[LocalRepository]
    distribution: PoolInput
    """Without repositories, the distribution is unknown, and may satisfy any dependency on a name that is
    not in `known_names`, in `subjects` or in `others`, and any on a path that is not in `origins` either."""
    known_names: frozenset[str] = frozenset()
    origins: Sequence[LocalRepository] = ()
    includes_regressions: bool = False
    """Whether to report the packages of `others` too that needed a replaced package."""


class Uninstallable(NamedTuple):
    name: str
    evr: str
    arch: str
    problems: list[str]


class Failure(NamedTuple):
    package: Any
    problems: list[str]
    missing_dependencies: list[str]


@dataclass
class ClosureReport:
    package_count: int = 0  # of the binary packages in `subjects`
    uninstallable: list[Uninstallable] = field(default_factory=list)
    missing_paths: set[str] = field(default_factory=set)  # that the distribution's filelists may have
    provided_paths: set[str] = field(default_factory=set)  # required ones, found in the local filelists
    needed_hrefs: set[str] = field(default_factory=set)

    def add_missing_paths(self, dependencies: list[str]) -> None:
        for text in dependencies:
            self.missing_paths.update(filter(is_secondary_path, list_names(text)))


class ClosurePool:
    def __init__(self, problem: ClosureProblem) -> None:
        self.problem, self.pool = problem, package_pool.create_pool(problem.distribution["arch"])
        sources = [problem.subjects, *problem.others]
        local = [self._load_local(source) for source in sources]
        self.subjects = _list_binaries(local[0])
        others = [package for repository in local[1:] for package in _list_binaries(repository)]
        nevras = {package.str() for package in self.subjects}
        self.replaced = [package for package in others if package.str() in nevras]
        self.others = [package for package in others if package.str() not in nevras]
        split = cache(self._split_requirement)
        self.requirements = {
            package.id: [
                each for whole in package.lookup_idarray(solv.SOLVABLE_REQUIRES, 0) for each in split(whole)
            ]
            for package in (*self.subjects, *others)
        }
        texts = map(self.pool.dep2str, {each for ids in self.requirements.values() for each in ids})
        paths = {
            name for text in texts if "/" in text for name in list_names(text) if is_secondary_path(name)
        }
        self.provided_paths = self._add_paths(sorted(paths), sources, local) if paths else set()
        remote = [
            package_pool.load_repository(self.pool, each) for each in problem.distribution["repositories"]
        ]
        self._hidden = package_pool.list_hidden_by_modules(problem.distribution, remote)
        self.pool.addfileprovides()
        if not remote:
            self.hide_packages(())
            self._remove_unknown_requirements()

    def hide_packages(self, packages: Iterable[Any]) -> None:
        """Make exactly `packages` unavailable. Call it before solving."""
        self.pool.set_disabled_list([*self._hidden, *(package.id for package in packages)])
        self.pool.createwhatprovides()

    def solve(
        self, packages: Iterable[Any], flags: int = 0, jobs: Sequence[Any] = ()
    ) -> tuple[set[int], list[Any]]:
        """Return the ids of a transaction that installs `packages`, or else the problems."""
        self._solver = self.pool.Solver()  # the problems are valid for as long as it exists
        self._solver.set_flag(solv.Solver.SOLVER_FLAG_IGNORE_RECOMMENDED, 1)
        problems = self._solver.solve(
            [*jobs, *(self.pool.Job(INSTALL | flags, each.id) for each in packages)]
        )
        return set() if problems else set(self._solver.raw_decisions(1)), problems

    def iter_failures(self, packages: Sequence[Any]) -> Iterator[Failure]:
        """Yield each of `packages` that cannot be installed.

        Every package of a transaction is installable, so most are decided in a few large ones.
        """
        versions = defaultdict[int, list[Any]](list)
        for package in packages:
            versions[package.nameid].append(package)
        installable: set[int] = set()
        for one_of_each_name in zip_longest(*versions.values()):
            for batch in batched(filter(None, one_of_each_name), BATCH_SIZE, strict=False):
                if len(undecided := [each for each in batch if each.id not in installable]) > 1:
                    installable |= self.solve(undecided, solv.Job.SOLVER_WEAK)[0]
        for package in (each for each in packages if each.id not in installable):
            # The solver would first generate the rules of all the package's other dependencies.
            if missing := self._list_unprovided(package):
                yield Failure(
                    package, [f"nothing provides {each} needed by {package}" for each in missing], missing
                )
                continue
            transaction, problems = self.solve([package])
            installable |= transaction
            if problems:
                yield Failure(package, _explain(problems), package_pool.list_missing_dependencies(problems))

    def _list_unprovided(self, package: Any) -> list[str]:
        """A rich dependency may need no provider, so it is left to the solver."""
        dependencies = dict.fromkeys(package.lookup_idarray(solv.SOLVABLE_REQUIRES, 0))
        dependencies.pop(solv.SOLVABLE_PREREQMARKER, None)
        texts = (self.pool.dep2str(each) for each in dependencies if not self.pool.whatprovides(each))
        return [text for text in texts if not text.startswith("(")]

    def _split_requirement(self, dependency: int) -> list[int]:
        """Each operand of `(a and b)` is a requirement of its own."""
        if dependency == solv.SOLVABLE_PREREQMARKER:
            return []
        if len(operands := split_conjunction(self.pool.dep2str(dependency))) == 1:
            return [dependency]
        parsed = [self.pool.parserpmrichdep(f"({operand})") for operand in operands]
        return (
            [each for one in parsed for each in self._split_requirement(one.id)]
            if all(parsed)
            else [dependency]
        )

    def _remove_unknown_requirements(self) -> None:
        @cache
        def has_known_names(dependency: int) -> bool:
            return all(map(self._is_known, list_names(self.pool.dep2str(dependency))))

        for package_id, dependencies in self.requirements.items():
            if not all(map(has_known_names, dependencies)):
                (package := self.pool.id2solvable(package_id)).unset(solv.SOLVABLE_REQUIRES)
                for dependency in filter(has_known_names, dependencies):
                    package.add_deparray(solv.SOLVABLE_REQUIRES, dependency)

    def _is_known(self, name: str) -> bool:
        return not is_host_name(name) and (
            name in self.problem.known_names
            or name in self.provided_paths
            or bool(self.pool.whatprovides(self.pool.str2id(name)))
        )

    def _load_local(self, source: LocalRepository) -> Any:
        repository = self.pool.add_repo("local")
        with TemporaryFile() as file:
            file.writelines(read_chunks(source.primary))
            file.seek(0)
            stream = solv.xfopen_fd(None, file.fileno())
            is_loaded = repository.add_rpmmd(stream, None)
            stream.close()
        if not is_loaded:
            raise OSError(f"invalid primary metadata: {self.pool.errstr}")
        return repository

    def _add_paths(
        self, paths: list[str], sources: list[LocalRepository], repositories: list[Any]
    ) -> set[str]:
        found: set[str] = set()
        for source, repository in zip_longest([*sources, *self.problem.origins], repositories):
            owners = records.find_file_owners(read_chunks(source.filelists), paths)
            found.update(path for path, _, _ in owners)
            if repository:
                package_pool.add_file_owners(repository, owners)
        return found


def find_uninstallable(problem: ClosureProblem) -> ClosureReport:
    closure = ClosurePool(problem)
    report = ClosureReport(len(closure.subjects), provided_paths=closure.provided_paths)
    packages = closure.subjects
    if closure.replaced and problem.includes_regressions:
        closure.hide_packages(closure.subjects)
        broken = {failure.package.id for failure in closure.iter_failures(closure.others)}
        packages = [*packages, *(package for package in closure.others if package.id not in broken)]
    closure.hide_packages(closure.replaced)
    for package, lines, missing in closure.iter_failures(packages):
        if len(lines) > MAX_PROBLEM_LINE_COUNT:
            lines[MAX_PROBLEM_LINE_COUNT - 1 :] = [
                f"and {len(lines) - MAX_PROBLEM_LINE_COUNT + 1} more problems"
            ]
        report.uninstallable.append(Uninstallable(package.name, package.evr, package.arch, lines))
        report.add_missing_paths(missing)
    return report


def _explain(problems: list[Any]) -> list[str]:
    infos = (info for each in problems for rule in each.findallproblemrules() for info in rule.allinfos())
    lines = list(
        dict.fromkeys(each.problemstr() for each in infos if each.type != solv.Solver.SOLVER_RULE_JOB)
    )
    # The cause is first, and is followed by the chain of packages that leads to it.
    lines.sort(key=lambda line: not line.startswith("nothing provides"))
    return lines or [str(each) for each in problems]


def _list_binaries(repository: Any) -> list[Any]:
    return [package for package in repository.solvables_iter() if package.arch not in ("src", "nosrc")]
