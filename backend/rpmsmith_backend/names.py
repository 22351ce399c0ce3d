"""Names that become path components. A valid name cannot escape its parent directory."""

import hashlib
import os
import platform
import re
from dataclasses import dataclass

from rpmsmith_backend.errors import BadRequest

RPM_MAGIC = b"\xed\xab\xee\xdb"  # the first bytes of an RPM file
WORD = r"[A-Za-z0-9_][A-Za-z0-9_.+-]{0,99}"
NAME = r"\w[\w.+-]{0,99}"  # Copr allows any letter in these
OWNER = rf"@?{NAME}"
PROJECT = rf"({OWNER})/((?!\.\.?(?::|$))[\w.+-]{{1,100}})((?::\w[\w.+-]*)*)"
MAX_PROJECT_LENGTH = 240  # bytes, so that it fits in the name of its key's file
MAX_REPO_ID_LENGTH = 180  # so that the names of dnf's cache files, which contain it, are valid
SOURCE_BUILDS = "srpm-builds"  # the chroot name of a Copr source task
CHROOT = rf"{WORD}-[A-Za-z0-9_.]{{1,30}}-[A-Za-z0-9_]{{1,30}}"
# The patterns of a chroot's architecture, and of the RPMs' that it can install.
COMPATIBLE_ARCHES = {
    r"x86_64(_v\d)?": r"x86_64(_v\d)?|amd64|i[3-6]86|athlon",
    "i[3-6]86": "i[3-6]86|athlon",
    r"armhfp|armv\w+": r"armv\w+",
    "ppc64": "ppc",
    "s390x": "s390",
}


@dataclass(frozen=True)
class Project:
    """A project, or one of its side directories such as `tools:pr:7`, which shares its key."""

    owner: str
    name: str
    suffix: str = ""

    @classmethod
    def parse(cls, text: str) -> Project:
        match = re.fullmatch(PROJECT, text)
        if not match:
            raise BadRequest(
                f"{text!r} is not a project name: use user/name, @group/name or user/name:pr:7, "
                "made of letters, digits and _.+-"
            )
        if len(text.encode()) > MAX_PROJECT_LENGTH:
            raise BadRequest(f"the project name {text!r} is longer than {MAX_PROJECT_LENGTH} bytes")
        return cls(*match.groups())

    @property
    def dirname(self) -> str:
        return self.name + self.suffix

    @property
    def main(self) -> Project:
        return Project(self.owner, self.name)

    @property
    def repo_id(self) -> str:
        """The repository id in `short_repo_file`."""
        return _escape_repo_id(f"rpmsmith:{self.owner}:{self.dirname}")

    @property
    def short_repo_file(self) -> str:
        """The name of a .repo file that is the same in every chroot, and may be another project's too."""
        return self.repo_id.removeprefix("rpmsmith:").replace(":", "-")[:250] + ".repo"

    def get_unique_repo_id(self, chroot: str, *, devel: bool) -> str:
        """Return an id that no other repository has. A hash is added if escaping or truncation changes it."""
        name = f"rpmsmith:{self.owner}:{self.dirname}:{chroot}{':devel' * devel}"
        repo_id = _escape_repo_id(name)[:MAX_REPO_ID_LENGTH]
        return name if repo_id == name else f"{repo_id}:{hashlib.sha256(os.fsencode(name)).hexdigest()[:12]}"

    def __str__(self) -> str:
        return f"{self.owner}/{self.dirname}"


def _escape_repo_id(text: str) -> str:
    """Replace the characters that dnf rejects by their code points."""
    return re.sub(r"[^A-Za-z0-9_.:-]", lambda match: f"_{ord(match[0]):x}", text.replace("@", "group_"))


def get_host_chroot() -> str:
    release = platform.freedesktop_os_release()
    return f"{release['ID']}-{release.get('VERSION_ID', 'rolling')}-{os.uname().machine}"


def get_arch(chroot: str) -> str:
    return chroot.rpartition("-")[2]


def is_compatible_arch(rpm_arch: str, chroot_arch: str) -> bool:
    """Whether a chroot's repository may list an RPM."""
    return rpm_arch in ("noarch", "src", chroot_arch) or any(
        re.fullmatch(chroot_pattern, chroot_arch) and re.fullmatch(rpm_pattern, rpm_arch)
        for chroot_pattern, rpm_pattern in COMPATIBLE_ARCHES.items()
    )


def format_result_directory_name(build_id: int, package: str) -> str:
    return f"{build_id:08}-{re.sub(r'[^A-Za-z0-9_.+-]', '_', package)[:100]}"


def format_evr(epoch: int | str | None, version: str, release: str) -> str:
    """An epoch of 0 is printed, since it differs from no epoch."""
    return f"{version}-{release}" if epoch is None else f"{epoch}:{version}-{release}"


def get_source_file_name(source: str) -> str:
    """Return the file name under which rpm searches for the value of a Source or Patch tag."""
    return source.rpartition("/")[2].rpartition("=")[2] if "/" in source else source
