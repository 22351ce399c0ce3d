"""Run pytest in a Debian sid root, which has the latest rpm, dnf5, GnuPG, OpenSSH and Valkey.

The arguments are pytest's. The root is created on first use. Delete CACHE_DIRECTORY to get newer packages.
"""

from __future__ import annotations

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

from install import DEBIAN, ROOT, VENV, read_output

CACHE_DIRECTORY = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "rpmsmith-sid")
SUDO = ["sudo", "--preserve-env"] if os.geteuid() else []
# mmdebstrap does not read the host's apt configuration, without which the host's mirror may be unusable.
INHERITED_APT_OPTIONS = ("http::Proxy", "https::Proxy", "Check-Date", "Check-Valid-Until")
# With these, pip reaches the same index as on the host.
INHERITED_FILES = ("/etc/hosts", "/etc/pip.conf", "/etc/resolv.conf", "/etc/ssl/certs/ca-certificates.crt")
# The checkout is read-only in the root, so that it gets no files that root owns.
ENVIRONMENT = {
    "HOME": "/root",
    "HYPOTHESIS_STORAGE_DIRECTORY": str(VENV / "hypothesis"),
    "LANG": "C.UTF-8",
    "PATH": "/usr/sbin:/usr/bin",
    "TMPDIR": "/tmp",
}


def find_mirror_arguments() -> list[str]:
    """The host's Debian mirror as a one-element list. An empty list selects mmdebstrap's default."""
    uris = read_output("apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian")
    return (uris or "").split()[:1]


def create_root(root: Path) -> None:
    apt_options = read_output("apt-config", "dump", *(f"Acquire::{name}" for name in INHERITED_APT_OPTIONS))
    partial = root.with_suffix(".partial")
    print(f"Creating a Debian sid root in {root}", flush=True)
    CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    subprocess.run([*SUDO, "rm", "-rf", "--one-file-system", partial], check=True)
    command = ["mmdebstrap", "--variant=apt", f"--include={DEBIAN['sid']}"]
    command += ['--customize-hook=ln -sf dnf5 "$1/usr/bin/dnf"']  # as on Fedora
    command += [f"--aptopt={line}" for line in (apt_options or "").splitlines()]
    subprocess.run([*SUDO, *command, "sid", partial, *find_mirror_arguments()], check=True)
    partial.rename(root)


def build_entry_command(root: Path, venv: Path) -> list[str | Path]:
    """The command prefix that enters `root`, with `venv` mounted over the checkout's .venv.

    The kernel refuses a user namespace inside a chroot, so bwrap pivots the root instead. It also refuses
    a nested /proc if part of the outer one is covered, as by bwrap's --proc, so unshare mounts that.
    """
    command: list[str | Path] = [*SUDO, "unshare", "--pid", "--kill-child", "--mount-proc"]
    command += ["bwrap", "--bind", root, "/", "--dev-bind", "/dev", "/dev", "--tmpfs", "/run"]
    command += ["--bind", "/proc", "/proc", "--bind", "/sys", "/sys"]
    command += ["--ro-bind", ROOT, ROOT, "--bind", venv, VENV, "--chdir", ROOT]
    command += [word for path in INHERITED_FILES for word in ("--ro-bind-try", path, path)]
    command += [word for name, value in ENVIRONMENT.items() for word in ("--setenv", name, value)]
    return command


def main() -> int:
    if not shutil.which("mmdebstrap"):
        sys.exit("`make test-next` needs mmdebstrap, and so a host with apt.")
    root = CACHE_DIRECTORY / "root"
    venv = CACHE_DIRECTORY / f"venv-{hashlib.sha256(bytes(ROOT)).hexdigest()[:12]}"  # one for each checkout
    if not root.exists():
        create_root(root)
    venv.mkdir(exist_ok=True)
    VENV.mkdir(exist_ok=True)
    entry_command = build_entry_command(root, venv)
    install_command = [*entry_command, "python3", "scripts/install.py", "sid"]
    subprocess.run(install_command, check=True, stdin=subprocess.DEVNULL)
    pytest = [VENV / "bin/pytest", "-o", f"cache_dir={VENV}/pytest-cache", *sys.argv[1:]]
    return subprocess.run([*entry_command, *pytest]).returncode


if __name__ == "__main__":
    try:
        sys.exit(main())
    except subprocess.CalledProcessError as error:
        sys.exit(f"Preparing the sid root failed: {error}")
