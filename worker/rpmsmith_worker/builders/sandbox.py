"""The default builder: a bubblewrap sandbox on this host, with an sshd of its own.

A sandbox outlives the process that started it. All its state is in its directory, whose file names
must stay the same across upgrades. The build can reach only the subdirectory `box`.
"""

import json
import os
import socket
from contextlib import suppress
from pathlib import Path

from sqlalchemy import select

from rpmsmith_backend.config.pools import PoolConfig, SandboxPoolConfig
from rpmsmith_backend.states import Code, Reason
from rpmsmith_backend.store.database import Database
from rpmsmith_backend.store.tables import Lease
from rpmsmith_buildroot.layers import Layer
from rpmsmith_buildroot.session import Session
from rpmsmith_osutil.boot import get_boot_id
from rpmsmith_osutil.files import remove_tree, shorten_socket_path
from rpmsmith_osutil.subprocesses import CommandError, run_command
from rpmsmith_worker.builders import bubblewrap, keys, sandbox_limits, sandbox_process
from rpmsmith_worker.builders.base import BuilderRequirements, Host
from rpmsmith_worker.builders.health import (
    CHECK_TIMEOUT,
    CheckError,
    CheckWarning,
    format_install_command,
    list_missing_programs,
    require_programs,
    suggest_remedy,
)
from rpmsmith_worker.builders.local import LocalPool
from rpmsmith_worker.builders.sandbox_etc import OPENSSL_CONFIG
from rpmsmith_worker.builders.sandbox_spares import SPARE_LIFETIME, SpareSandboxes, remove_abandoned_spares
from rpmsmith_worker.claims.cancellation import CancellationToken
from rpmsmith_worker.errors import BuilderLost, ConnectionLost, TaskEnded
from rpmsmith_worker.remote.ssh import SshConnection

LAUNCH_TIMEOUT = 60
RPMBUILD_HELPERS = ("cpio", "file", "patch", "xz")
CONTROL_PROCESS_COUNT = 32  # beyond the pool's `processes`, so that sshd can fork whatever the build does
CLEAN_ROOT_REMEDY = (
    "use Linux 5.11 or later, allow nested user namespaces, and keep the state directory on a local "
    "filesystem that is not an overlay (in a container: a volume)"
)
ETC_FILES = {
    # Under its own name, bash would run the build's .bashrc before each of the worker's commands.
    "passwd": "root:*:0:0::/:/bin/false\nbuilder:*:1000:1000::/build/home:/bin/sh\n",
    "group": "root:*:0:\nbuilder:*:1000:\n",
    "hosts": "127.0.0.1 localhost builder\n::1 localhost\n",
    "openssl.cnf": OPENSSL_CONFIG,
    "ssh/sshd_config": f"""\
HostKey /etc/ssh/host_key
AuthorizedKeysFile /etc/ssh/authorized_keys
AuthenticationMethods publickey
DisableForwarding yes
LogLevel ERROR
PermitUserRC no
PidFile none
SetEnv PATH=/usr/bin:/bin:/usr/sbin:/sbin RESERVED_PROCESSES={CONTROL_PROCESS_COUNT}
StrictModes no
UsePAM no
""",
}


