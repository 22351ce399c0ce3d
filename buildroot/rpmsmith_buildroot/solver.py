"""The child process that runs libsolv, which holds the GIL for seconds and parses untrusted XML in C.

`convert_primary` turns primary.xml on standard input into a solv file on standard output. `solve_problem`
turns a JSON `Problem` into a JSON `Solution`. Every root is solved from nothing, so no rpm database is read.
"""

import json
import re
import sys
from collections.abc import Iterable
from typing import Any, TypedDict

import solv

from rpmsmith_buildroot import package_pool
from rpmsmith_buildroot.dependency_names import list_words
from rpmsmith_buildroot.package_pool import PoolInput, list_missing_dependencies

MAX_PROBLEM_LINE_COUNT = 50
OPERATORS = {"<": solv.REL_LT, "=": solv.REL_EQ, ">": solv.REL_GT}
SPEC, BASE = "the spec", "the chroot's base"
INSTALL_WEAKLY = solv.Job.SOLVER_INSTALL | solv.Job.SOLVER_WEAK


class Problem(PoolInput):
    base: list[str]
    group_members: list[str]  # in the base too, as far as they exist for `arch`
    requires: list[str]
    conflicts: list[str]


class Solution(TypedDict, total=False):
    roots: list[list[list[Any]]]
    """Three complete sets of `Package` fields: the base, all that may be shared, and the whole root."""
    capabilities: list[str]
    """The names that the whole root's packages and dependencies mention."""
    problems: list[str]
    is_base_unresolvable: bool
    missing_paths: list[str]


