"""The `mock` on PATH, configured with one chroot of the test distribution and its default caches."""

import grp
import os
import pwd
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from tests.support.distribution import BASE_GROUP, get_distribution
from tests.support.distribution_packages import ARCH

# As in mock's Fedora template, but without metadata_expire=0, so that dnf also caches the metadata.
DNF_MAIN_SECTION = """\
[main]
keepcache=1
system_cachedir=/var/cache/dnf
reposdir=/dev/null
obsoletes=1
assumeyes=1
install_weak_deps=0
best=1
protected_packages=
skip_if_unavailable=0
gpgcheck=1
"""


def find_mock_user() -> pwd.struct_passwd | None:
    """mock refuses the root account, so root runs it as a member of the group mock. None for other users."""
    if os.geteuid():
        return None
    for group in grp.getgrall():
        if group.gr_name == "mock" and (members := [name for name in group.gr_mem if name != "root"]):
            return pwd.getpwnam(members[0])
    raise SystemExit("mock refuses the root account, and the group mock has no other member to run it as")


class MockChroot:
    """Keeps its configuration, roots and caches in `directory`, whose parents mock's user must traverse."""

    def __init__(self, directory: Path, metalink_urls: Sequence[str]) -> None:
        self.directory, self.user = directory, find_mock_user()
        self.config_file = directory / "testdistro.cfg"
        directory.mkdir()
        if self.user:
            os.chown(directory, self.user.pw_uid, self.user.pw_gid)
        key_file = shutil.copy(get_distribution().key_file, directory)
        repositories = "".join(
            f"[repo{index}]\nname=repo{index}\nmetalink={url}\ngpgkey=file://{key_file}\n"
            for index, url in enumerate(metalink_urls)
        )
        options = {
            "root": f"testdistro-1-{ARCH}",
            "target_arch": ARCH,
            "releasever": "1",
            "basedir": str(directory / "roots"),
            "cache_topdir": str(directory / "cache"),
            "chroot_setup_cmd": f"install {BASE_GROUP}",
            "package_manager": "dnf4",
            "isolation": "simple",
            "use_bootstrap": False,
            "use_bootstrap_image": False,
            # Debian's rpm would put the database in ~/.rpmdb, where the root's own rpm does not look.
            "installation_rpm_macros": {"%_dbpath": "/usr/lib/sysimage/rpm"},
            "dnf.conf": DNF_MAIN_SECTION + repositories,
        }
        self.config_file.write_text(
            "".join(f"config_opts[{key!r}] = {value!r}\n" for key, value in options.items())
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._run_mock("--scrub=all")

    def create_source_rpm(self, spec_file: Path) -> Path:
        """Use the host's rpmbuild. Given the spec itself, mock would initialize its root twice."""
        source_rpm = self.directory / f"{spec_file.stem}.src.rpm"
        macros = {"_topdir": self.directory / "top", "_srcrpmdir": self.directory}
        definitions = [f"--define={name} {value}" for name, value in macros.items()]
        subprocess.run(["rpmbuild", "-bs", *definitions, spec_file], check=True, capture_output=True)
        return next(self.directory.glob("*-*.src.rpm")).rename(source_rpm)

    def rebuild_source_rpm(self, source_rpm: Path) -> str:
        """Return the text of build.log."""
        results = self.directory / "results"
        self._run_mock("--resultdir", results, "--rebuild", source_rpm)
        build_log = (results / "build.log").read_text()
        shutil.rmtree(results)
        return build_log

    def build_chain(self, source_rpms: Sequence[Path]) -> None:
        """`source_rpms` are in the order of their dependencies, which is mock's best case."""
        repository = self.directory / "chain"
        self._run_mock("--chain", "--localrepo", repository, *source_rpms)
        shutil.rmtree(repository)

    def _run_mock(self, *arguments: str | Path) -> None:
        credentials = {}
        if user := self.user:
            groups = os.getgrouplist(user.pw_name, user.pw_gid)
            credentials = {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": groups}
        command = [shutil.which("mock"), "--root", self.config_file, *arguments]
        result = subprocess.run(command, cwd=self.directory, capture_output=True, text=True, **credentials)
        if result.returncode:
            raise SystemExit(f"mock exited with status {result.returncode}:\n{result.stderr[-4000:]}")
