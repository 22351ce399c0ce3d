"""Downloading packages in parallel, and verifying them. A cached package is verified at every use."""

import hashlib
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rpmsmith_buildroot.definition import Package, compute_key
from rpmsmith_buildroot.download import Downloader, Progress, RemoteFile
from rpmsmith_buildroot.errors import RepositoryError
from rpmsmith_buildroot.metadata import Snapshot
from rpmsmith_buildroot.session import Session
from rpmsmith_buildroot.signatures import load_verifier, verify_package

PARALLEL_DOWNLOAD_COUNT = 8


def fetch_packages(
    session: Session, snapshots: Iterable[Snapshot], packages: Sequence[Package]
) -> list[Path]:
    """Return the verified file of each package."""
    sources = {snapshot.repository.cache_key: snapshot for snapshot in snapshots}
    # The name includes the repository, so no repository can claim another's package by its checksum.
    paths = [
        session.pin_entry("packages", f"{compute_key(each.repository_key, each.checksum)}.rpm")
        for each in packages
    ]
    missing = [package for package, path in zip(packages, paths, strict=True) if not path.exists()]
    for repository in {sources[package.repository_key].repository for package in packages}:
        try:
            load_verifier(repository.keys or ())
        except RuntimeError as error:
            raise RepositoryError(repository, f"one of its gpgkeys is invalid: {error}") from None
    total_size = sum(package.size for package in missing)
    progress = Progress(session, format_package_count(len(missing)), total_size, is_silent=not missing)

    def fetch(package: Package, path: Path) -> Path:
        snapshot = sources[package.repository_key]
        with session.lock_entry(path):
            is_cached = _has_checksum(path, package)
            if not is_cached:
                _download(snapshot, package, path, progress)
            try:
                verify_package(snapshot.repository, package, path)
            except RepositoryError:
                path.unlink()
                raise
        return path

    with ThreadPoolExecutor(PARALLEL_DOWNLOAD_COUNT, "download") as executor:
        return list(executor.map(fetch, packages, paths))


def format_package_count(count: int) -> str:
    return f"{count} package{'s' * (count != 1)}"


def _download(snapshot: Snapshot, package: Package, path: Path, progress: Progress) -> None:
    repository, downloader, href = snapshot.repository, snapshot.downloader, package.href
    if repository.package_url:
        href = href.removeprefix("../")
    if base_url := repository.package_url or package.base_url:
        downloader = Downloader(snapshot.session, repository, [base_url])
    downloader.download(
        RemoteFile(href, package.checksum_type, package.checksum, package.size), path, progress
    )


def _has_checksum(path: Path, package: Package) -> bool:
    if not path.exists():
        return False
    with path.open("rb") as file:
        return hashlib.file_digest(file, package.checksum_type).hexdigest() == package.checksum