class Solver:
    def __init__(self, problem: Problem) -> None:
        self.problem, self.pool = problem, package_pool.create_pool(problem["arch"])
        repositories = [
            (package_pool.load_repository(self.pool, each), each["is_trusted"])
            for each in problem["repositories"]
        ]
        self.untrusted = [repository for repository, is_trusted in repositories if not is_trusted]
        # Each dependency belongs to a package of its own: jobs would miss file dependencies, and one
        # package would have only its first problem reported.
        self.synthetic = self.pool.add_repo("synthetic")
        self.base_jobs = [
            self._add_dependency(BASE, solv.SOLVABLE_REQUIRES, text) for text in problem["base"]
        ]
        self.spec_jobs = [
            *(self._add_dependency(SPEC, solv.SOLVABLE_REQUIRES, text) for text in problem["requires"]),
            *(self._add_dependency(SPEC, solv.SOLVABLE_CONFLICTS, text) for text in problem["conflicts"]),
        ]
        self.synthetic.internalize()
        trusted = [repository for repository, is_trusted in repositories if is_trusted]
        if hidden := package_pool.list_hidden_by_modules(problem, trusted):
            self.pool.set_disabled_list(hidden)
        self.pool.addfileprovides()
        self.pool.createwhatprovides()
        members = [name for name in problem["group_members"] if self.pool.whatprovides(self.pool.Dep(name))]
        self.base_jobs += [
            self.pool.Job(solv.Job.SOLVER_INSTALL | solv.Job.SOLVER_SOLVABLE_PROVIDES, self.pool.str2id(name))
            for name in members
        ]
        self.base_jobs += self._prefer_names([*problem["base"], *members])

    def solve(self) -> Solution:
        locks = [
            self.pool.Job(solv.Job.SOLVER_LOCK | solv.Job.SOLVER_SOLVABLE_REPO, each.id)
            for each in self.untrusted
        ]
        base, problems = self._run_solver([*locks, *self.base_jobs])
        if problems:
            return {**self._explain_problems(problems), "is_base_unresolvable": True}
        keep_base = self._prefer_names(package.name for package in base)
        complete_root = base
        if self.spec_jobs or self.untrusted:
            jobs = [
                *self.base_jobs,
                *self.spec_jobs,
                *self._prefer_names(self.problem["requires"]),
                *keep_base,
            ]
            # An older version is no substitute for one that lacks a dependency. For one that conflicts
            # with another requirement, such as `foo < 2`, it is.
            complete_root, problems = self._run_solver([*jobs, *self._require_best(self.problem["requires"])])
            if problems and not list_missing_dependencies(problems):
                complete_root, problems = self._run_solver(jobs)
            if problems:
                return self._explain_problems(problems)
        trusted = [package for package in complete_root if package.repo not in self.untrusted]
        shared = (
            complete_root
            if len(trusted) == len(complete_root)
            else self._solve_shared(base, trusted, keep_base)
        )
        roots = [sorted(map(_describe_package, packages)) for packages in (base, shared, complete_root)]
        return {"roots": roots, "capabilities": self._list_capabilities(complete_root)}

    def _solve_shared(self, base: list[Any], trusted: list[Any], keep_base: list[Any]) -> list[Any]:
        """Return the base and as many `trusted` packages as install without an untrusted one."""
        self.pool.set_considered_list(
            [package.id for package in (*base, *trusted, *self.synthetic.solvables)]
        )
        self.pool.createwhatprovides()
        jobs = [self.pool.Job(INSTALL_WEAKLY | solv.Job.SOLVER_SOLVABLE, package.id) for package in trusted]
        shared, problems = self._run_solver([*self.base_jobs, *jobs, *keep_base])
        return base if problems else shared

    def _add_dependency(self, owner: str, key: int, text: str) -> Any:
        package = self.synthetic.add_solvable()
        package.name, package.evr, package.arch = f"@{owner}@{package.id}", "0", "noarch"
        package.add_deparray(key, self._parse_dependency(text))
        return self.pool.Job(solv.Job.SOLVER_INSTALL | solv.Job.SOLVER_SOLVABLE, package.id)

    def _parse_dependency(self, text: str) -> Any:
        if text.startswith("("):
            return self.pool.parserpmrichdep(text) or self.pool.Dep(text)
        if match := re.fullmatch(r"(\S+) +([<>]=?|=) +(\S+)", text):
            flags = sum(OPERATORS[symbol] for symbol in match[2])
            return self.pool.Dep(match[1]).Rel(flags, self.pool.Dep(match[3]))
        return self.pool.Dep(text)

    def _prefer_names(self, dependencies: Iterable[str]) -> list[Any]:
        """Return jobs that prefer a package of each name to other providers, as dnf does."""
        simple = (self._parse_dependency(text) for text in dependencies if not text.startswith("("))
        return [self.pool.Job(INSTALL_WEAKLY | solv.Job.SOLVER_SOLVABLE_NAME, each.id) for each in simple]

    def _require_best(self, dependencies: Iterable[str]) -> list[Any]:
        simple = (self._parse_dependency(text) for text in dependencies if not text.startswith("("))
        selections = (each.Selection_name() for each in simple)
        flags = solv.Job.SOLVER_INSTALL | solv.Job.SOLVER_FORCEBEST
        return [job for each in selections if each.solvables() for job in each.jobs(flags)]

    def _run_solver(self, jobs: list[Any]) -> tuple[list[Any], list[Any]]:
        self.solver = self.pool.Solver()  # the problems are valid for as long as it exists
        self.solver.set_flag(solv.Solver.SOLVER_FLAG_IGNORE_RECOMMENDED, 1)
        if problems := self.solver.solve(jobs):
            return [], problems
        return [each for each in self.solver.transaction().newsolvables() if each.repo != self.synthetic], []

    def _explain_problems(self, problems: list[Any]) -> Solution:
        rules = [rule.info() for problem in problems for rule in problem.findallproblemrules()]
        rules = [
            rule
            for rule in rules
            if rule.type not in (solv.Solver.SOLVER_RULE_JOB, solv.Solver.SOLVER_RULE_BEST)
        ]
        lines = (re.sub(r"(package )?@([^@]+)@\d+-0\.noarch", r"\2", rule.problemstr()) for rule in rules)
        missing = list_missing_dependencies(problems)
        return {
            "problems": list(dict.fromkeys(lines))[:MAX_PROBLEM_LINE_COUNT]
            or [str(each) for each in problems],
            "missing_paths": sorted(
                {name for text in missing for name in list_words(text) if name[0] == "/"}
            ),
        }

    def _list_capabilities(self, packages: list[Any]) -> list[str]:
        texts = {
            dependency.str()
            for package in (*packages, *self.synthetic.solvables)
            for dependency in package.lookup_deparray(solv.SOLVABLE_REQUIRES, 0)
        }
        return sorted(
            {*(package.name for package in packages), *(name for text in texts for name in list_words(text))}
        )


def _describe_package(package: Any) -> list[Any]:
    checksum = package.lookup_checksum(solv.SOLVABLE_CHECKSUM)
    return [
        *(package.repo.name, package.name, package.evr, package.arch),
        *(package.lookup_location()[0] or "", package.lookup_str(solv.SOLVABLE_MEDIABASE)),
        *((checksum.typestr(), checksum.hex()) if checksum else ("none", "")),
        package.lookup_num(solv.SOLVABLE_DOWNLOADSIZE),
    ]


def convert_primary() -> None:
    package_pool.limit_memory()
    pool = solv.Pool()
    pool.setdisttype(solv.Pool.DISTTYPE_RPM)
    repository, output = pool.add_repo("primary"), solv.xfopen_fd(None, sys.stdout.fileno())
    if not repository.add_rpmmd(solv.xfopen_fd(None, sys.stdin.fileno()), None):
        sys.exit(pool.errstr)
    if not repository.write(output) or not output.close():
        sys.exit(pool.errstr)


def solve_problem() -> None:
    package_pool.limit_memory()
    print(json.dumps(Solver(json.load(sys.stdin)).solve()))
