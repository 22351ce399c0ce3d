"""The sources of a spec that was downloaded. Its directory is that of its URL, and never a local one."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from urllib.parse import quote, unquote, urlsplit

from rpmsmith_cli.sources.downloads import DownloadError
from rpmsmith_cli.sources.locator import URL_PATTERN, SourceLocator
from rpmsmith_cli.sources.workspace import Workspace
from rpmsmith_osutil.urls import describe_url

ABSENT_STATUSES = (403, 404, 410)  # S3 responds with 403 to a reader who may not list the bucket


class RemoteLocator(SourceLocator):
    """`url` is that of a spec or a source RPM."""

    def __init__(self, url: str, workspace: Workspace) -> None:
        content = workspace.downloads.fetch(url)
        self._url = urlsplit(url)
        spec = workspace.create_directory() / PurePosixPath(unquote(self._url.path)).name
        spec.symlink_to(content)
        super().__init__(spec, workspace, describe_url(url))

    def _iter_candidates(self, source: str) -> Iterator[Path]:
        """A source that has a URL or a checksum is not searched beside the spec."""
        if not URL_PATTERN.match(source) and source not in self._checksums:
            yield from super()._iter_candidates(source)

    def _iter_existing_files(self, relative_path: str) -> Iterator[Path]:
        if not {"/", "//", ".."}.isdisjoint(PurePosixPath(relative_path).parts):
            return
        directory = PurePosixPath(self._url.path).parent
        for parent in (directory, *([directory.parent / "SOURCES"] if directory.name == "SPECS" else [])):
            path = str(parent / quote(relative_path, errors="surrogateescape"))
            try:
                yield self._workspace.downloads.fetch(self._url._replace(path=path).geturl()).resolve()
                return
            except DownloadError as error:
                if error.http_status not in ABSENT_STATUSES and self._url.scheme != "ftp":
                    raise

    def _find_checksum_file(self) -> Path | None:
        """Some servers respond to a missing file with a page and status 200."""
        path = super()._find_checksum_file()
        return None if path and path.read_bytes().lstrip().startswith(b"<") else path

    def _list_remote_urls(self) -> list[str]:
        return [self._url.geturl()]

    def _describe_absence(self, source: str) -> str:
        return "which is not beside it on the server"
