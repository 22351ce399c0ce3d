"""The cache directory: its entries, the pins that protect them, and LRU eviction.

Each entry is a file or a directory directly below one of KINDS. It appears by a rename, and its modification
time is that of its last use. A holder pins an entry before it looks for it, and no pinned entry is evicted.
Pins are files, because a build that uses a layer outlives the process that pinned it.
"""

import json
import os
import secrets
import shutil
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple, get_args

from rpmsmith_osutil.files import remove_tree
from rpmsmith_osutil.locks import lock_file

type Kind = Literal["layers", "images", "packages", "metadata"]
KINDS: tuple[Kind, ...] = get_args(Kind.__value__)
MANIFEST = "manifest.json"  # of a layer
PARTIAL_FILE_LIFETIME = 3600  # seconds without a write, after which a temporary file counts as abandoned


class Entry(NamedTuple):
    used_at: float
    kind: Kind
    path: Path
    size: int


class Cache:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)  # layers hold setuid files
        for name in (*KINDS, "pins", "locks", "tmp"):
            (directory / name).mkdir(exist_ok=True)
        self.layers_directory = directory / "layers"

    def pin_entry(self, holder: str, kind: Kind, name: str) -> Path:
        """Return the path of an entry, which need not exist, and keep it while `holder` is active."""
        path = self.directory / kind / name
        with lock_file(self.directory / "eviction.lock", shared=True):
            with (self.directory / "pins" / holder).open("a") as pins:
                pins.write(f"{kind}/{name}\n")
            with suppress(FileNotFoundError):
                os.utime(path)
        return path

    def create_temporary_directory(self, holder: str) -> Path:
        """`release_inactive_holders` removes it, if its creator has not."""
        path = self.directory / "tmp" / f"{holder}.{secrets.token_hex(6)}"
        path.mkdir()
        return path

    def list_entries(self) -> Iterator[Entry]:
        for kind in KINDS:
            for path in (self.directory / kind).iterdir():
                with suppress(FileNotFoundError):
                    status = path.stat()
                    size = _read_layer_size(path) if kind == "layers" else status.st_blocks * 512
                    yield Entry(status.st_mtime, kind, path, size)

    def release_inactive_holders(self, list_active_holders: Callable[[], Collection[str]]) -> None:
        # The files are listed first, so that those of a holder that starts meanwhile are not among them.
        if paths := [*(self.directory / "pins").iterdir(), *(self.directory / "tmp").iterdir()]:
            active_holders = list_active_holders()
            for path in paths:
                if path.name.partition(".")[0] not in active_holders:
                    remove_tree(path) if path.is_dir() else path.unlink(missing_ok=True)

    def evict_entries(self, size_limit: int, min_free_space: int = 0) -> bool:
        """Remove the least recently used entries until both limits hold. False if pins prevent that."""
        entries = sorted(self.list_entries())
        excess = max(
            sum(entry.size for entry in entries) - size_limit,
            min_free_space - shutil.disk_usage(self.directory).free,
        )
        if excess <= 0:
            return True
        removed_directories = []
        with lock_file(self.directory / "eviction.lock"):
            pinned = {
                line for file in (self.directory / "pins").iterdir() for line in file.read_text().split()
            }
            for entry in entries:
                is_being_written = (
                    entry.path.name[0] == "." and time.time() - entry.used_at < PARTIAL_FILE_LIFETIME
                )
                if excess > 0 and f"{entry.kind}/{entry.path.name}" not in pinned and not is_being_written:
                    if entry.kind == "layers":
                        removed_directories.append(
                            entry.path.rename(self.directory / "tmp" / entry.path.name)
                        )
                    else:
                        entry.path.unlink(missing_ok=True)
                    excess -= entry.size
        for directory in removed_directories:
            remove_tree(directory)
        return excess <= 0


def _read_layer_size(layer_directory: Path) -> int:
    with suppress(FileNotFoundError, ValueError):
        return int(json.loads((layer_directory / MANIFEST).read_bytes())["size"])
    return 0
