"""A generation: an immutable, signed copy of a repository's metadata, and the files that it lists."""

import hashlib
import io
import re
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from rpmsmith_backend.layout import REPODATA, list_subdirectories
from rpmsmith_createrepo.export import ListedFile, export_repodata
from rpmsmith_worker.errors import PublishError
from rpmsmith_worker.results.publishing.object_store import ConcurrentChange
from rpmsmith_worker.results.publishing.records import GENERATIONS, PACKAGES, RECORDED_KEY

DIGEST_LENGTH = 16
UNSAFE_CHARACTER = re.compile(r"[^A-Za-z0-9._~-]")


class Generation:
    """Its keys are relative to the chroot's directory in the destination."""

    def __init__(self, repomd_file: Path, repomd_text: bytes, href_prefix: str) -> None:
        self._repomd_file, self._repomd_text = repomd_file, repomd_text
        self._source_dir = repomd_file.parents[1]
        self.directory = (
            f"{GENERATIONS}/{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{secrets.token_hex(6)}"
        )
        try:
            export = export_repodata(self._source_dir, repomd_text, get_package_key, href_prefix)
        except FileNotFoundError as error:
            raise self._create_error(Path(error.filename)) from None
        self._repomd, self.packages = export.repomd, export.packages
        # The metadata is first, because the repository keeps superseded metadata only for minutes.
        self.files: dict[str, bytes | ListedFile] = {
            **{f"{self.directory}/{file.href}": file for file in export.metadata},
            f"{self.directory}/{export.primary_href}": export.primary,
            f"{self.directory}/{REPODATA}/repomd.xml": export.repomd,
            **export.packages,
        }

    def list_result_directories(self) -> set[str]:
        names = {package.href.partition("/")[0] for package in self.packages.values()}
        return names.intersection(list_subdirectories(self._source_dir))

    def sign(self, create_signature: Callable[[bytes], bytes], pubkey: bytes) -> None:
        self.files[f"{self.directory}/{REPODATA}/repomd.xml.asc"] = create_signature(self._repomd)
        self.files[f"{self.directory}/{REPODATA}/repomd.xml.key"] = pubkey  # where zypper looks for it

    def open_file(self, key: str) -> BinaryIO:
        """Return the content of `key`, verified against the repodata. The caller closes it."""
        if isinstance(source := self.files[key], bytes):
            return io.BytesIO(source)
        path = self._source_dir / source.href
        # A link or a crafted href could lead to another project's files.
        if not RECORDED_KEY.fullmatch(key) or not path.resolve().is_relative_to(self._source_dir.resolve()):
            raise PublishError(f"the repodata lists {source.href}, which is outside {self._source_dir}")
        with suppress(FileNotFoundError):
            file = path.open("rb")
            if hashlib.file_digest(file, source.algorithm).hexdigest() == source.checksum:
                file.seek(0)
                return file
            file.close()
        raise self._create_error(path)

    def _create_error(self, path: Path) -> Exception:
        with suppress(FileNotFoundError):
            if self._repomd_file.read_bytes() == self._repomd_text:
                return PublishError(
                    f"{path} is missing or does not match the repodata: run `rpmsmith project regenerate`"
                )
        return ConcurrentChange()


def get_package_key(package: ListedFile) -> str:
    """The checksum gives a re-signed RPM a new key.

    Clients disagree on how to encode a character such as "+", so it is replaced by its code point.
    """
    directory, name = package.href.partition("/")[0], package.href.rpartition("/")[2]
    return f"{get_build_key(directory)}/{package.checksum[:DIGEST_LENGTH]}/{_escape_name(name)}"


def get_build_key(directory_name: str) -> str:
    return f"{PACKAGES}/{_escape_name(directory_name)}"


def _escape_name(name: str) -> str:
    return UNSAFE_CHARACTER.sub(lambda match: f"_{ord(match[0]):x}", name)[-255:]
