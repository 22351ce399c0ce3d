"""The RPMs that pruning has unlisted. They stay for a grace period, for clients with earlier repodata.

The file `PRUNED_LIST` in a result directory names them, so that no scan lists them again. Its mtime is the
start of the grace period. It is deleted with the directory, so it never applies to a later build.
"""

import os
import time
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from rpmsmith_backend.layout import list_subdirectories
from rpmsmith_createrepo.rpm_scanner import PRUNED_LIST, read_pruned_names
from rpmsmith_osutil.files import write_atomically


class PrunedRpms:
    def __init__(self, chroot_dir: Path, grace_period: float) -> None:
        self._chroot_dir, self._grace_period = chroot_dir, grace_period

    def add(self, hrefs: Iterable[str]) -> None:
        """Record `hrefs`, and restart the grace period of their directories."""
        names_by_directory = defaultdict[Path, set[str]](set)
        for href in hrefs:
            if os.path.lexists(rpm := self._chroot_dir / href):
                names_by_directory[rpm.parent].add(rpm.name)
        for directory, names in names_by_directory.items():
            if not names <= (recorded := read_pruned_names(directory)):
                with write_atomically(directory / PRUNED_LIST) as file:
                    file.write(b"\0".join(map(os.fsencode, sorted(names | recorded))))
            os.utime(directory / PRUNED_LIST, (time.time(),) * 2)  # not by the clock of an NFS server

    def get_remaining_times(self) -> dict[str, float]:
        """Return the seconds left of each result directory's grace period, which are 0 once it is over."""
        remaining_times = {}
        for name in list_subdirectories(self._chroot_dir):
            if (path := self._chroot_dir / name / PRUNED_LIST).is_file(follow_symlinks=False):
                age = abs(time.time() - path.stat().st_mtime)  # the clock may have been set back
                remaining_times[name] = max(self._grace_period - age, 0)
        return remaining_times

    def list_hrefs(self, directory_name: str) -> set[str]:
        directory = self._chroot_dir / directory_name
        names = read_pruned_names(directory)
        return {f"{directory_name}/{rpm.name}" for rpm in directory.glob("*.rpm") if rpm.name in names}

    def delete_list(self, directory_name: str) -> None:
        (self._chroot_dir / directory_name / PRUNED_LIST).unlink(missing_ok=True)
