"""A destination in the file system."""

import hashlib
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from rpmsmith_backend.errors import is_disk_full
from rpmsmith_osutil.errors import DependencyUnavailable
from rpmsmith_osutil.files import create_directory, remove_abandoned_writes, sync_path, write_atomically
from rpmsmith_osutil.locks import lock_directory
from rpmsmith_osutil.urls import format_file_url
from rpmsmith_worker.errors import PublishError
from rpmsmith_worker.results.publishing.object_store import (
    ConcurrentChange,
    LinkingStore,
    StoredObject,
)


class DirectoryStore(LinkingStore):
    def __init__(self, root: Path) -> None:
        self._root, self.location, self.default_url = root, os.path.realpath(root), format_file_url(root)

    def read(self, key: str) -> StoredObject | None:
        with self._translate_errors(), suppress(FileNotFoundError):
            return _describe_content((self._root / key).read_bytes())
        return None

    def exists(self, key: str) -> bool:
        return os.path.lexists(self._root / key)

    def list_keys(self, directory: str) -> set[str]:
        entries = (self._root / directory).walk()
        return {f"{path.relative_to(self._root)}/{name}" for path, _, names in entries for name in names}

    def replace(self, key: str, content: bytes, previous: StoredObject | None) -> StoredObject:
        with self._translate_errors():
            create_directory((path := self._root / key).parent)
            with lock_directory(path.parent):
                if self.read(key) != previous:
                    raise ConcurrentChange
                with write_atomically(path) as file:
                    file.write(content)
        return _describe_content(content)

    def enforces_conditions(self, key: str, stored: StoredObject) -> bool:
        return True

    def upload(self, key: str, file: BinaryIO) -> None:
        with self._translate_errors():
            create_directory((path := self._root / key).parent)
            with write_atomically(path) as copy:
                shutil.copyfileobj(file, copy)

    def set_link(self, key: str, target: str) -> None:
        path = self._root / key
        text, temporary = (
            os.path.relpath(self._root / target, path.parent),
            path.with_name(f".{path.name}.link"),
        )
        with self._translate_errors():
            if not path.is_symlink() or os.readlink(path) != text:
                create_directory(path.parent)
                with lock_directory(path.parent):
                    temporary.unlink(missing_ok=True)
                    temporary.symlink_to(text)
                    temporary.replace(path)
                sync_path(path.parent)

    def delete(self, keys: Collection[str]) -> None:
        with self._translate_errors():
            for key in keys:
                path = self._root / key
                path.unlink(missing_ok=True)
                path.with_name(f".{path.name}.link").unlink(missing_ok=True)
                remove_abandoned_writes(path.parent)
                for parent in Path(key).parents[:-1]:
                    with suppress(OSError):  # it is not empty
                        (self._root / parent).rmdir()

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if is_disk_full(error):
                raise DependencyUnavailable(f"the disk of {self._root} is full") from None
            raise PublishError(f"cannot publish to {self._root}: {error}") from None


def _describe_content(content: bytes) -> StoredObject:
    return StoredObject(content, hashlib.sha256(content).hexdigest())
