"""Queries of a git working tree. Nothing here changes the user's repository."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from rpmsmith_backend.errors import BadRequest
from rpmsmith_osutil.subprocesses import CommandError, run_command

TIMEOUT = 3600
SUBMODULE_MODE = "160000"
# A hook that runs rpmsmith inherits these, which name its own repository.
REPOSITORY_VARIABLES = (
    "GIT_DIR",
    "GIT_WORK_TREE",
    "GIT_INDEX_FILE",
    "GIT_OBJECT_DIRECTORY",
    "GIT_COMMON_DIR",
)


def create_git_environment() -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if name not in REPOSITORY_VARIABLES}
    return inherited | {"GIT_OPTIONAL_LOCKS": "0"}


def run_git(directory: Path, *arguments: str | Path, env: Mapping[str, str] | None = None) -> str:
    """Return the output without its last newline, or raise BadRequest with git's message."""
    environment = {**create_git_environment(), **(env or {})}
    try:
        output = run_command(["git", "-C", directory, *arguments], timeout=TIMEOUT, env=environment)
    except FileNotFoundError:
        raise BadRequest(f"{directory} is a git checkout, but git is not installed") from None
    except CommandError as error:
        raise BadRequest(f"git failed in {directory}: {' '.join(error.stderr.split()) or error}") from None
    return os.fsdecode(output).removesuffix("\n")


def find_checkout_root(directory: Path) -> Path | None:
    return next((path for path in (directory, *directory.parents) if (path / ".git").exists()), None)


@dataclass(frozen=True)
class History:
    commit_count: int
    latest_time: int  # of all commits, since a commit's own time can be before its parent's


class Checkout:
    """The working tree at `root`. Each method takes and returns absolute paths."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._tracked_files: dict[Path, dict[Path, str]] = {}
        self._untracked_files: dict[Path, list[Path]] = {}

    @cached_property
    def commit(self) -> str | None:
        """HEAD, or None before the first commit."""
        return run_git(self.root, "rev-list", "--max-count=1", "--ignore-missing", "HEAD", "--") or None

    @cached_property
    def is_shallow(self) -> bool:
        return run_git(self.root, "rev-parse", "--is-shallow-repository") == "true"

    @cached_property
    def history(self) -> History:
        lines = run_git(self.root, "rev-list", "--timestamp", "HEAD", "--").splitlines()
        return History(len(lines), max(int(line.split()[0]) for line in lines))

    @cached_property
    def remote_urls(self) -> list[str]:
        """The URL of `origin` is first. They may hold credentials."""
        entries = (entry.partition("\n") for entry in run_git(self.root, "config", "-zl").split("\0"))
        urls = {key: url for key, _, url in entries if key.startswith("remote.") and key.endswith(".url")}
        return [urls[key] for key in sorted(urls, key="remote.origin.url".__ne__)]

    def list_tracked_files(self, directory: Path) -> dict[Path, str]:
        """Return the mode of each entry of the index below `directory`. A submodule is one entry."""
        if directory not in self._tracked_files:
            entries = (entry.partition("\t") for entry in self._list(directory, "ls-files", "--stage"))
            self._tracked_files[directory] = {directory / name: info.split()[0] for info, _, name in entries}
        return self._tracked_files[directory]

    def list_untracked_files(self, directory: Path) -> list[Path]:
        """Ignored files are not listed."""
        if directory not in self._untracked_files:
            names = self._list(directory, "ls-files", "--others", "--exclude-standard")
            self._untracked_files[directory] = [directory / name for name in names]
        return self._untracked_files[directory]

    def list_modified_files(self, directory: Path) -> list[Path]:
        """Return the tracked files and submodules below `directory` that differ from HEAD."""
        options = ("--porcelain", "--no-renames", "--untracked-files=no", "--ignore-submodules=untracked")
        return [self.root / entry[3:] for entry in self._list(directory, "status", *options)]

    def is_tracked(self, path: Path) -> bool:
        return path in self.list_tracked_files(path.parent)

    def is_ignored(self, path: Path) -> bool:
        """It is also true inside a nested repository that is no submodule."""
        root = find_checkout_root(path.parent)
        if root and root != self.root and not self.is_tracked(root):
            return True
        return not self.is_tracked(path) and path not in self.list_untracked_files(path.parent)

    def _list(self, directory: Path, *arguments: str) -> list[str]:
        return run_git(directory, *arguments, "-z", "--", ".").split("\0")[:-1]
