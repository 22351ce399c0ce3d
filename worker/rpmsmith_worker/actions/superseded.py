"""Copr's rule for which RPMs of a repository may be pruned."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from functools import cmp_to_key

from norpm.versions import rpmvercmp

from rpmsmith_createrepo.repository import PackageEntry


def list_superseded(packages: Iterable[PackageEntry], is_old: Callable[[PackageEntry], bool]) -> list[str]:
    """Return the hrefs of old binary RPMs that have a higher version, and of the sources left without one."""
    packages = list(packages)
    binaries = defaultdict[tuple[str, str], list[PackageEntry]](list)
    for package in packages:
        if package.source_rpm:
            binaries[package.name, package.arch].append(package)
    superseded = set[PackageEntry]()
    for group in binaries.values():
        highest = max(group, key=cmp_to_key(_compare_versions))
        old = {rpm for rpm in group if rpm is not highest and is_old(rpm)}
        # Removing an RPM would list a recent one that it shadows, whose dependencies are not checked.
        hidden = {_get_version(rpm) for rpm in group if rpm.shadowed and rpm not in old}
        superseded.update(rpm for rpm in old if rpm.shadowed or _get_version(rpm) not in hidden)
    used_sources = {
        get_source_href(rpm) for group in binaries.values() for rpm in group if rpm not in superseded
    }
    unused_sources = {get_source_href(rpm) for rpm in superseded} - used_sources
    return sorted(
        rpm.href
        for rpm in packages
        if rpm in superseded or (not rpm.source_rpm and rpm.href in unused_sources)
    )


def list_separate_sources(packages: Collection[PackageEntry]) -> set[str]:
    """Return the hrefs of the source RPMs of those binary RPMs whose own directory has none."""
    sources = {rpm.href for rpm in packages if not rpm.source_rpm}
    names = {rpm.source_rpm for rpm in packages if rpm.source_rpm and get_source_href(rpm) not in sources}
    return {href for href in sources if href.rpartition("/")[2] in names}


def _compare_versions(left: PackageEntry, right: PackageEntry) -> int:
    """If the versions are equal, the package that is not shadowed is the higher one."""
    order: int = (
        rpmvercmp(left.epoch or "0", right.epoch or "0")
        or rpmvercmp(left.version, right.version)
        or rpmvercmp(left.release, right.release)
    )
    return order or right.shadowed - left.shadowed or left.build_time - right.build_time


def _get_version(package: PackageEntry) -> tuple[str, str, str]:
    return package.epoch, package.version, package.release


def get_source_href(package: PackageEntry) -> str:
    return f"{package.href.rpartition('/')[0]}/{package.source_rpm}"
