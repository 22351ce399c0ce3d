"""Find the files that a spec names: in its directories, in a lookaside cache, or at their URLs."""

import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from rpmsmith_backend.errors import BadRequest
from rpmsmith_backend.names import get_source_file_name
from rpmsmith_backend.request import Revision
from rpmsmith_cli.display import print_notice
from rpmsmith_cli.sources.spec import Spec
from rpmsmith_cli.sources.workspace import Workspace
from rpmsmith_osutil.urls import describe_url

if TYPE_CHECKING:
    from rpmsmith_cli.sources.distgit import Checksum

URL_PATTERN = re.compile(r"(?i)(https?|ftp)://")
UNEXPANDED_MACRO = re.compile(r"%(\{[^}]*\}?|(?![0-9A-Fa-f]{2})[A-Za-z_]\w*)")


class SourceLocator:
    """The sources of one spec or source RPM.

    `spec` is the file to upload, which may be a processed copy, and `label` is its name in messages.
    """

    def __init__(self, spec: Path, workspace: Workspace, label: str | None = None) -> None:
        self.spec, self.label, self._workspace = spec, label or str(spec), workspace
        self.defines: dict[str, str] = {}
        self.revision: Revision | None = None  # final once the sources are located
        self._directories = _list_source_directories(spec.parent.resolve())

    @property
    def requires_evaluation(self) -> bool:
        """Whether `locate_source` needs the expanded %prep section."""
        return False

    def find_local_file(self, relative_path: str) -> Path | None:
        """Return a file that the spec reads while it is parsed, if it is inside a source directory."""
        files = self._iter_existing_files(relative_path)
        return next((file for file in files if not self._find_objection(file, follows_own_links=False)), None)

    def locate_source(self, source: str, spec_info: Spec) -> Path:
        """Return the file for the expanded value of a Source or Patch tag, or raise BadRequest."""
        name = get_source_file_name(source)
        if name in ("", ".", ".."):
            raise BadRequest(f"{self.label} has the source {describe_url(source)!r}, which names no file")
        if name in self._checksums:
            return self._locate_listed_source(source, self._checksums[name])
        return self._locate_unlisted_source(source, spec_info)

    def _locate_unlisted_source(self, source: str, spec_info: Spec) -> Path:
        objections = {file: self._find_objection(file) for file in self._iter_candidates(source)}
        if usable_files := [file for file, objection in objections.items() if not objection]:
            return usable_files[0]
        if URL_PATTERN.match(source):
            return self._workspace.downloads.fetch(self._check_url(source))
        problem = next(iter(objections.values()), None) or self._describe_absence(source)
        raise BadRequest(f"{self.label} needs {get_source_file_name(source)}, {problem}")

    def _locate_listed_source(self, source: str, checksum: Checksum) -> Path:
        """A file that git ignores is used too: with this checksum, it is the lookaside cache's file."""
        from rpmsmith_cli.sources import distgit
        from rpmsmith_cli.sources.downloads import DownloadError

        for file in self._iter_candidates(source):
            if not self._find_link_objection(file, follows_own_links=True):
                checksum.verify(file, str(file.parent))
                return file
        downloads = self._workspace.downloads
        if cached_file := downloads.find_verified(checksum):
            return cached_file
        errors = []
        if lookaside := self._workspace.lookaside or distgit.find_lookaside(self._list_remote_urls()):
            try:
                url = distgit.format_lookaside_url(lookaside, self.spec.stem, checksum)
                return downloads.fetch_verified(url, checksum)
            except DownloadError as error:
                errors.append(str(error))
        if URL_PATTERN.match(source):
            try:
                return downloads.fetch_verified(self._check_url(source), checksum)
            except DownloadError as error:
                errors.append(str(error))
        errors += [] if lookaside else ["name its lookaside cache with --lookaside"]
        raise BadRequest(
            f"{self.label} needs {checksum.file_name}, which `sources` lists: {'; '.join(errors)}"
        )

    @cached_property
    def _checksums(self) -> dict[str, Checksum]:
        if not (path := self._find_checksum_file()):
            return {}
        from rpmsmith_cli.sources.distgit import read_checksums

        return read_checksums(path)

    def _find_checksum_file(self) -> Path | None:
        return next(
            (file for file in self._iter_existing_files("sources") if not self._find_objection(file)), None
        )

    def _list_remote_urls(self) -> list[str]:
        checkout = self._workspace.find_checkout(self._directories[0])
        return checkout.remote_urls if checkout else []

    def _iter_candidates(self, source: str) -> Iterator[Path]:
        """rpm drops a source's directory. A file that is still in that directory is found too."""
        yield from self._iter_existing_files(get_source_file_name(source))
        if "/" in source and "://" not in source:
            yield from self._iter_existing_files(source)

    def _iter_existing_files(self, relative_path: str) -> Iterator[Path]:
        if {"/", "//", "..", ".git"}.isdisjoint(PurePosixPath(relative_path).parts):
            paths = (directory / relative_path for directory in self._directories)
            yield from (path for path in paths if path.is_file())

    def _find_objection(self, file: Path, *, follows_own_links: bool = True) -> str | None:
        """Return why `file` must not be sent, as a relative clause."""
        return self._find_link_objection(file, follows_own_links=follows_own_links)

    def _find_link_objection(self, file: Path, *, follows_own_links: bool) -> str | None:
        """A link that git tracks may be a stranger's, so only the user's own links may lead anywhere."""
        target = file.resolve()
        if target == file:
            return None
        if ".git" not in target.parts:
            if any(map(target.is_relative_to, self._directories)):
                return None
            links = (path for path in (file, *file.parents) if path.is_symlink())
            link = min(links, key=lambda path: len(path.parts))
            checkout = self._workspace.find_checkout(link.parent)
            if checkout and target.is_relative_to(checkout.root) and not checkout.is_ignored(target):
                return None
            if follows_own_links and not (checkout and checkout.is_tracked(link)):
                return None
        return f"which is a symbolic link to {target}, outside its sources"

    def _check_url(self, url: str) -> str:
        if macro := UNEXPANDED_MACRO.search(url.partition("?")[0].rpartition("@")[2]):
            raise BadRequest(
                f"{self.label} has a source URL with {macro[0]}, which the chroot does not define"
            )
        if re.match(r"[^/]*//[^/]*:[^/]*@", url):
            print_notice(
                f"Warning: the source {describe_url(url)} has a password, which is published with the spec. "
                "Move it to ~/.netrc"
            )
        return url

    def _describe_absence(self, source: str) -> str:
        if macro := UNEXPANDED_MACRO.search(get_source_file_name(source)):
            return f"but the chroot does not define {macro[0]}"
        directories = " or ".join(map(str, self._directories))
        limit = " (only http, https and ftp URLs are downloaded)" if "://" in source else ""
        return f"which is not in {directories}{limit}"


def _list_source_directories(spec_directory: Path) -> list[Path]:
    """Return `spec_directory`, and the SOURCES directory of a tree like ~/rpmbuild."""
    parent = spec_directory.parent if spec_directory.name.upper() == "SPECS" else spec_directory
    return [spec_directory, *(parent / name for name in ("SOURCES", "sources") if (parent / name).is_dir())]
