"""The paths of the results tree, which has the same layout as copr-backend's.

    OWNER/PROJECT[:SUFFIX]/          a project directory; with a suffix, a side directory
        pubkey.gpg
        CHROOT/                      the public repository: repodata/, comps.xml and .repo files
            devel/                   the devel repository: repodata/ and .repo files
            ID-PACKAGE/              a task's result directory: RPMs and logs

Private projects have a second tree with that layout. It also has an empty file, .projects/OWNER/PROJECT, for
each of them, which decides the tree that a project's paths are in.

A symbolic link may point into another project. Listings omit links, and `reject_symlinks` guards writes.
"""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate, chain
from pathlib import Path
from typing import Protocol

from rpmsmith_backend.errors import BadRequest, Conflict
from rpmsmith_backend.names import OWNER, SOURCE_BUILDS, Project
from rpmsmith_osutil.files import create_directory, sync_path

PUBKEY = "pubkey.gpg"
REPODATA, DEVEL, COMPS = "repodata", "devel", "comps.xml"
# The entries of a chroot directory that are not result directories.
RESERVED_NAMES = (REPODATA, DEVEL, COMPS, "modules.yaml", "updateinfo.xml", "appdata", "cache", "tmp")
BACKEND_LOG, BUILDER_LOG, PRUNE_LOG, BUILD_INFO = "backend.log", "builder-live.log", "prune.log", "build.info"
SUCCESS_FILE, RESULTS_JSON, SUMMARY_JSON = "success", "results.json", "summary.json"
SCRATCH_DIRECTORY = "scratch"  # of a result directory; nothing signs, lists or copies the RPMs below it
PROVENANCE, PROVENANCE_SIGNATURE = "provenance.json", "provenance.json.asc"
LIVE_LOGS_DIRECTORY = "live-logs"  # of a result directory: the variants whose logs are not downloaded
PREVIOUS_RUN_DIRECTORY = "prev_build_backup"
PRIVATE_MARKERS = ".projects"


class TaskLocation(Protocol):
    @property
    def project(self) -> Project: ...
    @property
    def chroot(self) -> str: ...
    @property
    def directory_name(self) -> str: ...


