"""Checks that each repository's files, repodata and key agree, as a client would. It changes nothing."""

import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, product
from pathlib import Path
from typing import NamedTuple

from rpmsmith_backend.config.installation import Installation
from rpmsmith_backend.layout import ResultsLayout
from rpmsmith_backend.names import Project
from rpmsmith_cli.doctor.check import Check
from rpmsmith_createrepo.errors import RepoError
from rpmsmith_createrepo.verification import read_listed_files
from rpmsmith_signer.trusted_keys import TrustedKeys
from rpmsmith_worker.builders.health import CheckError

TIMEOUT = 60  # seconds after which no further repository is started
MAX_LISTED_PROBLEMS = 5
MAX_ATTEMPTS = 3  # per repository, if it is updated during the check


class Problem(NamedTuple):
    description: str
    remedy: str


class PublishedRepository(NamedTuple):
    changed_at: float
    project: Project
    chroot: str
    devel: bool


def list_checks(installation: Installation) -> Iterator[Check]:
    yield Check("repositories", lambda: _check_all(installation.layout), "make the results tree readable")


def _check_all(layout: ResultsLayout) -> str:
    deadline, problems, checked_count = time.monotonic() + TIMEOUT, list[Problem](), 0
    repositories = sorted(_list_repositories(layout), key=lambda each: -each.changed_at)
    for repository in repositories:
        if time.monotonic() > deadline:
            break
        problems += _check_repository(layout, repository)
        checked_count += 1
    if listed := problems[:MAX_LISTED_PROBLEMS]:
        suffix = f"; and {len(problems) - len(listed)} more repositories" * (len(problems) > len(listed))
        remedies = dict.fromkeys(problem.remedy for problem in listed)
        raise CheckError("; ".join(problem.description for problem in listed) + suffix, "; ".join(remedies))
    scope = "" if checked_count == len(repositories) else f"the {checked_count} most recently changed of "
    return f"files, repodata and key agree in {scope}{len(repositories)} repositories"


def _list_repositories(layout: ResultsLayout) -> Iterator[PublishedRepository]:
    """Yield the repositories that have a `.repo` file or a signature. copr-backend writes neither."""
    for project in layout.list_all_directories():
        for chroot, devel in product(layout.list_chroots(project), (False, True)):
            repomd_file = layout.get_repomd_file(project, chroot, devel=devel)
            base_dir = layout.get_repository_dir(project, chroot, devel=devel)
            if (base_dir / project.short_repo_file).exists() or Path(f"{repomd_file}.asc").exists():
                changed_at = _get_mtime(repomd_file)
                yield PublishedRepository(changed_at, project, chroot, devel)


def _check_repository(layout: ResultsLayout, repository: PublishedRepository) -> list[Problem]:
    """Return the first problem, unless a concurrent update can explain it."""
    repomd_file = layout.get_repomd_file(repository.project, repository.chroot, devel=repository.devel)
    for _ in range(MAX_ATTEMPTS):
        changed_at = _get_mtime(repomd_file)
        problems = list(islice(_find_problems(layout, repository, repomd_file), 1))
        if not problems or _get_mtime(repomd_file) == changed_at:
            return problems
    return []


def _find_problems(
    layout: ResultsLayout, repository: PublishedRepository, repomd_file: Path
) -> Iterator[Problem]:
    _, project, chroot, devel = repository
    name = f"{project}/{chroot}{'/devel' * devel}"
    resign = f"rpmsmith key resign -p {project.main}"
    regenerate = f"rpmsmith project regenerate {project} -r {chroot}{' --devel' * devel}"
    try:
        files = read_listed_files(repomd_file.parents[1])
    except RepoError as error:
        yield Problem(str(error), regenerate)
        return
    pubkey_file = layout.get_pubkey_file(project)
    trusted = TrustedKeys(pubkey_file.read_bytes() if pubkey_file.exists() else b"")
    if not trusted.is_file_signed(repomd_file):
        yield Problem(f"{name}: repomd.xml has no valid signature by a key in pubkey.gpg", resign)
    chroot_dir = layout.get_chroot_dir(project, chroot)
    for file in files:
        try:
            if not file.matches(chroot_dir / file.href):
                yield Problem(f"{name}: {file.href} does not match its checksum in the repodata", resign)
            elif not trusted.is_rpm_signed(chroot_dir / file.href):
                yield Problem(f"{name}: {file.href} has no valid signature by a key in pubkey.gpg", resign)
        except FileNotFoundError:
            yield Problem(f"{name}: {file.href} is listed, but does not exist", regenerate)


def _get_mtime(path: Path) -> float:
    with suppress(FileNotFoundError):
        return path.stat().st_mtime
    return 0
