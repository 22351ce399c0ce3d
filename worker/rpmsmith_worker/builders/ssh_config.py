"""The connection settings for a host. OpenSSH parses the ssh_config, and connects through jump hosts."""

import os
import pwd
import re
import signal
import socket
import subprocess
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import paramiko
from paramiko.pkey import UnknownKeyType

from rpmsmith_osutil.subprocesses import CommandError, run_command
from rpmsmith_worker.errors import BuilderLost, ConnectionLost

COMMAND_TIMEOUT = 30
RSA_SIGNATURES = ("rsa-sha2-512", "rsa-sha2-256")


class SshConfig:
    def __init__(self, config: Path | None, host: str, user: str | None, port: int | None = None) -> None:
        self._ssh = ["ssh", *(["-F", str(config)] if config else [])]
        options = [*(["-l", user] if user else []), *(["-p", str(port)] if port else [])]
        try:
            output = _run_openssh([*self._ssh, "-G", *options, "--", host])
        except CommandError as error:
            raise BuilderLost(f"the SSH configuration is unusable: {error.stderr}") from None
        self._settings = defaultdict[str, list[str]](list)
        for line in output.splitlines():
            name, _, value = line.partition(" ")
            self._settings[name].append(value)
        self.address, self.port, self.user = (
            self._get_setting("hostname"),
            int(self._get_setting("port")),
            self._get_setting("user"),
        )
        account, local_host = pwd.getpwuid(os.getuid()), socket.gethostname()
        self._tokens = {"%": "%", "h": self.address, "n": host, "p": str(self.port), "r": self.user}
        self._tokens |= {"d": account.pw_dir, "i": str(account.pw_uid), "u": account.pw_name}
        self._tokens |= {
            "k": self._get_setting("hostkeyalias") or host,
            "l": local_host,
            "L": local_host.partition(".")[0],
        }
        self._known_hosts_name = self._get_setting("hostkeyalias") or (
            self.address if self.port == 22 else f"[{self.address}]:{self.port}"
        )

    def open_socket(self, timeout: float) -> socket.socket:
        destination = f"[{self.address}]:{self.port}"
        if jumps := self._get_setting("proxyjump"):
            earlier_jumps, _, last_jump = jumps.rpartition(",")
            options = ["-oBatchMode=yes", f"-oServerAliveInterval={int(timeout) + 1}"]
            options += ["-J", earlier_jumps] if earlier_jumps else []
            return Tunnel([*self._ssh, *options, "-W", destination, "--", f"ssh://{last_jump}"])
        if command := self._get_setting("proxycommand"):
            return Tunnel(["sh", "-c", self._expand_tokens(command)])
        try:
            connection = socket.create_connection((self.address, self.port), timeout)
        except OSError as error:
            raise ConnectionLost(f"cannot connect to {destination}: {error.strerror or error}") from None
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return connection

    def load_identities(self, agent: paramiko.Agent) -> list[paramiko.PKey]:
        """Return the keys in the identity files, with their certificates, and then the agent's keys."""
        names = map(os.path.expandvars, map(self._expand_tokens, self._settings["identityfile"]))
        paths = [Path(os.path.expanduser(name)) for name in names]
        keys, public_keys = [], ""
        for path in paths:
            with suppress(OSError):
                public_keys += Path(f"{path}.pub".replace(".pub.pub", ".pub")).read_text()
            # The file is missing, or encrypted with a passphrase.
            with suppress(OSError, ValueError, TypeError, paramiko.SSHException, UnknownKeyType):
                keys.append(paramiko.PKey.from_path(path))
        allows_any_key = self._get_setting("identitiesonly") != "yes"
        return keys + [key for key in agent.get_keys() if allows_any_key or key.get_base64() in public_keys]

    def load_known_hosts(self) -> KnownHosts:
        files = [*self._get_paths("userknownhostsfile"), *self._get_paths("globalknownhostsfile")]
        accepts_new = self._get_setting("stricthostkeychecking") in ("accept-new", "false")
        return KnownHosts(self._known_hosts_name, files, accepts_new)

    def _get_paths(self, name: str) -> list[Path]:
        """`ssh -G` joins them with spaces, and does not quote the spaces within one."""
        names = re.split(" (?=[/~])", self._get_setting(name))
        return [Path(os.devnull if path == "none" else os.path.expanduser(path)) for path in names]

    def _get_setting(self, name: str) -> str:
        return "".join(self._settings[name][:1])

    def _expand_tokens(self, text: str) -> str:
        return re.sub("%(.)", lambda token: self._tokens.get(token[1], token[0]), text)


class KnownHosts:
    """The entries of the known_hosts files for one host."""

    def __init__(self, name: str, files: list[Path], accepts_new: bool) -> None:
        self._name, self._files, self._accepts_new = name, files, accepts_new
        lines = []
        for file in filter(Path.is_file, files):
            with suppress(CommandError):  # the file has no entry for the host
                output = _run_openssh(["ssh-keygen", "-F", name, "-f", str(file)])
                lines += [line.split() for line in output.splitlines() if not line.startswith("#")]
        self._revoked = {fields[3] for fields in lines if fields[0] == "@revoked"}
        self._has_authority = any(fields[0] == "@cert-authority" for fields in lines)
        self._types = {fields[2]: fields[1] for fields in lines if not fields[0].startswith("@")}

    @property
    def types(self) -> list[str]:
        names = list(self._types.values())
        return [*names, *RSA_SIGNATURES] if "ssh-rsa" in names else names

    def is_trusted(self, key: paramiko.PKey) -> bool:
        if key.get_base64() in self._revoked:
            return False
        if self._types:
            return key.get_base64() in self._types
        if self._has_authority or not self._accepts_new:
            raise BuilderLost(f"its host key {key.fingerprint} is unknown: add {self._name} to known_hosts")
        try:
            self._files[0].parent.mkdir(mode=0o700, exist_ok=True)
            with self._files[0].open("a") as file:
                file.write(f"\n{self._name} {key.get_name()} {key.get_base64()}\n")
        except OSError as error:  # otherwise every later key would be accepted as new
            raise BuilderLost(f"its host key cannot be recorded: {error}") from None
        return True


class Tunnel(socket.socket):
    """A socket to the standard streams of a proxy command, which `close` kills."""

    def __init__(self, argv: list[str]) -> None:
        local_end, child_end = socket.socketpair()
        super().__init__(fileno=local_end.detach())
        self.stderr_text = ""  # set by `close`
        with child_end:
            self._process = subprocess.Popen(
                argv,
                stdin=child_end.fileno(),
                stdout=child_end.fileno(),
                stderr=subprocess.PIPE,
                process_group=0,
            )

    def close(self) -> None:
        super().close()
        if self._process.returncode is None:
            os.killpg(self._process.pid, signal.SIGKILL)
            with self._process as process:
                assert process.stderr
                os.set_blocking(process.stderr.fileno(), False)
                self.stderr_text = (process.stderr.read(500) or b"").decode(errors="replace").strip()


def _run_openssh(argv: list[str]) -> str:
    """Raise CommandError for an exit status, and BuilderLost if the command cannot start or times out."""
    try:
        return run_command(argv, timeout=COMMAND_TIMEOUT).decode(errors="replace")
    except (OSError, CommandError) as error:
        if isinstance(error, CommandError) and error.status:
            raise
        raise BuilderLost(f"OpenSSH's client cannot be run: {error}") from None
