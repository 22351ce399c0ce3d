"""A libsolv pool with the packages of remote repositories, as dnf sees them. Only child processes use it."""

import resource
from typing import Any, TypedDict

import solv

MEMORY_LIMIT = 4 * 2**30


class RepositoryInput(TypedDict):
    key: str
    solv_file: str
    is_trusted: bool
    is_preferred: bool
    file_owners: list[tuple[str, str, str]]  # see records.find_file_owners


class PoolInput(TypedDict):
    arch: str
    repositories: list[RepositoryInput]
    disabled_modular_packages: list[str]
    enabled_modular_packages: list[str]


def create_pool(arch: str) -> Any:
    pool = solv.Pool()
    pool.setdisttype(solv.Pool.DISTTYPE_RPM)
    pool.setarch(arch)
    pool.set_flag(solv.Pool.POOL_FLAG_IMPLICITOBSOLETEUSESCOLORS, 1)
    pool.set_flag(solv.Pool.POOL_FLAG_ADDFILEPROVIDESFILTERED, 1)
    return pool


def load_repository(pool: Any, source: RepositoryInput) -> Any:
    repository = pool.add_repo(source["key"])
    repository.subpriority = int(not source["is_trusted"])  # decides between equal versions
    repository.priority = int(source["is_preferred"])
    if not repository.add_solv(source["solv_file"]):
        raise OSError(f"{source['solv_file']}: {pool.errstr}")
    add_file_owners(repository, source["file_owners"])
    return repository


def add_file_owners(repository: Any, file_owners: list[tuple[str, str, str]]) -> None:
    """Make the packages provide paths that the primary metadata omits."""
    for path, name, checksum in file_owners:
        for match in repository.Dataiterator(solv.SOLVABLE_NAME, name, solv.Dataiterator.SEARCH_STRING):
            if match.solvable.lookup_checksum(solv.SOLVABLE_CHECKSUM).hex() == checksum:
                match.solvable.add_deparray(solv.SOLVABLE_PROVIDES, repository.pool.Dep(path))


def list_hidden_by_modules(pool_input: PoolInput, repositories: list[Any]) -> list[int]:
    """Return the ids of the packages of `repositories` that the default module streams hide."""
    disabled = set(pool_input["disabled_modular_packages"])
    enabled = set(pool_input["enabled_modular_packages"])
    hidden_names = {nevra.rsplit("-", 2)[0] for nevra in enabled if not nevra.endswith(".src")}
    return [
        package.id
        for repository in (repositories if disabled or enabled else ())
        for package in repository.solvables_iter()
        if (nevra := package.str()) in disabled or (package.name in hidden_names and nevra not in enabled)
    ]


def list_missing_dependencies(problems: list[Any]) -> list[str]:
    infos = (info for each in problems for rule in each.findallproblemrules() for info in rule.allinfos())
    return [info.dep.str() for info in infos if info.type == solv.Solver.SOLVER_RULE_PKG_NOTHING_PROVIDES_DEP]


def limit_memory() -> None:
    _, hard_limit = resource.getrlimit(resource.RLIMIT_DATA)
    if hard_limit == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT, MEMORY_LIMIT))
