"""The user's cache of downloaded sources. Concurrent commands may share it."""

import hashlib
import json
import os
import shutil
import time
from contextlib import suppress
from email.message import Message
from email.utils import parsedate_to_datetime
from pathlib import Path
from tempfile import TemporaryDirectory

from rpmsmith_cli.display import print_notice
from rpmsmith_cli.sources.distgit import Checksum
from rpmsmith_cli.sources.downloads import DownloadError, download
from rpmsmith_osutil.files import remove_abandoned_writes, write_atomically
from rpmsmith_osutil.urls import describe_url

RETENTION = 30 * 86_400  # seconds since an entry's last use


class DownloadCache:
    """A file is stored under its checksum, and a URL has a record that names the file and its validators."""

    def __init__(self, fallback_directory: Path) -> None:
        """`fallback_directory` serves a user who has no writable home directory, as in many containers."""
        root = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        self._directory = Path(root, "rpmsmith/sources").absolute()
        with suppress(OSError):
            self._directory.mkdir(0o700, parents=True, exist_ok=True)
        if not os.access(self._directory, os.W_OK):
            self._directory = fallback_directory
        self._files_by_url: dict[str, Path] = {}
        self._evict_unused_entries()

    def find_verified(self, checksum: Checksum) -> Path | None:
        path = self._get_path(checksum)
        return path if _mark_used(path) and checksum.matches(path) else None

    def fetch_verified(self, url: str, checksum: Checksum) -> Path:
        """Download `url`. A file that does not have `checksum` raises BadRequest, and is not stored."""
        path = self._get_path(checksum)
        with write_atomically(path) as output:
            download(url, output, {})
            output.flush()
            checksum.verify(Path(f"/proc/self/fd/{output.fileno()}"), describe_url(url))
        return path

    def fetch(self, url: str) -> Path:
        """Return the current content of `url`. A command asks the server only once."""
        if url not in self._files_by_url:
            self._files_by_url[url] = self._revalidate(url)
        return self._files_by_url[url]

    def _revalidate(self, url: str) -> Path:
        record = self._directory / f"url-{hashlib.sha256(os.fsencode(url)).hexdigest()}"
        cached, conditions = None, {}
        with suppress(OSError, ValueError):
            digest, validators = json.loads(record.read_text())
            if cached := self.find_verified(Checksum("", "sha256", digest)):
                conditions = validators
                _mark_used(record)
        with (
            TemporaryDirectory(dir=self._directory, prefix="partial-") as directory,
            open(f"{directory}/file", "w+b") as output,
        ):
            try:
                headers = download(url, output, conditions)
            except DownloadError as error:
                if not (cached and error.is_transient):
                    raise
                print_notice(f"Warning: {error}; using the cached copy")
                return cached
            if headers is None:
                assert cached
                return cached
            output.seek(0)
            checksum = Checksum("", "sha256", hashlib.file_digest(output, "sha256").hexdigest())
            path = self._get_path(checksum)
            os.replace(output.name, path)
        with write_atomically(record) as file:
            file.write(json.dumps([checksum.digest, _get_conditions(headers)]).encode())
        return path

    def _get_path(self, checksum: Checksum) -> Path:
        return self._directory / f"{checksum.algorithm}-{checksum.digest}"

    def _evict_unused_entries(self) -> None:
        remove_abandoned_writes(self._directory)
        for path in self._directory.glob("*-*"):
            with suppress(OSError):
                if path.stat().st_mtime < time.time() - RETENTION:
                    (shutil.rmtree if path.is_dir() else os.unlink)(path)


def _mark_used(path: Path) -> bool:
    """Return whether `path` exists."""
    with suppress(FileNotFoundError):
        os.utime(path)
        return True
    return False


def _get_conditions(headers: Message) -> dict[str, str]:
    """Return the request headers that ask whether the response with `headers` is still current."""
    if headers["ETag"]:
        return {"If-None-Match": headers["ETag"]}
    with suppress(ValueError, TypeError):
        # A file that was modified in the second of the response can change again, and keep its date.
        if parsedate_to_datetime(headers["Last-Modified"]) < parsedate_to_datetime(headers["Date"]):
            return {"If-Modified-Since": headers["Last-Modified"]}
    return {}
