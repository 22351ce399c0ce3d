"""A requested change to a repository, its outcome, and the repository's settings."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from rpmsmith_createrepo.package import Package
from rpmsmith_createrepo.rpm_reader import DescribeAll


@dataclass(frozen=True)
class Change:
    """Published atomically. Paths are relative to the repository, and `remove` overrides `add`."""

    packages: Sequence[Package] = ()  # results of `describe`
    add: Sequence[str] = ()  # directories: index every RPM below them
    remove: Sequence[str] = ()  # directories or RPMs to unlist; the files are not deleted
    full: bool = False  # index what is on disk, reading only the files that changed
    resign: bool = False  # sign repomd.xml again even if nothing changed, as after a change of key
    prepare: Callable[[], None] | None = None  # runs under the lock, possibly in another caller's thread


@dataclass(frozen=True)
class Publication:
    """The package list that clients see after an update. It is valid only during `on_publish`."""

    checksum: str  # of the primary file
    previous_checksum: str  # empty for a new repository
    changed_hrefs: Collection[str] | None  # a superset of the hrefs that differ; None if they are unknown
    # Returns href, name, epoch, version, release, arch and checksum of those listed among the hrefs, or all.
    list_packages: Callable[[Collection[str] | None], list[tuple[str, ...]]]


@dataclass(frozen=True)
class Settings:
    """Changes with equal settings can share a publish."""

    directory: Path
    cache_dir: Path
    devel: bool
    baseurl: str | None
    marked_only: bool
    appstream_origin: str | None
    grace: float
    signed: bool
    sign: Callable[[bytes], bytes] | None = field(compare=False)
    describe_all: DescribeAll | None = field(compare=False)
    on_publish: Callable[[Publication], None] | None = field(compare=False)
