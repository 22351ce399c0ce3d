"""The command line of a sandbox: what it can see of the host, and as whom it runs."""

import os
import pwd
import shutil
from contextlib import suppress
from functools import cache
from importlib.resources import files
from pathlib import Path

from rpmsmith_backend.config.installation import Installation
from rpmsmith_backend.states import Code
from rpmsmith_buildroot.cache import Cache
from rpmsmith_osutil.subprocesses import DROP_CAPABILITIES
from rpmsmith_worker.builders.base import BuilderRequirements
from rpmsmith_worker.builders.sandbox_etc import OPENSSL_CONFIG_PATHS, build_etc_arguments
from rpmsmith_worker.errors import BuilderLost, TaskEnded

SYSTEM_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
PROGRAMS = ("bwrap", "sshd", "python3", "rpmbuild", "setsid", "setpriv", "nsenter")
LAYERS_DIRECTORY = "/build/layers"
SYSTEM_DIRECTORIES = ("bin", "sbin", "lib", "lib32", "lib64")
RESERVED_DIRECTORIES = {*SYSTEM_DIRECTORIES, "usr", "etc", "proc", "dev", "build"}
FIXED_ARGUMENTS = """
    --unshare-all --unshare-user --uid 1000 --gid 1000 --hostname builder
    --as-pid-1 --new-session --clearenv --cap-drop ALL
    --ro-bind /usr /usr --proc /proc --dev /dev
    --ro-bind-try /var/lib/rpm /var/lib/rpm --ro-bind-try /var/lib/sgml-base /var/lib/sgml-base
"""
APPARMOR_REMEDY = (
    "AppArmor keeps bwrap from using user namespaces. Copy share/rpmsmith/bwrap.apparmor to "
    "/etc/apparmor.d/bwrap, then: sudo apparmor_parser -r /etc/apparmor.d/bwrap"
)
NAMESPACE_LIMIT_REMEDY = "allow user namespaces: sudo sysctl user.max_user_namespaces=65536"
# A setting below /proc/sys, the value that prevents a sandbox, and the remedy.
BLOCKING_SYSCTLS = (
    ("kernel/apparmor_restrict_unprivileged_userns", "1", APPARMOR_REMEDY),
    ("kernel/unprivileged_userns_clone", "0", "sudo sysctl kernel.unprivileged_userns_clone=1"),
    ("user/max_user_namespaces", "0", NAMESPACE_LIMIT_REMEDY),
)
REMEDIES_BY_ERROR = {
    "Unknown option": "install bubblewrap 0.8 or later",
    "_namespaces exceeded": NAMESPACE_LIMIT_REMEDY,
    "mount proc": "something covers parts of /proc: run the container with --security-opt "
    "systempaths=unconfined (Podman: unmask=ALL), or drop ProtectKernel*= and ProtectHostname= from the unit",
}
DEFAULT_REMEDY = (
    "allow user namespaces (in a container: its seccomp and AppArmor profiles), or use an ssh pool"
)


def find_program(name: str) -> str:
    path = shutil.which(name, path=SYSTEM_PATH)
    if not path:
        raise BuilderLost(f"the sandbox needs {name}, which is not installed; run `rpmsmith doctor`")
    return path


def get_launcher() -> list[str]:
    """Return the prefix of a command that starts bwrap."""
    return [find_program(DROP_CAPABILITIES[0]), *DROP_CAPABILITIES[1:]]


def get_substitute_uid() -> int | None:
    """If the daemon is root, return the sandboxes' uid, from a range that distributions leave unused."""
    return _find_unused_uid() if os.geteuid() == 0 else None


@cache
def _find_unused_uid() -> int:
    return min(set(range(60_578, 61_184)) - {user.pw_uid for user in pwd.getpwall()})


