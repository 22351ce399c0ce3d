"""A small signed RPM distribution in Fedora's layout, and extra repositories for it.

The base is the comps group `buildsys-build`, and %dist is `.td1`. Outside the base are gcc, make, zlib-devel,
bzip2-devel, shadow-utils, systemd-rpm-macros and testdaemon. gcc recommends zlib-devel.
"""

import functools
import hashlib
import os
import shutil
import subprocess
from collections.abc import Iterable
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Literal

from rpmsmith_osutil.files import remove_tree
from rpmsmith_osutil.locks import lock_file
from tests.support.distribution_packages import (
    ARCH,
    DebianPackage,
    create_package_specs,
    list_debian_packages,
    render_comps,
)
from tests.support.distribution_repository import PackageSpec, build_rpm, generate_key, write_repodata

BASE_GROUP = "@buildsys-build"
REPOSITORY_PATH = f"releases/1/Everything/{ARCH}/os"


@dataclass(frozen=True)
class Distribution:
    directory: Path
    """Shared by all test runs, so it must not be modified. See `link_into`."""

    @property
    def repository_directory(self) -> Path:
        return self.directory / REPOSITORY_PATH

    @property
    def key_file(self) -> Path:
        return self.directory / "RPM-GPG-KEY-testdistro"

    @property
    def secret_key_file(self) -> Path:
        return self.directory / "testdistro-secret.asc"

    @property
    def other_key_file(self) -> Path:
        """The public key for `create_repository(signed="other")`."""
        return self.directory / "RPM-GPG-KEY-other"

    @property
    def other_secret_key_file(self) -> Path:
        return self.directory / "other-secret.asc"

    def link_into(self, mirror_directory: Path) -> Path:
        """Link `releases` into `mirror_directory`, which can hold other repositories too, and return it."""
        mirror_directory.mkdir(parents=True, exist_ok=True)
        (mirror_directory / "releases").symlink_to(self.directory / "releases")
        return mirror_directory


@functools.cache
def get_distribution() -> Distribution:
    """Return the distribution from the user's cache directory, building it if its inputs have changed."""
    if not shutil.which("dpkg-query"):
        raise RuntimeError(
            "the test distribution is made from Debian packages, but dpkg-query is not on PATH"
        )
    debian_packages = list_debian_packages()
    digest = hashlib.sha256(repr([debian_packages, version("rpm-rs"), version("createrepo_c")]).encode())
    for source_file in sorted(Path(__file__).parent.glob("distribution*.py")):
        digest.update(source_file.read_bytes())
    cache_directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "rpmsmith-tests")
    cache_directory.mkdir(parents=True, exist_ok=True)
    directory = cache_directory / f"distribution-{digest.hexdigest()[:16]}"
    with lock_file(directory.with_suffix(".lock")):
        if not directory.exists():
            partial_directory = directory.with_suffix(".partial")
            remove_tree(partial_directory)
            _build_distribution(Distribution(partial_directory), debian_packages)
            partial_directory.rename(directory)
    return Distribution(directory)


def _build_distribution(distribution: Distribution, debian_packages: list[DebianPackage]) -> None:
    distribution.repository_directory.mkdir(parents=True)
    generate_key("Test Distribution <td@example.org>", distribution.key_file, distribution.secret_key_file)
    generate_key("Other <other@example.org>", distribution.other_key_file, distribution.other_secret_key_file)
    for spec in create_package_specs(debian_packages):
        build_rpm(spec, distribution.repository_directory, distribution.secret_key_file)
    write_repodata(distribution.repository_directory, "zst", render_comps())
    subprocess.run(["chmod", "-R", "a+rX", distribution.directory], check=True)


def create_repository(
    directory: Path,
    specs: Iterable[PackageSpec],
    *,
    signed: bool | Literal["other"] = True,
    compression: Literal["gz", "xz", "zst"] = "gz",
) -> list[Path]:
    """Build `specs` into `directory`, index all of its RPMs, and return the paths of the new ones.

    `signed` selects the distribution's key, no signature, or the key of `Distribution.other_key_file`.
    `compression` is that of the repodata.
    """
    distribution = get_distribution()
    keys = {True: distribution.secret_key_file, False: None, "other": distribution.other_secret_key_file}
    rpm_files = [build_rpm(spec, directory, keys[signed]) for spec in specs]
    write_repodata(directory, compression)
    return rpm_files
