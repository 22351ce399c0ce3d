"""One QEMU virtual machine. It can outlive the process that booted it.

All its state is in its directory, whose file names must stay the same across upgrades.
"""

import fcntl
import json
import os
import shutil
import signal
import socket
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from pathlib import Path

from rpmsmith_backend.config.pools import QemuPoolConfig
from rpmsmith_osutil.subprocesses import CommandError, run_command
from rpmsmith_worker.builders import keys, qmp
from rpmsmith_worker.claims.cancellation import CancellationToken
from rpmsmith_worker.errors import BuilderLost, ConnectionLost
from rpmsmith_worker.remote.ssh import SshConnection

DISK, KERNEL, INITRD = "disk", "kernel", "initrd"  # the files of an image
QEMU = "qemu-system-x86_64"
LAUNCHER_SCRIPT = files("rpmsmith_worker.builders").joinpath("run_qemu.sh").read_text()
LAUNCH_TIMEOUT = 60
EXIT_TIMEOUT = 10
DEFAULT_MEMORY = 2 * 2**30
READY_MARKER = b"rpmsmith: ready"
WARM_UP_COMMAND = "rpmbuild --version; rpm -q rpm; mkdir -p /tmp; tar -cf - /dev/null | tar -tf - | cat"
NO_LEASE = "nobody"  # the lease id of a VM that is being destroyed
KERNEL_OPTIONS = "root=/dev/vda rw init=/sbin/rpmsmith-init console=ttyS0 quiet panic=-1 net.ifnames=0"
# The emulator can reuse the code that it has translated only where addresses stay the same.
EMULATED_KERNEL_OPTIONS = f"{KERNEL_OPTIONS} norandmaps mitigations=off"
FIXED_ARGUMENTS = """
    -M q35 -nodefaults -no-user-config -no-reboot -display none -serial stdio
    -sandbox on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny
    -qmp unix:qmp,server=on,wait=off -device virtio-scsi-pci,id=scsi
    -device virtio-rng-pci -device virtio-net-pci,netdev=net,romfile=
    -fw_cfg name=opt/rpmsmith/host_key,file=host_key
    -fw_cfg name=opt/rpmsmith/authorized_keys,file=authorized_keys
"""


