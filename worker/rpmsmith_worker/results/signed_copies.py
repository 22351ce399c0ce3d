"""The re-signed copies of a chroot's RPMs, which the repodata lists during a key change.

A client may hold repodata from before a switch, so a file keeps its content for a grace period after it was
unlisted. The copy of `DIRECTORY/NAME.rpm` is `DIRECTORY/rpmsmith-resigned-RANDOM/NAME.rpm`.
"""

import os
import secrets
import time
from collections.abc import Collection, Iterable
from pathlib import Path

from rpmsmith_backend.layout import list_subdirectories
from rpmsmith_osutil.files import link_or_copy, remove_tree, sync_path

COPY_DIRECTORY_PREFIX = "rpmsmith-resigned-"
SWITCH_TIME_FILE = ".rpmsmith-switched"  # exists during a key change; its mtime is that of the last switch


class SignedCopies:
    def __init__(self, chroot_dir: Path, grace_period: float) -> None:
        self._chroot_dir, self._grace_period = chroot_dir, grace_period
        self._switch_time_file = chroot_dir / SWITCH_TIME_FILE
        self.new_directory_name = COPY_DIRECTORY_PREFIX + secrets.token_hex(4)

    def get_new_href(self, href: str) -> str:
        """Return the href that `move_in` gives to the copy of the original or earlier copy at `href`."""
        return get_original_href(href).replace("/", f"/{self.new_directory_name}/", 1)

    def move_in(self, staging_dir: Path) -> None:
        """Move each directory in `staging_dir` into the result directory of the same name."""
        for directory in list(staging_dir.iterdir()):
            directory.rename(self._chroot_dir / directory.name / self.new_directory_name)
            sync_path(self._chroot_dir / directory.name)

    def replace_originals(self, copy_hrefs: Collection[str]) -> None:
        for href in copy_hrefs:
            copy, original = self._chroot_dir / href, self._chroot_dir / get_original_href(href)
            if not copy.samefile(original):
                (link := copy.with_name(".link")).unlink(missing_ok=True)
                link_or_copy(copy, link)
                link.replace(original)
        for name in {href.partition("/")[0] for href in copy_hrefs}:
            sync_path(self._chroot_dir / name)

    def delete_unlisted(self, listed_hrefs: Iterable[str], *, only_new: bool = False) -> None:
        """Delete the directories of copies that contain none of `listed_hrefs`."""
        in_use = {href.rpartition("/")[0] for href in listed_hrefs}
        prefix = self.new_directory_name if only_new else COPY_DIRECTORY_PREFIX
        for name in list_subdirectories(self._chroot_dir):
            for copy_name in list_subdirectories(self._chroot_dir / name):
                if copy_name.startswith(prefix) and f"{name}/{copy_name}" not in in_use:
                    remove_tree(self._chroot_dir / name / copy_name)

    def start_grace_period(self) -> None:
        self._switch_time_file.touch()
        os.utime(self._switch_time_file, (time.time(),) * 2)  # not by the clock of an NFS server
        sync_path(self._chroot_dir)

    def restart_grace_period(self) -> None:
        """Keep the unlisted copies for another grace period, if a key change is in progress."""
        if self._switch_time_file.exists():
            self.start_grace_period()

    def is_grace_period_over(self) -> bool:
        try:  # `abs`, because the clock may have been set back
            return abs(time.time() - self._switch_time_file.stat().st_mtime) >= self._grace_period
        except FileNotFoundError:
            return True

    def end_key_change(self) -> None:
        self._switch_time_file.unlink(missing_ok=True)


def get_original_href(href: str) -> str:
    parts = href.split("/")
    is_copy = len(parts) == 3 and parts[1].startswith(COPY_DIRECTORY_PREFIX)
    return f"{parts[0]}/{parts[2]}" if is_copy else href


def include_copies(chroot_dir: Path, paths: Iterable[str]) -> list[str]:
    """Return `paths`, with the hrefs that copies of them can have."""
    hrefs = []
    for path in paths:
        hrefs.append(path)
        name, _, file_name = path.partition("/")
        for copy_name in list_subdirectories(chroot_dir / name) if file_name else ():
            if copy_name.startswith(COPY_DIRECTORY_PREFIX):
                hrefs.append(f"{name}/{copy_name}/{file_name}")
    return hrefs
