"""Resolving and downloading without installing, for repositories whose base is one empty package."""

from rpmsmith_buildroot.definition import Dependencies, Repository, RootDefinition
from rpmsmith_buildroot.metadata import Snapshot
from rpmsmith_buildroot.packages import fetch_packages
from rpmsmith_buildroot.resolution import Resolver
from tests.support.distribution import get_distribution
from tests.support.distribution_repository import PackageSpec
from tests.support.mirror import ARCH

BASE = PackageSpec("base", files={"/opt/base": "content " * 500})


def define_repository(location, **options):
    url = location if isinstance(location, str) else location.as_uri()
    return Repository(url, **{"keys": (get_distribution().key_file.read_text(),), **options})


def resolve(session, repository, *requires, conflicts=(), extra=(), local=(), base=("base",)):
    definition = RootDefinition(ARCH, base, (repository,), tuple(extra), tuple(local))
    snapshots = [Snapshot.load(session, each) for each in (repository, *extra, *local)]
    return Resolver(session, definition, snapshots).resolve(Dependencies(requires, conflicts))


def download_base(session, repository):
    """Return the content of the base's one RPM."""
    packages = resolve(session, repository).packages
    (path,) = fetch_packages(session, [Snapshot.load(session, repository)], packages)
    return path.read_bytes()


def list_installed(transaction):
    return sorted(f"{package.name}-{package.evr.partition('-')[0]}" for package in transaction.install)