def build_command(
    installation: Installation,
    shared_directory: Path,
    requirements: BuilderRequirements,
    process_limit: int,
    info_fd: int,
) -> list[str]:
    """`shared_directory` has the directories `work`, `tmp`, `var-tmp` and `shm`, and `etc`."""
    launcher, source_root = [*get_launcher(), find_program("setsid"), "-f"], shared_directory
    layers = Cache(installation.build_roots).layers_directory if requirements.has_clean_root else None
    if uid := get_substitute_uid():
        # That uid may be unable to reach the directory, as under /root, so an outer namespace remounts it.
        source_root = Path("/mnt")
        launcher += [
            find_program("bwrap"),
            "--dev-bind",
            "/",
            "/",
            "--bind",
            str(shared_directory),
            str(source_root),
        ]
        if layers:
            launcher += ["--ro-bind", str(layers), str(layers := source_root / "layers")]
        launcher += [find_program("setpriv"), f"--reuid={uid}", f"--regid={uid}", "--clear-groups"]
    arguments = [
        *launcher,
        find_program("bwrap"),
        *FIXED_ARGUMENTS.split(),
        *_build_host_arguments(),
        *_build_masking_arguments(installation),
    ]
    for directory, mount_point in {
        "work": "/build",
        "tmp": "/tmp",
        "var-tmp": "/var/tmp",
        "shm": "/dev/shm",
    }.items():
        arguments += ["--bind", str(source_root / directory), mount_point]
    for name in ("passwd", "group", "hosts", "ssh"):
        arguments += ["--ro-bind", str(source_root / "etc" / name), f"/etc/{name}"]
    for path in filter(os.path.exists, OPENSSL_CONFIG_PATHS):
        arguments += ["--ro-bind", str(source_root / "etc/openssl.cnf"), path]
    for mount_point, directory in requirements.mounts.items():
        if Path(mount_point).parts[1] in RESERVED_DIRECTORIES or mount_point in (
            "/tmp",
            "/var",
            "/var/tmp",
            "/var/lib",
        ):
            raise TaskEnded(
                Code.UNSUPPORTED, f"An input cannot appear at {mount_point}, which the sandbox itself uses"
            )
        arguments += ["--bind", str(source_root / "work" / directory), mount_point]
    # In a clean root, the build is confined by a nested bwrap, which then disables user namespaces.
    arguments += ["--ro-bind", str(layers), LAYERS_DIRECTORY] if layers else ["--disable-userns"]
    init_source = files("rpmsmith_worker.builders").joinpath("sandbox_init.py").read_text()
    arguments += ["--remount-ro", "/dev", "--remount-ro", "/", "--chdir", "/build", "--info-fd", str(info_fd)]
    return [
        *arguments,
        find_program("python3"),
        "-IS",
        "-c",
        init_source,
        find_program("sshd"),
        str(process_limit),
    ]


def read_host_stamp() -> list[int]:
    """Return a value that changes when the host installs a program or replaces a mounted file."""
    stamp = []
    for path in sorted(
        {"/usr/bin", "/var/lib/rpm", *(each for each in _build_host_arguments() if each[0] == "/")}
    ):
        with suppress(OSError):
            stamp.append(os.stat(path).st_ctime_ns)
    return stamp


@cache
def _build_host_arguments() -> list[str]:
    arguments = []
    for path in (Path("/", name) for name in SYSTEM_DIRECTORIES):
        if path.name == "bin" and (shell := Path("/bin/sh").resolve().name) != "bash":
            # rpm runs %(...) with /bin/sh, which specs expect to be bash. /usr stays without submounts.
            arguments += ["--ro-bind", "/bin/", "/bin", "--ro-bind", "/bin/bash", f"/bin/{shell}"]
        elif path.is_symlink():
            arguments += ["--symlink", os.readlink(path), str(path)]
        else:
            arguments += ["--ro-bind-try", str(path), str(path)]
    return [*arguments, *build_etc_arguments(Path("/etc"))]


def _build_masking_arguments(installation: Installation) -> list[str]:
    """Mount an empty tmpfs over each private directory below /usr."""
    private_paths = {
        installation.state_dir,
        installation.shared_dir,
        installation.results,
        installation.private_results,
        Path.home(),
        Path("/home"),
        Path("/usr/local/etc"),
    }
    paths = {path.resolve() for path in private_paths if path.is_dir()}
    paths_below_usr = [
        path for path in paths if Path("/usr") in path.parents and paths.isdisjoint(path.parents)
    ]
    return [
        argument for path in paths_below_usr for argument in ("--tmpfs", str(path), "--remount-ro", str(path))
    ]


def find_remedy(error_message: str, sysctl_directory: Path = Path("/proc/sys")) -> str:
    """Return what the operator can do about a sandbox that failed to start with `error_message`."""
    for fragment, remedy in REMEDIES_BY_ERROR.items():
        if fragment in error_message:
            return remedy
    for name, value, remedy in BLOCKING_SYSCTLS:
        with suppress(OSError):
            if (sysctl_directory / name).read_text().strip() == value:
                return remedy
    return DEFAULT_REMEDY
