"""The served `repodata` directory: storing files, switching repomd.xml, and removing superseded files.

Two files cannot be renamed atomically. In a signed repository, `repomd.xml` and `repomd.xml.asc` are
therefore symbolic links through a third link, `signed`, to a directory that contains both. Renaming that link
switches the pair, also on NFS.
"""

import hashlib
import os
import re
import shutil
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from rpmsmith_createrepo import repomd
from rpmsmith_createrepo.errors import CorruptRepodataError
from rpmsmith_createrepo.repomd import Record, Repomd
from rpmsmith_osutil.files import create_directory, create_file, sync_path

_REPOMD, _SIGNATURE, _PAIR = "repomd.xml", "repomd.xml.asc", "signed"
_TEMPORARY_PREFIX = ".rpmsmith-"
_EXPIRING_NAME = re.compile(
    rf"[0-9a-f]{{32,}}-.+|{_PAIR}-[0-9a-f]+|(primary|filelists|other)\.(xml|sqlite).*"
)


class Repodata:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.path = root / "repodata"

    def read_repomd(self) -> Repomd:
        return repomd.parse_repomd(self._read_file(_REPOMD))

    @property
    def is_signed(self) -> bool:
        return (self.path / _SIGNATURE).exists()

    def get_path(self, record: Record) -> Path:
        return self.root / record.href

    def create_temporary_path(self) -> Path:
        """Return an unused path. `remove_expired` deletes any such file that a crash leaves."""
        create_directory(self.path)
        return self.path / f"{_TEMPORARY_PREFIX}{os.urandom(8).hex()}"

    def store_file(
        self, temporary_path: Path, kind: str, name: str, sha256: str, open_size: int | None
    ) -> Record:
        stored_path = temporary_path.replace(self.path / f"{sha256}-{name}")
        return Record.create(kind, stored_path.name, sha256, stored_path.stat().st_size, open_size)

    def store_content(self, kind: str, name: str, content: bytes, open_size: int | None = None) -> Record:
        temporary_path = self.create_temporary_path()
        create_file(temporary_path, content)
        return self.store_file(temporary_path, kind, name, hashlib.sha256(content).hexdigest(), open_size)

    def switch_repomd(self, old: Repomd, text: bytes, signature: bytes | None) -> None:
        if self._read_file(_REPOMD) != old.text:
            raise CorruptRepodataError(f"another program is writing {self.path}")
        for name in self._list_used_names(old.records.values()):
            with suppress(FileNotFoundError):
                os.utime(self.path / name)  # its grace period starts now
        if signature is None:
            temporary_path = self.create_temporary_path()
            create_file(temporary_path, text)
            (self.path / _SIGNATURE).unlink(missing_ok=True)
            sync_path(self.path)
            temporary_path.replace(self.path / _REPOMD)
            self._remove_entry(_PAIR)
        else:
            self._convert_to_links(old.text)
            self._switch_pair(text, signature)
        sync_path(self.path)

    def remove_expired(self, records: Iterable[Record], grace: float) -> None:
        """Remove temporary files, and files that were superseded more than `grace` seconds ago."""
        used_names, cutoff = self._list_used_names(records), time.time() - grace
        with suppress(FileNotFoundError), os.scandir(self.path) as entries:
            for entry in entries:
                is_superseded = entry.name not in used_names and _EXPIRING_NAME.fullmatch(entry.name)
                is_expired = is_superseded and entry.stat(follow_symlinks=False).st_mtime <= cutoff
                if is_expired or entry.name.startswith(_TEMPORARY_PREFIX):
                    self._remove_entry(entry.name)

    def _convert_to_links(self, text: bytes) -> None:
        """Replace regular files with links, while clients read the same bytes at every step."""
        links = {_SIGNATURE: f"{_PAIR}/{_SIGNATURE}", _REPOMD: f"{_PAIR}/{_REPOMD}"}
        if self._read_link(_PAIR) and all(self._read_link(name) == target for name, target in links.items()):
            return
        signature = self._read_file(_SIGNATURE)
        if not self._read_link(_PAIR):
            self._remove_entry(_PAIR)  # copying the tree may have replaced the link with a directory
        self._switch_pair(text, signature)
        sync_path(self.path)
        for name, target in links.items():
            self._replace_link(name, target)

    def _switch_pair(self, text: bytes, signature: bytes) -> None:
        directory = self.create_temporary_path()
        directory.mkdir()
        for name, content in (_REPOMD, text), (_SIGNATURE, signature):
            if content:
                create_file(directory / name, content)
        sync_path(directory)
        directory = directory.rename(self.path / directory.name.replace(_TEMPORARY_PREFIX, f"{_PAIR}-"))
        sync_path(self.path)
        self._replace_link(_PAIR, directory.name)

    def _replace_link(self, name: str, target: str) -> None:
        temporary_path = self.create_temporary_path()
        temporary_path.symlink_to(target)
        temporary_path.replace(self.path / name)

    def _list_used_names(self, records: Iterable[Record]) -> set[str]:
        return {self._read_link(_PAIR), *(record.name for record in records)} - {""}

    def _read_link(self, name: str) -> str:
        path = self.path / name
        return os.readlink(path) if path.is_symlink() else ""

    def _read_file(self, name: str) -> bytes:
        try:
            return (self.path / name).read_bytes()
        except FileNotFoundError:
            return b""

    def _remove_entry(self, name: str) -> None:
        path = self.path / name
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
