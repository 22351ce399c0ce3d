"""What the pools of remote hosts share: logging in, the work directory, and the cleanup after a lease."""

import errno
import re
import shlex
import threading
from abc import abstractmethod
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager, suppress
from importlib.resources import files

import paramiko

from rpmsmith_backend.config.pools import RemotePoolConfig
from rpmsmith_backend.states import Code
from rpmsmith_backend.store.tables import Lease
from rpmsmith_backend.system.daemon_log import escape_control_characters
from rpmsmith_worker.builders.base import BuilderRequirements, Pool
from rpmsmith_worker.builders.ssh_config import SshConfig, Tunnel
from rpmsmith_worker.claims.cancellation import CancellationToken
from rpmsmith_worker.errors import BuilderLost, BuilderUnfit, ConnectionLost, TaskEnded
from rpmsmith_worker.remote.ssh import MAX_OUTPUT_SIZE, RemoteProcess, SshConnection, SshCredentials

CLEANUP_SCRIPT = files("rpmsmith_worker.builders").joinpath("cleanup.sh").read_text()
PREPARE_SCRIPT = files("rpmsmith_worker.builders").joinpath("prepare.sh").read_text()
STOP_GRACE_PERIOD = 40  # seconds for a recipe's stop script; copr-rpmbuild-cancel may take over 30
RELEASE_WAIT = 0.7  # seconds that a task waits for a release, which then continues in the background
# A host's locale would translate rpmbuild's output or, if it is missing, make every bash print a warning.
RESET_ENVIRONMENT = "unset ${!LC_@} LANGUAGE TAR_OPTIONS"
START_OF_OUTPUT = "rpmsmith-start-of-output"
LOGIN_REMEDY = "install bash, and give the user a login shell that runs commands"


class MarkedConnection(SshConnection):
    """Its commands and their descendants have a marker that survives setsid and a cleared environment.

    The marker is their limit on file locks, which Linux inherits and shows in /proc but does not enforce.
    """

    marker: int | None = None

    @contextmanager
    def start(self, command: str, terminal: tuple[str, int, int] | None = None) -> Iterator[RemoteProcess]:
        set_marker = f"ulimit -x {self.marker} || exit; " if self.marker else ""
        with super().start(f"{RESET_ENVIRONMENT}; {set_marker}{command}", terminal) as process:
            _skip_startup_output(process, "\r\n" if terminal else "\n")
            yield process

    def format_command(self, command: str) -> str:
        """Run `command` in bash, quoted so that any login shell, even csh or fish, leaves it unchanged."""
        script = f"echo {START_OF_OUTPUT}; {super().format_command(command)}"
        escaped = re.sub(r"['\\!\n]", lambda match: f"\\x{ord(match[0]):02x}", script)
        return f"""exec bash --norc -c 'printf -v script %b "$1"; shift; eval "$script"' bash '{escaped}'"""


def _skip_startup_output(process: RemoteProcess, newline: str) -> None:
    """What the login shell's start-up files print would corrupt logs and tar streams."""
    expected, output = f"{START_OF_OUTPUT}{newline}".encode(), bytearray()
    while not output.endswith(expected):
        if len(output) > MAX_OUTPUT_SIZE:
            raise BuilderUnfit(f"its login shell prints more than {MAX_OUTPUT_SIZE} bytes", LOGIN_REMEDY)
        if not (data := process.read(1 if output else len(expected))):
            status = process.wait_for_exit()
            text = f"{output[-200:].decode(errors='replace')} {process.read_stderr()}".strip()
            raise BuilderUnfit(f"its login shell did not run bash (status {status}): {text!r}", LOGIN_REMEDY)
        output += data