@dataclass(frozen=True)
class Vm:
    directory: Path

    def boot(self, config: QemuPoolConfig, has_network: bool, parent_pipe: int = subprocess.DEVNULL) -> None:
        """Start QEMU. When the write end of `parent_pipe` closes, the VM exits unless it has a lease."""
        client_key, host_key = keys.generate_key_pair(), keys.generate_key_pair()
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        argv = _build_command(config, port, has_network)
        (self.directory / "host_key").write_text(host_key.private)
        (self.directory / "authorized_keys").write_text(client_key.public)
        (self.directory / "access").write_text(json.dumps([port, client_key.private, host_key.public]))
        # Every process of the VM inherits this lock, so it is free exactly when none is left.
        with (self.directory / "alive").open("ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            try:
                run_command(
                    ["setsid", "-f", "bash", "-c", LAUNCHER_SCRIPT, "rpmsmith-qemu", *argv],
                    timeout=LAUNCH_TIMEOUT,
                    cwd=self.directory,
                    env={"PATH": os.defpath, "TMPDIR": str(self.directory)},
                    stdin=parent_pipe,
                    output=subprocess.DEVNULL,
                    pass_fds=[lock.fileno()],
                )
            except CommandError as error:
                raise BuilderLost(f"QEMU's launcher {error.outcome}") from None

    def try_assign(self, lease_id: str) -> bool:
        """Atomically assign the VM to `lease_id`. Return False if it has a lease or has been destroyed."""
        with suppress(FileExistsError, FileNotFoundError):
            (self.directory / "lease").symlink_to(lease_id)
            return True
        return False

    @property
    def lease_id(self) -> str | None:
        with suppress(FileNotFoundError):
            return os.readlink(self.directory / "lease")
        return None

    @property
    def is_running(self) -> bool:
        try:
            with (self.directory / "alive").open("rb") as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    @property
    def is_ready(self) -> bool:
        return READY_MARKER in self._read_file("console")

    @property
    def output_tail(self) -> str:
        lines = (self._read_file("console") + self._read_file("errors")).decode(errors="replace").splitlines()
        return " | ".join(line.strip() for line in lines[-6:])[-600:]

    def connect(self, user: str, cancellation: CancellationToken, idle_timeout: float) -> SshConnection:
        try:
            port, client_key, host_key = json.loads((self.directory / "access").read_text())
            connection = socket.create_connection(("127.0.0.1", port), idle_timeout)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            return SshConnection(
                connection, keys.create_credentials(user, client_key, host_key), cancellation, idle_timeout
            )
        except (OSError, ConnectionLost) as error:
            if self.is_running:
                raise ConnectionLost(str(error)) from None
            raise BuilderLost(f"the VM has exited. {self.output_tail}".strip()) from None

    @property
    def is_warm(self) -> bool:
        return (self.directory / "warm").exists()

    def warm_up(self, idle_timeout: float) -> None:
        """Run a task's first commands, to fill the page cache and the emulator's translation cache."""
        for _ in range(2):
            with (
                suppress(BuilderLost),
                self.connect("builder", CancellationToken(), idle_timeout) as connection,
            ):
                connection.run_unchecked(WARM_UP_COMMAND)
        with suppress(FileNotFoundError):
            (self.directory / "warm").touch()

    def attach_disk(self, image: Path, timeout: float) -> int:
        """Hot-plug `image` as a read-only SCSI disk, and return its LUN. Safe to repeat."""
        with (self.directory / "disks").open("a+") as file:
            file.seek(0)
            if image.name not in (names := file.read().split()):
                names.append(image.name)
                print(image.name, file=file)
        lun = names.index(image.name)
        node = {"node-name": f"layer{lun}", "driver": "file", "filename": str(image), "read-only": True}
        device = {"driver": "scsi-hd", "id": f"disk{lun}", "drive": f"layer{lun}", "scsi-id": 0, "lun": lun}
        qmp.execute_commands(
            self.directory / "qmp", [("blockdev-add", node), ("device_add", device)], timeout
        )
        return lun

    def destroy(self) -> None:
        deadline = time.monotonic() + EXIT_TIMEOUT
        while self.is_running:
            if time.monotonic() > deadline:
                raise TimeoutError(
                    f"the processes of {self.directory.name} did not exit within {EXIT_TIMEOUT} s"
                )
            with suppress(ValueError, ProcessLookupError):  # a VM that is starting has no group yet
                os.killpg(int(self._read_file("group")), signal.SIGKILL)
            time.sleep(0.01)
        shutil.rmtree(self.directory, ignore_errors=True)

    def _read_file(self, name: str) -> bytes:
        with suppress(FileNotFoundError):
            return (self.directory / name).read_bytes()
        return b""


@cache
def has_kvm() -> bool:
    """Without VT-x or AMD-V, /dev/kvm runs only paravirtualized kernels, and others hang."""
    flags = Path("/proc/cpuinfo").read_text().split()
    return os.access("/dev/kvm", os.R_OK | os.W_OK) and ("vmx" in flags or "svm" in flags)


def get_image_version(config: QemuPoolConfig) -> int:
    """Return a number that changes when the image is rebuilt."""
    try:
        return max((config.image / name).stat().st_mtime_ns for name in (DISK, KERNEL, INITRD))
    except OSError as error:
        raise BuilderLost(f"{error.filename}: {error.strerror}; `rpmsmith image` creates an image") from None


def _build_command(config: QemuPoolConfig, port: int, has_network: bool) -> list[str]:
    get_image_version(config)
    if not (qemu := shutil.which(QEMU)):
        raise BuilderLost(f"the pool needs {QEMU}, which is not installed")
    disk = str(config.image / DISK).replace(",", ",,")
    return [
        qemu,
        *FIXED_ARGUMENTS.split(),
        *("-smp", str(config.cpus), "-m", f"{(config.memory or DEFAULT_MEMORY) >> 20}M"),
        *("-kernel", str(config.image / KERNEL), "-initrd", str(config.image / INITRD)),
        *("-accel", "kvm" if has_kvm() else "tcg", "-cpu", "max"),
        *("-append", KERNEL_OPTIONS if has_kvm() else EMULATED_KERNEL_OPTIONS),
        # The overlay is an unlinked file in TMPDIR, so it is freed when QEMU exits.
        *("-drive", f"file={disk},format=raw,if=virtio,snapshot=on"),
        *(
            "-netdev",
            f"user,id=net,restrict={'off' if has_network else 'on'},hostfwd=tcp:127.0.0.1:{port}-:22",
        ),
    ]