@dataclass(frozen=True)
class ResultsLayout:
    root: Path
    private_root: Path

    def get_root(self, is_private: bool) -> Path:
        return self.private_root if is_private else self.root

    def is_private(self, project: Project) -> bool:
        try:
            os.stat(self._get_marker(project))  # any other error must not make a project public
        except FileNotFoundError:
            return False
        return True

    def set_private(self, project: Project, is_private: bool) -> None:
        """Switch the tree of all paths of `project`, durably. No file is moved."""
        if self.is_private(project) != is_private:
            create_directory((marker := Path(self._get_marker(project))).parent)
            marker.touch() if is_private else marker.unlink()
            sync_path(marker.parent)

    def list_private_projects(self) -> list[Project]:
        return [Project(*path.parts[-2:]) for path in self.private_root.glob(f"{PRIVATE_MARKERS}/*/*")]

    def is_private_path(self, path: Path) -> bool:
        return path.parts[: len(self.private_root.parts)] == self.private_root.parts

    def get_relative_path(self, path: Path) -> Path:
        """Return `path` relative to the root of its tree."""
        # Not `relative_to`, which takes a fifth of the time of a list of builds.
        parts, root_parts = path.parts, self.get_root(self.is_private_path(path)).parts
        if parts[: len(root_parts)] != root_parts:
            raise ValueError(f"{path} is in neither results tree")
        return Path("/".join(parts[len(root_parts) :]))

    def locate_path(self, path: Path) -> tuple[str, ...] | None:
        """Return the components of the real `path` below the root of either tree, or None."""
        real_path = path.resolve()
        for root in (self.root.resolve(), self.private_root.resolve()):
            if real_path.is_relative_to(root):
                return real_path.relative_to(root).parts
        return None

    def get_project_dir(self, project: Project) -> Path:
        return self.get_root(self.is_private(project)) / project.owner / project.dirname

    def get_pubkey_file(self, project: Project) -> Path:
        return self.get_project_dir(project) / PUBKEY

    def get_chroot_dir(self, project: Project, chroot: str) -> Path:
        return self.get_project_dir(project) / chroot

    def get_repository_dir(self, project: Project, chroot: str, *, devel: bool) -> Path:
        """Return the repository's base directory, which contains `repodata`."""
        return self.get_chroot_dir(project, chroot) / (DEVEL if devel else "")

    def get_repomd_file(self, project: Project, chroot: str, *, devel: bool) -> Path:
        return self.get_repository_dir(project, chroot, devel=devel) / REPODATA / "repomd.xml"

    def get_repo_file(self, project: Project, chroot: str, *, devel: bool) -> Path:
        repo_id = project.get_unique_repo_id(chroot, devel=devel)
        return self.get_repository_dir(project, chroot, devel=devel) / f"{repo_id}.repo"

    def get_result_dir(self, task: TaskLocation) -> Path:
        return self.get_chroot_dir(task.project, task.chroot) / task.directory_name

    def reject_symlinks(self, path: Path) -> Path:
        """Return `path`. Raise Conflict if any of its components below the root is a symbolic link."""
        # Strings, because a task calls this for each log line and pathlib is slow.
        root = self.get_root(self.is_private_path(path))
        for prefix in accumulate(path.parts[len(root.parts) :], "{}/{}".format):
            if os.path.islink(f"{root}/{prefix}"):
                raise Conflict(f"{prefix} is a symbolic link, which is not followed")
        return path

    def list_owner_directories(self, owner: str) -> Iterator[Project]:
        for is_private in (False, True):
            for directory in _list_directories(self.get_root(is_private), owner):
                if self.is_private(directory) == is_private:
                    yield directory

    def list_project_directories(self, project: Project, *, root: Path | None = None) -> list[Project]:
        """Return the main and the side directories of `project` that exist in its tree, or in `root`."""
        candidates = _list_directories(
            root or self.get_root(self.is_private(project)), project.owner, project.name
        )
        return [directory for directory in candidates if directory.name == project.name]

    def list_all_directories(self) -> Iterator[Project]:
        for owner in sorted({*list_subdirectories(self.root), *list_subdirectories(self.private_root)}):
            if re.fullmatch(OWNER, owner) and owner != "lost+found":
                yield from self.list_owner_directories(owner)

    def find_all_pubkey_files(self) -> Iterator[Path]:
        return self._find_in_both_trees(f"[!.]*/*/{PUBKEY}")

    def find_all_chroot_entries(self) -> Iterator[Path]:
        """Yield the entries of every chroot directory, which include all result directories."""
        return self._find_in_both_trees("[!.]*/*/*/*")

    def list_chroots(self, project: Project) -> list[str]:
        names = list_subdirectories(self.get_project_dir(project))
        return [name for name in names if name != SOURCE_BUILDS and not name.startswith(".")]

    def list_public_chroots(self, project: Project) -> list[str]:
        """Return the chroots whose public repository is in the results tree."""
        chroots = self.list_chroots(project)
        return [chroot for chroot in chroots if self.get_repomd_file(project, chroot, devel=False).exists()]

    def _find_in_both_trees(self, pattern: str) -> Iterator[Path]:
        return chain(self.root.glob(pattern), self.private_root.glob(pattern))

    def _get_marker(self, project: Project) -> str:
        return f"{self.private_root}/{PRIVATE_MARKERS}/{project.owner}/{project.name}"


def _list_directories(root: Path, owner: str, prefix: str = "") -> Iterator[Project]:
    """Yield the project directories of `owner` whose names are valid and start with `prefix`."""
    for name in list_subdirectories(root / owner):
        if name.startswith(prefix):
            with suppress(BadRequest):
                yield Project.parse(f"{owner}/{name}")


def get_variant_log(result_dir: Path, name: str) -> Path:
    return result_dir / "variants" / name / "build.log"


def get_live_variant_log(result_dir: Path, name: str) -> Path:
    return result_dir / LIVE_LOGS_DIRECTORY / f"{name}.log"


def list_subdirectories(directory: Path) -> list[str]:
    try:
        with os.scandir(directory) as entries:
            return sorted(entry.name for entry in entries if entry.is_dir(follow_symlinks=False))
    except FileNotFoundError, NotADirectoryError:
        return []


def parse_result_directory_name(name: str) -> tuple[int, str]:
    """Return the build id and the package name, or `(0, name)` if `name` does not start with an id."""
    match = re.fullmatch(r"([0-9]{8,18})(?:-(.*))?", name, re.DOTALL)
    return (int(match[1]), match[2] or "") if match else (0, name)


def find_highest_build_id(result_dirs: Iterable[Path]) -> int:
    return max((parse_result_directory_name(path.name)[0] for path in result_dirs), default=0)
