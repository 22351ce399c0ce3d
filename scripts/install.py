"""Install what is missing: system packages through apt-get or dnf, and pinned Python packages into .venv.

The host's `python3` runs this script, whatever its version. `.python-version` names the Python of .venv.
"""

from __future__ import annotations

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VENV, PULP_VENV = ROOT / ".venv", ROOT / ".venv-pulp"
PYTHON_VERSION = (ROOT / ".python-version").read_text().strip()

# Profile: its lock file in requirements/, and its groups of system packages.
PROFILES = {
    "run": ("run.txt", ["run"]),
    "dev": ("dev.txt", ["run", "dev"]),
    "vm": ("dev.txt", ["run", "dev", "vm"]),
    "next": ("dev.txt", ["run", "dev", "next"]),
    "sid": ("dev.txt", ["sid"]),
    "pulp": ("dev.txt", ["run", "dev"]),
    "bench": ("bench.txt", ["run", "dev"]),
}
PULP_PROFILES = ("pulp", "bench")  # these also install a Pulp server, whose pins conflict with rpmsmith's
DEBIAN = {
    "run": "bubblewrap cpio dnf elfutils file git gnupg gpg-agent openssh-server patch python3 redis-server "
    "rpm xz-utils",
    "dev": "chromium cmake createrepo-c curl gcc gpgv iproute2 libc6-dev logrotate nginx-light "
    "bzip2 libbz2-dev make mawk passwd pkgconf zlib1g-dev "  # for the test distribution
    "jq openssh-client postgresql procps prometheus rabbitmq-server rsync sudo systemd unzip zypper",
    "next": "mmdebstrap",
    "vm": "e2fsprogs fakeroot mmdebstrap qemu-system-x86",
}
# What `make test-next` has in its root.
DEBIAN["sid"] = (
    (f"{DEBIAN['run']} {DEBIAN['dev']} ca-certificates mount python{PYTHON_VERSION}-venv")
    .replace(" dnf ", " dnf5 ")
    .replace("redis-server", "valkey-server")
)
FEDORA = {
    "run": "bubblewrap cpio findutils git-core gnupg2 openssh-server python3 rpm-build tar util-linux valkey",
    "dev": "chromium cmake createrepo_c curl gcc golang-github-prometheus iproute logrotate nginx "
    "jq openssh-clients postgresql-server procps-ng rabbitmq-server rpm-sign rsync sudo systemd unzip zypper",
    "next": "",
    "vm": "e2fsprogs qemu-img qemu-system-x86-core",
}


def read_output(*command: str | Path) -> str | None:
    """The command's standard output, or None if it fails or does not exist."""
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None


def run_as_root(*command: str) -> None:
    # SYSTEMD_OFFLINE keeps a package from starting its service.
    environment = ["env", "DEBIAN_FRONTEND=noninteractive", "SYSTEMD_OFFLINE=1"]
    subprocess.run(
        [*(["sudo"] if os.geteuid() else []), *environment, *command], check=True, stdin=subprocess.DEVNULL
    )


def list_packages(table: dict[str, str], groups: list[str]) -> list[str]:
    return [name for group in groups for name in table[group].split()]


def install_system_packages(groups: list[str]) -> None:
    if shutil.which("apt-get"):
        status = ("dpkg-query", "-W", "-f=${db:Status-Status}")
        missing = [
            name for name in list_packages(DEBIAN, groups) if read_output(*status, name) != "installed"
        ]
        commands = [
            ("apt-get", "update", "-qq"),
            ("apt-get", "install", "-qq", "--no-install-recommends", "--no-remove", *missing),
        ]
    elif shutil.which("dnf"):
        query = ("rpm", "-q", "--whatprovides")
        missing = [name for name in list_packages(FEDORA, groups) if not read_output(*query, name)]
        commands = [("dnf", "install", "-y", *missing)]
    else:
        print("There is neither apt-get nor dnf. Make sure that you have:", *list_packages(DEBIAN, groups))
        return
    if not missing:
        return
    print("These system packages will be installed:", *missing, flush=True)
    if sys.stdin.isatty() and input("Continue? [Y/n] ").strip().lower() not in ("", "y", "yes"):
        sys.exit("Nothing was installed.")
    previously_enabled = list_enabled_servers()
    for command in commands:
        run_as_root(*command)
    # rpmsmith starts private servers, and needs no sshd on port 22.
    if units := sorted(list_enabled_servers() - previously_enabled):
        run_as_root("systemctl", "disable", *units)


def list_enabled_servers() -> set[str]:
    servers = ("nginx", "postgresql", "prometheus", "rabbitmq", "redis", "ssh", "valkey", "epmd")
    links = Path("/etc/systemd/system").glob("*.wants/*")
    return {link.name for link in links if link.name.startswith(servers)}


def is_required_python(executable: str | Path) -> bool:
    """Whether `executable` has PYTHON_VERSION and can create a virtual environment with pip."""
    probe = "import ensurepip, sys; print(*sys.version_info[:2], sep='.')"
    return read_output(executable, "-c", probe) == PYTHON_VERSION


def find_python() -> str:
    # Every directory is tried, since a version manager's shim exists even for a version that is not active.
    names = (f"python{PYTHON_VERSION}", "python3")
    for candidate in (os.path.join(directory, name) for name in names for directory in os.get_exec_path()):
        if is_required_python(candidate):
            return candidate
    if shutil.which("uv"):
        subprocess.run(["uv", "python", "install", "--no-bin", PYTHON_VERSION], check=True)
        if executable := read_output("uv", "python", "find", "--system", PYTHON_VERSION):
            return executable
    sys.exit(
        f"rpmsmith needs Python {PYTHON_VERSION} with venv: install python{PYTHON_VERSION} "
        f"(Debian: python{PYTHON_VERSION}-venv), or install uv (pipx install uv), which downloads it."
    )


def ensure_venv(venv: Path) -> None:
    if not is_required_python(venv / "bin/python"):
        python = find_python()
        print(f"Creating {venv.name} with {python}", flush=True)
        subprocess.run([python, "-m", "venv", "--clear", venv], check=True)


def install_python_packages(venv: Path, lock: Path) -> None:
    stamp = venv / f"installed-{lock.stem}"
    digest = hashlib.sha256(
        b"".join([bytes(ROOT), lock.read_bytes(), (ROOT / "pyproject.toml").read_bytes()])
    )
    if stamp.exists() and stamp.read_text() == digest.hexdigest():
        return
    print(f"Installing the Python packages of {lock.relative_to(ROOT)} into {venv.name}", flush=True)
    pip = [venv / "bin/python", "-m", "pip", "install", "-q", "--disable-pip-version-check", "--no-deps"]
    subprocess.run([*pip, "-r", lock], check=True)
    if venv == VENV:
        subprocess.run([*pip, "--no-build-isolation", "-e", ROOT], check=True)
    stamp.write_text(digest.hexdigest())


def main() -> None:
    lock_name, groups = PROFILES[sys.argv[1]]
    try:
        ensure_venv(VENV)
        install_system_packages(groups)
        install_python_packages(VENV, ROOT / "requirements" / lock_name)
        if sys.argv[1] in PULP_PROFILES:
            ensure_venv(PULP_VENV)
            install_python_packages(PULP_VENV, ROOT / "requirements/pulp.txt")
    except (subprocess.CalledProcessError, FileNotFoundError) as error:
        sys.exit(f"Installing failed: {error}")


if __name__ == "__main__":
    main()
