"""`rpmsmith image`: create the image of a qemu pool."""

import os
import platform
import shlex
import shutil
import signal
import tempfile
from argparse import Namespace
from importlib.resources import as_file, files
from pathlib import Path

from pydantic import ByteSize, TypeAdapter, ValidationError

from rpmsmith_backend.errors import BadRequest, RpmsmithError
from rpmsmith_backend.names import get_host_chroot
from rpmsmith_osutil.subprocesses import CommandError, run_command
from rpmsmith_worker.builders.vm import DISK, INITRD, KERNEL

SYSTEM_PACKAGES = (
    "linux-image-cloud-amd64",
    "bubblewrap",
    "initramfs-tools",
    "iproute2",
    "mount",
    "openssh-server",
    "procps",
)
BUILD_TOOLS = (
    "rpm",
    "cpio",
    "elfutils",
    "gcc",
    "g++",
    "make",
    "patch",
    "file",
    "gawk",
    "bzip2",
    "xz-utils",
    "unzip",
    "zstd",
)
HOST_PROGRAMS = ("apt-get", "mmdebstrap", "fakeroot", "mke2fs")
SEARCH_PATH = f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin"
MIN_SIZE = 2 * 2**30
QUERY_TIMEOUT, STEP_TIMEOUT = 120, 6 * 3600

# The host's network settings and sshd's keys must not be copied into the image.
CUSTOMIZE_SCRIPT = """
chroot "$1" useradd --no-create-home --home-dir /build --shell /bin/bash --password '*' builder
chroot "$1" install -d -o builder -g builder /build
chroot "$1" usermod --password '*' root
chmod 755 "$1/sbin/rpmsmith-init"
rm -f "$1"/etc/ssh/ssh_host_* "$1/etc/hostname"
echo 'nameserver 10.0.2.3' >"$1/etc/resolv.conf"
echo '127.0.0.1 localhost builder' >"$1/etc/hosts"
"""
# Under fakeroot, so that the files keep their owners whoever runs this.
PACK_SCRIPT = f"""
mkdir root && tar -xpf root.tar --numeric-owner -C root && rm root.tar
mv root/boot/vmlinuz-* {KERNEL} && mv root/boot/initrd.img-* {INITRD}
mke2fs -q -t ext4 -O ^has_journal -d root {DISK} "$0"k >/dev/null
"""


def create_image(options: Namespace) -> None:
    target, size = Path(options.file).absolute(), _parse_size(options.size)
    if target.exists() and not (target.is_dir() and {*os.listdir(target)} <= {DISK, KERNEL, INITRD}):
        raise BadRequest(f"{options.file} exists and is not an image")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the running step is stopped
    os_release = platform.freedesktop_os_release()
    if (os_release["ID"], platform.machine()) != ("debian", "x86_64"):
        raise RpmsmithError(
            "this command needs Debian on x86_64; docs/builders.md describes the image format"
        )
    if missing := [program for program in HOST_PROGRAMS if not shutil.which(program, path=SEARCH_PATH)]:
        raise RpmsmithError(f"{missing[0]} is missing: apt-get install mmdebstrap fakeroot e2fsprogs")
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".image-", dir=target.parent) as work_directory:
        _bootstrap_root(os_release["VERSION_CODENAME"], options.packages, Path(work_directory))
        _run_step(["fakeroot", "sh", "-ec", PACK_SCRIPT, str(size >> 10)], Path(work_directory))
        target.mkdir(exist_ok=True)
        for name in (KERNEL, INITRD, DISK):  # a running VM keeps the disk that it opened
            Path(work_directory, name).replace(target / name)
    print(
        f'[[pools]]\nname = "vms"\ndriver = "qemu"\nimage = "{target}"\n'
        f'chroots = ["{get_host_chroot()}", "*"]'
    )


def _parse_size(text: str) -> int:
    try:
        size = TypeAdapter(ByteSize).validate_python(text)
    except ValidationError:
        raise BadRequest(f"--size: {text!r} is not a size such as '20 GiB'") from None
    if size < MIN_SIZE:
        raise BadRequest(f"--size: an image needs at least {MIN_SIZE >> 30} GiB")
    return size


def _bootstrap_root(suite: str, packages: list[str], work_directory: Path) -> None:
    with as_file(files("rpmsmith_worker.builders").joinpath("vm_init.sh")) as init:
        options = [
            "--variant=apt",
            f"--include={','.join((*SYSTEM_PACKAGES, *BUILD_TOOLS, *packages))}",
            *(f"--aptopt={line}" for line in _query_apt("apt-config", "dump", "--no-empty", "Acquire")),
            f"--customize-hook=upload {shlex.quote(str(init))} /sbin/rpmsmith-init",
            f"--customize-hook=set -e{CUSTOMIZE_SCRIPT}",
            '--customize-hook=rm "$1/etc/apt/apt.conf.d/99mmdebstrap"',  # it may hold a proxy's password
        ]
        _run_step(["mmdebstrap", *options, suite, "root.tar", *_list_apt_sources()], work_directory)


def _list_apt_sources() -> list[str]:
    """Return the distribution's own repositories, at the mirrors that this host uses."""
    line_format = "deb $(REPO_URI) $(RELEASE) $(COMPONENT)"
    lines = _query_apt(
        "apt-get", "indextargets", "--format", line_format, "Created-By: Packages", "Origin: Debian"
    )
    if not lines:
        raise RpmsmithError("apt knows none of Debian's repositories; run `apt-get update` first")
    return list(dict.fromkeys(lines))


def _query_apt(*argv: str) -> list[str]:
    try:
        return run_command(argv, timeout=QUERY_TIMEOUT).decode().splitlines()
    except CommandError as error:
        raise RpmsmithError(str(error)) from None


def _run_step(argv: list[str], directory: Path) -> None:
    env = {**os.environ, "PATH": SEARCH_PATH}
    try:
        # mmdebstrap needs the grace period to unmount and remove its temporary root.
        run_command(argv, timeout=STEP_TIMEOUT, cwd=directory, output=2, env=env, grace_period=60)
    except CommandError as error:
        raise RpmsmithError(
            f"{argv[0]} {error.outcome}, so no image was created; its output is above"
        ) from None