class RemotePool(Pool):
    """A lease's handle has `host` and optionally `port`, and `used` once its work directory may exist."""

    config: RemotePoolConfig
    local = False

    @abstractmethod
    def create_credentials(
        self, lease: Lease, ssh_config: SshConfig, keys: list[paramiko.PKey]
    ) -> SshCredentials:
        """Return the credentials for `keys`, with the driver's policy for host keys."""

    def connect(self, lease: Lease, cancellation: CancellationToken) -> SshConnection:
        connection = self._acquired_connections.pop(lease.id, None)
        if not isinstance(connection, MarkedConnection):
            connection = self.connect_to_host(lease, cancellation)
        try:
            if not lease.handle.get("used"):
                self.update_handle(lease, used=True)
                self.prepare_work_directory(connection, lease)
        except BaseException:
            connection.__exit__()
            raise
        connection.directory, connection.marker = self._get_work_directory(lease), _get_marker(lease)
        return connection

    def prepare_work_directory(self, connection: SshConnection, lease: Lease) -> None:
        """Create the lease's work directory, or raise BuilderUnfit. `rpmsmith doctor` calls this too."""
        arguments = shlex.join([self._get_work_directory(lease), self.config.recipe])
        set_marker = f"ulimit -x {_get_marker(lease)}"
        status, output = connection.run_unchecked(
            f"{set_marker} && LC_ALL=C bash -s {arguments}", [PREPARE_SCRIPT.encode()]
        )
        if status:
            problem, _, remedy = escape_control_characters(output[-500:].strip()).partition("|")
            code = Code.DISK_FULL if status == errno.ENOSPC else Code.BUILDER_LOST
            raise BuilderUnfit(problem, remedy or "correct the limits and start-up files of the user", code)

    def describe_full_disk(self, connection: SshConnection) -> str | None:
        with suppress(BuilderLost):
            _, output = connection.run_unchecked(
                "export LC_ALL=C; head -c 1M /dev/zero >.probe; rm -f .probe"
            )
            if re.search("No space left|quota exceeded", output):
                return f"The disk of {self.config.work_dir} (work_dir) on the builder is full"
        return None

    def connect_as_root(self, lease: Lease, cancellation: CancellationToken) -> SshConnection:
        return self.connect_to_host(lease, cancellation, "root")

    def load_ssh_config(self, lease: Lease, user: str | None = None) -> SshConfig:
        host, port = lease.handle["host"], lease.handle.get("port")
        return SshConfig(self.config.ssh_config, host, user or self.config.user, port)

    def connect_to_host(
        self, lease: Lease, cancellation: CancellationToken, user: str | None = None
    ) -> MarkedConnection:
        ssh_config = cancellation.run(lambda: self.load_ssh_config(lease, user))
        with closing(paramiko.Agent()) as agent:
            credentials = self.create_credentials(lease, ssh_config, ssh_config.load_identities(agent))
            sock = cancellation.run(lambda: ssh_config.open_socket(self.idle_timeout))
            try:
                return MarkedConnection(sock, credentials, cancellation, self.idle_timeout)
            except ConnectionLost as error:
                proxy_stderr = sock.stderr_text if isinstance(sock, Tunnel) else ""
                raise ConnectionLost(f"{error} {proxy_stderr}".strip()) from None

    def clean_up_lease(self, connection: SshConnection, lease: Lease) -> None:
        """Kill the lease's processes, and remove its work directory."""
        arguments = shlex.join(
            [self._get_work_directory(lease), str(_get_marker(lease)), str(STOP_GRACE_PERIOD)]
        )
        connection.run(
            f"bash -s {arguments}",
            [CLEANUP_SCRIPT.encode()],
            timeout=STOP_GRACE_PERIOD + 10 * self.idle_timeout,
        )

    def release_and_delete(self, lease: Lease) -> None:
        """A task, and so a cancel, waits at most RELEASE_WAIT seconds for a slow or unreachable host."""
        release, future = super().release_and_delete, Future[None]()
        if lease.task_id is None:
            return release(lease)

        def run_release() -> None:
            try:
                release(lease)
                future.set_result(None)
            except Exception as error:
                future.set_exception(error)

        # If it fails after the wait, the lease's row remains and the periodic cleanup retries.
        threading.Thread(target=run_release, name="release", daemon=True).start()
        with suppress(TimeoutError):
            future.result(RELEASE_WAIT)
        return None

    def reject_mounts(self, requirements: BuilderRequirements) -> None:
        for mount_point in requirements.mounts:
            raise TaskEnded(
                Code.UNSUPPORTED,
                f"An input cannot appear at {mount_point} on a machine that outlives the build. "
                "Give it a macro instead, or use a sandbox, a qemu pool or the mock recipe",
            )

    def _get_work_directory(self, lease: Lease) -> str:
        return f"{self.config.work_dir.rstrip('/')}/rpmsmith-{lease.id}"


def _get_marker(lease: Lease) -> int:
    return 2**30 + int(lease.id, 16) % 2**30