class SandboxPool(LocalPool):
    config: SandboxPoolConfig

    def __init__(self, config: PoolConfig, database: Database) -> None:
        super().__init__(config, database)
        self._spares: SpareSandboxes | None = None  # only a worker process has them
        self._probe_outputs: dict[str, tuple[list[int], str]] = {}

    def acquire(
        self, lease: Lease, requirements: BuilderRequirements, cancellation: CancellationToken
    ) -> Host:
        if requirements.network:
            raise TaskEnded(Code.UNSUPPORTED, "A sandbox has no network; use a pool of virtual machines")
        directory = self._get_directory(lease)
        if connection := self._spares and self._spares.take(requirements, directory):
            self._acquired_connections[lease.id] = connection
        else:
            self._start_sandbox(directory, requirements)
        suffix = ", started ahead" if connection else ""
        return Host(f"Sandbox, pool={self.config.name}, lease={lease.id}{suffix}", "localhost")

    def connect(self, lease: Lease, cancellation: CancellationToken) -> SshConnection:
        directory = self._get_directory(lease)
        if connection := self._acquired_connections.pop(lease.id, None):
            connection.set_cancellation(cancellation)
        else:
            connection = self._connect_to_sandbox(directory, cancellation)
        connection.local_directory = directory / "box/work"
        return connection

    def run_probe(self, connection: SshConnection, command: str) -> str:
        """Every sandbox has the host's programs, so the output changes only with them."""
        stamp = bubblewrap.read_host_stamp()
        stored_stamp, output = self._probe_outputs.get(command, (None, ""))
        if stamp != stored_stamp:
            self._probe_outputs[command] = stamp, (output := connection.run(command))
        return output

    def mount_layers(
        self, lease: Lease, session: Session, layers: list[Layer], cancellation: CancellationToken
    ) -> list[str]:
        return [f"{bubblewrap.LAYERS_DIRECTORY}/{layer.relative_root}" for layer in layers]

    def start_monitoring(self) -> None:
        sandbox_limits.start_monitors(self.installation, self.config)
        self._spares = SpareSandboxes(self.installation.builders, self._start_spare)

    def stop_builder(self, lease: Lease, reason: Reason) -> None:
        sandbox_process.stop_sandbox(self._get_directory(lease), reason)

    def get_stop_reason(self, lease: Lease) -> Reason | None:
        return sandbox_process.read_stop_reason(self._get_directory(lease))

    def release(self, lease: Lease) -> None:
        sandbox_process.kill_sandbox(self._get_directory(lease))
        if self._spares and not self.is_retired:
            self._spares.replenish()

    def run_maintenance(self) -> None:
        """Remove the directories of released sandboxes, which may be too large for a task to wait for."""
        remove_abandoned_spares(self.installation.builders)
        directories = list(self.installation.builders.glob("sandbox-*"))
        if not directories:
            return
        leases = self.database.read_with_retry(lambda session: session.scalars(select(Lease)).all())
        leases_by_directory = {self._get_directory(lease): lease for lease in leases}
        for directory in directories:
            if not (lease := leases_by_directory.get(directory)):
                sandbox_process.kill_sandbox(directory)
                remove_tree(directory)
            elif lease.task_id is None and lease.pool != self.key:  # the pool or the host was renamed
                self.release_and_delete(lease)

    def check_health(self, target: str) -> str:
        require_programs(*bubblewrap.PROGRAMS, search_path=bubblewrap.SYSTEM_PATH)
        with suggest_remedy(bubblewrap.DEFAULT_REMEDY):
            try:
                detail = (
                    f"started a sandbox, which has {self.probe_builder(CHECK_TIMEOUT, CLEAN_ROOT_REMEDY)}"
                )
            except BuilderLost as error:
                raise CheckError(str(error), bubblewrap.find_remedy(str(error))) from None
        if missing := list_missing_programs(*RPMBUILD_HELPERS, search_path=bubblewrap.SYSTEM_PATH):
            problem = f"{detail}, but not {', '.join(missing)}, which rpmbuild needs for most specs"
            raise CheckWarning(problem, format_install_command(*missing))
        return detail

    def _start_spare(self, directory: Path, requirements: BuilderRequirements, pipe_fd: int) -> SshConnection:
        self._start_sandbox(directory, requirements, pipe_fd)
        return self._connect_to_sandbox(directory, CancellationToken())

    def _start_sandbox(
        self, directory: Path, requirements: BuilderRequirements, spare_fd: int | None = None
    ) -> None:
        self._create_files(directory, requirements)
        with (
            socket.socket(socket.AF_UNIX) as listener,
            shorten_socket_path(directory / "ssh") as address,
            (directory / "info").open("r+b") as info,
            (directory / "log").open("wb") as log,
        ):
            listener.bind(address)
            listener.listen()
            argv = self._build_command(directory, requirements, info.fileno())
            try:
                run_command(
                    [*argv, str(spare_fd), str(SPARE_LIFETIME)] if spare_fd else argv,
                    timeout=LAUNCH_TIMEOUT,
                    stdin=listener.fileno(),
                    output=log.fileno(),
                    pass_fds=[info.fileno(), *filter(None, [spare_fd])],
                    env={},
                )
            except CommandError as error:
                raise BuilderLost(f"the sandbox's launcher {error.outcome}. {_read_log(directory)}") from None

    def _connect_to_sandbox(self, directory: Path, cancellation: CancellationToken) -> SshConnection:
        try:
            client_key, host_key = json.loads((directory / "keys").read_text())
            ssh = SshConnection(
                sandbox_process.connect_socket(directory),
                keys.create_credentials("builder", client_key, host_key),
                cancellation,
                self.idle_timeout,
            )
        except (OSError, ValueError, ConnectionLost) as error:
            if sandbox_process.is_listening(directory):
                raise ConnectionLost(str(error)) from None
            raise BuilderLost(f"the sandbox has exited. {_read_log(directory)}".strip()) from None
        ssh.directory = "/build"
        return ssh

    def _build_command(self, directory: Path, requirements: BuilderRequirements, info_fd: int) -> list[str]:
        process_limit = self.config.processes + CONTROL_PROCESS_COUNT
        return bubblewrap.build_command(
            self.installation, directory / "box", requirements, process_limit, info_fd
        )

    def _get_directory(self, lease: Lease) -> Path:
        return self.installation.builders / f"sandbox-{lease.id}"

    def _create_files(self, directory: Path, requirements: BuilderRequirements) -> None:
        shared_directory, client_key, host_key = (
            directory / "box",
            keys.generate_key_pair(),
            keys.generate_key_pair(),
        )
        names = ["work/home", "tmp", "var-tmp", "shm", "etc/ssh"]
        for name in names + [f"work/{name}" for name in requirements.mounts.values()]:
            (shared_directory / name).mkdir(parents=True, exist_ok=True)
        for name, text in {
            **ETC_FILES,
            "ssh/host_key": host_key.private,
            "ssh/authorized_keys": client_key.public,
        }.items():
            (shared_directory / "etc" / name).write_text(text)
        (shared_directory / "etc/ssh/host_key").chmod(0o600)
        (directory / "keys").write_text(json.dumps([client_key.private, host_key.public]))
        (directory / "boot").write_text(get_boot_id())
        sandbox_limits.store_limits(directory, self.config)
        sandbox_process.allocate_files(directory)
        if uid := bubblewrap.get_substitute_uid():
            for path in (shared_directory, *shared_directory.rglob("*")):
                os.chown(path, uid, uid)


def _read_log(directory: Path) -> str:
    with suppress(OSError), (directory / "log").open("rb") as log:
        return log.read(500).decode(errors="replace")
    return ""
