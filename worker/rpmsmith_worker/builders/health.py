"""The results of `rpmsmith doctor`'s checks, and the probes that pools share."""

import platform
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from rpmsmith_backend.store.database import describe_cause
from rpmsmith_worker.claims.cancellation import CancellationToken
from rpmsmith_worker.errors import BuilderLost, BuilderUnfit
from rpmsmith_worker.remote.ssh import SshConnection

CHECK_TIMEOUT = 30
# Each program's package in Debian, and in Fedora.
PACKAGES = {
    "bwrap": ("bubblewrap", "bubblewrap"),
    "cpio": ("cpio", "cpio"),
    "file": ("file", "file"),
    "gpg": ("gnupg", "gnupg2"),
    "gpg-agent": ("gnupg", "gnupg2"),
    "nsenter": ("util-linux", "util-linux"),
    "patch": ("patch", "patch"),
    "python3": ("python3", "python3"),
    "qemu-system-x86_64": ("qemu-system-x86", "qemu-system-x86-core"),
    "redis-server": ("redis-server", "valkey"),
    "rpmbuild": ("rpm", "rpm-build"),
    "setpriv": ("util-linux", "util-linux"),
    "setsid": ("util-linux", "util-linux"),
    "ssh": ("openssh-client", "openssh-clients"),
    "sshd": ("openssh-server", "openssh-server"),
    "xz": ("xz-utils", "xz"),
}


@dataclass
class CheckError(Exception):
    problem: str
    remedy: str


class CheckWarning(CheckError):
    """Builds work, but with a limitation."""


@contextmanager
def suggest_remedy(remedy: str) -> Iterator[None]:
    """Convert any exception of the block, other than a CheckError, to a CheckError with `remedy`."""
    try:
        yield
    except CheckError:
        raise
    except BuilderUnfit as error:
        raise CheckError(str(error), error.remedy) from error
    except Exception as error:  # each library has its own exception classes
        raise CheckError(describe_cause(error) or repr(error), remedy) from error


def list_missing_programs(*programs: str, search_path: str | None = None) -> list[str]:
    return [name for name in programs if not shutil.which(name, path=search_path)]


def require_programs(*programs: str, search_path: str | None = None) -> None:
    if missing := list_missing_programs(*programs, search_path=search_path):
        raise CheckError(f"{', '.join(missing)}: not installed", format_install_command(*missing))


def format_install_command(*programs: str) -> str:
    release = platform.freedesktop_os_release()
    is_debian = "debian" in (release["ID"], *release.get("ID_LIKE", "").split())
    packages = sorted({PACKAGES[name][0 if is_debian else 1] for name in programs})
    return f"sudo {'apt' if is_debian else 'dnf'} install {' '.join(packages)}"


def probe_build_tool(connection: SshConnection, recipe: str) -> str:
    """Return the version or the path of the program that `recipe` runs on the builder."""
    status, output = connection.run_unchecked(f"command -v {recipe}")
    if status:
        raise CheckError(f"the builder has no {recipe}", f"install {recipe} there")
    return connection.run("rpmbuild --version").strip()[:100] if recipe == "rpmbuild" else output.strip()


@contextmanager
def cancel_after(timeout: float) -> Iterator[CancellationToken]:
    cancellation = CancellationToken()
    timer = threading.Timer(
        timeout, cancellation.interrupt, [BuilderLost(f"no response within {timeout:.0f} s")]
    )
    timer.start()
    try:
        yield cancellation
    finally:
        timer.cancel()
