"""Reads what a repository lists from its repodata, whichever program wrote it. This takes no lock."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Self
from xml.etree import ElementTree

from rpmsmith_backend.errors import Conflict
from rpmsmith_backend.layout import DEVEL, ResultsLayout
from rpmsmith_backend.names import Project
from rpmsmith_osutil.compressed_files import DECOMPRESSION_ERRORS, open_decompressed

REPO, COMMON = "{http://linux.duke.edu/metadata/repo}", "{http://linux.duke.edu/metadata/common}"
READ_ERRORS = (ValueError, LookupError, SyntaxError, *DECOMPRESSION_ERRORS)


class RepositoryId(NamedTuple):
    project: Project
    chroot: str
    devel: bool

    def __str__(self) -> str:
        return f"{self.project}/{self.chroot}" + f"/{DEVEL}" * self.devel


class Rpm(NamedTuple):
    href: str  # relative to the chroot's directory, also in the devel repository
    name: str
    epoch: int
    version: str
    release: str
    arch: str
    sha256: str | None

    @classmethod
    def parse(cls, fields: Sequence[str]) -> Self:
        """`fields` are the repodata's values, in the order of this class."""
        href, name, epoch, version, release, arch, checksum = fields
        return cls(
            href, name, int(epoch or 0), version, release, arch, checksum if len(checksum) == 64 else None
        )


class PrimaryFile(NamedTuple):
    revision: str  # its checksum; empty if the repository does not exist
    path: Path | None


def find_primary_file(layout: ResultsLayout, repository: RepositoryId) -> PrimaryFile:
    """Raise Conflict if repomd.xml is unreadable. A repository behind a symbolic link does not exist."""
    repomd_file = layout.get_repomd_file(repository.project, repository.chroot, devel=repository.devel)
    try:
        directory = layout.reject_symlinks(repomd_file.parent)
        record = f"{REPO}data[@type='primary']/{REPO}"
        root = ElementTree.fromstring(repomd_file.read_bytes())
        name = Path(root.findall(f"{record}location")[0].attrib["href"]).name
        return PrimaryFile(root.findtext(f"{record}checksum", "").strip() or name, directory / name)
    except Conflict, FileNotFoundError, NotADirectoryError:
        return PrimaryFile("", None)
    except READ_ERRORS as error:
        raise _create_error(repository, error) from None


def read_packages(repository: RepositoryId, primary: PrimaryFile) -> list[Rpm]:
    """Raise Conflict if `primary` is unreadable."""
    try:
        return list(_parse_packages(primary.path)) if primary.path else []
    except READ_ERRORS as error:
        raise _create_error(repository, error) from None


def _parse_packages(path: Path) -> Iterator[Rpm]:
    with open_decompressed(path) as file:
        for _, element in ElementTree.iterparse(file):
            if element.tag == f"{COMMON}package":
                children = {child.tag.removeprefix(COMMON): child for child in element}
                href = children["location"].attrib["href"].removeprefix("../")
                name, arch, checksum = (children[tag].text or "" for tag in ("name", "arch", "checksum"))
                evr = (children["version"].get(key, "") for key in ("epoch", "ver", "rel"))
                yield Rpm.parse([href, name, *evr, arch, checksum])
                element.clear()


def _create_error(repository: RepositoryId, error: Exception) -> Conflict:
    cause = getattr(error, "strerror", None) or error
    return Conflict(f"cannot read the repodata of {repository}: {cause}; regenerate it")
