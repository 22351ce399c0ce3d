"""Short-lived GnuPG sessions, each with one key, its own agent and a temporary home directory.

GnuPG's home directory must have a short path and cannot be shared between hosts. Therefore only the agent's
directory of secret keys is permanent, and a session links to it. A session imports one public key, so it
cannot sign with another key by mistake.
"""

import io
import os
import signal
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import wait
from pathlib import Path

import gnupg

from rpmsmith_osutil.subprocesses import CommandError, run_command
from rpmsmith_signer.backend import FileSlice, SignableData
from rpmsmith_signer.errors import SignerError, translate_os_errors
from rpmsmith_signer.keys import LIFETIME, Identity, Key

TIMEOUT = 600
VALIDITY = f"{LIFETIME.days}d"
OPTIONS = [
    "--no-options",
    "--no-autostart",
    "--no-random-seed-file",
    "--trust-model=always",
    "--pinentry-mode=error",
    "--personal-digest-preferences=SHA256",
    "--cert-digest-algo=SHA512",
    "--import-options=self-sigs-only",
]
# The agent runs as long as this script. The script exits when its stdin closes, even if Python is killed.
# No option overrides a host-wide `use-keyboxd` (GnuPG 2.4), which stores public keys in another daemon.
AGENT_SCRIPT = """
keyboxd=$(grep -s '^[[:space:]]*use-keyboxd' "$(gpgconf --list-dirs sysconfdir)/common.conf")
[ -z "$keyboxd" ] || gpgconf --homedir "$0" --launch keyboxd >/dev/null 2>&1
echo ready
read -r _
[ -z "$keyboxd" ] || gpgconf --homedir "$0" --kill keyboxd
gpg-connect-agent --homedir "$0" --no-autostart killagent /bye
gpgconf --homedir "$0" --remove-socketdir
rm -rf "$0"
kill -KILL 0  # the process group: an agent can deadlock if its home is deleted while it exits
"""


class GnupgSession:
    def __init__(self, home_directory: Path, agent_group_id: int) -> None:
        self._home_directory, self._agent_group_id = home_directory, agent_group_id
        self._gpg = gnupg.GPG(gnupghome=str(home_directory), options=OPTIONS)
        self._gpg.buffer_size = 1 << 20
        self._fingerprint = ""
        self._signing_subkey: str | None = None

    def generate_key(self, identity: Identity) -> None:
        parameters = self._gpg.gen_key_input(
            key_type="RSA",
            key_length=2048,
            key_usage="sign",
            name_real=identity.name,
            name_comment="None",  # as in every Copr key
            name_email=identity.email,
            expire_date=VALIDITY,
            no_protection=True,
        )
        with self._enforce_timeout():
            result = self._gpg.gen_key(parameters.encode())  # as text, it would be sent in Latin-1
        if not result.fingerprint:
            raise _create_error("generate a key", result.stderr)
        self._fingerprint = result.fingerprint

    def import_key(self, key: bytes) -> None:
        with self._enforce_timeout():
            result = self._gpg.import_keys(key)
        if result.returncode or not result.fingerprints:
            raise _create_error("import the key", result.stderr)
        self._fingerprint = result.fingerprints[0]

    def load_key(self, key: Key) -> None:
        self.import_key(key.armored.encode())
        self._signing_subkey = key.signing_subkey

    def extend_key(self) -> None:
        """Extend the primary key and the subkey that signs, each only if it has an expiry date."""
        (primary,) = self._gpg.list_keys()
        targets: list[list[str]] = [[]] if primary["expires"] else []
        if self._signing_subkey and primary["subkey_info"][self._signing_subkey[-16:]]["expires"]:
            targets.append([self._signing_subkey])
        for subkey_fingerprints in targets:
            arguments = ["--quick-set-expire", self._fingerprint, VALIDITY, *subkey_fingerprints]
            try:
                run_command(self._gpg.make_args(arguments, False), timeout=TIMEOUT)
            except CommandError as error:
                raise _create_error("extend the key", error.stderr or error.outcome) from error

    def export_public_key(self) -> str:
        return str(self._gpg.export_keys(self._fingerprint))

    def export_secret_key(self) -> bytes:
        with self._enforce_timeout():
            secret = self._gpg.export_keys(self._fingerprint, True, armor=False, expect_passphrase=False)
        if not secret:
            raise SignerError(f"GnuPG cannot read the secret of key {self._fingerprint}")
        return bytes(secret)

    def sign(self, data: SignableData) -> bytes:
        stream = data.open() if isinstance(data, FileSlice) else io.BytesIO(data)
        user_options = ["--local-user", f"{self._signing_subkey or self._fingerprint}!"]  # exactly that key
        with self._enforce_timeout():
            result = self._gpg.sign_file(
                stream, detach=True, binary=True, clearsign=False, extra_args=user_options
            )
        if not result.fingerprint:
            raise _create_error(f"sign with key {self._fingerprint}", result.stderr)
        return bytes(result.data)

    def is_valid_signature(self, data: FileSlice, signature: bytes) -> bool:
        signature_file = self._home_directory / "signature"
        signature_file.write_bytes(signature)
        arguments = ["--weak-digest=SHA1", str(signature_file), "-"]
        return bool(self._gpg.verify_file(data.open(), extra_args=arguments).valid)

    @contextmanager
    def _enforce_timeout(self) -> Iterator[None]:
        """Kill the agent after TIMEOUT seconds. gpg then exits; python-gnupg has no timeout parameter."""
        watchdog = threading.Timer(TIMEOUT, _kill_process_group, [self._agent_group_id])
        watchdog.start()
        try:
            yield
        finally:
            watchdog.cancel()


@contextmanager
def open_session(key: Key | None, secrets_directory: Path | None = None) -> Iterator[GnupgSession]:
    with (
        translate_os_errors("cannot run GnuPG"),
        # $TMPDIR may be too long: a socket's path is limited to 107 bytes.
        tempfile.TemporaryDirectory(prefix="rpmsmith-gpg-", dir="/tmp") as name,
    ):
        home_directory = Path(name)
        if secrets_directory:
            (home_directory / "private-keys-v1.d").symlink_to(secrets_directory)
        with _run_agent(home_directory) as agent_group_id:
            gpg = GnupgSession(home_directory, agent_group_id)
            if key:
                gpg.load_key(key)
            yield gpg


@contextmanager
def _run_agent(home_directory: Path) -> Iterator[int]:
    options = ["--homedir", str(home_directory), "--quiet", "--disable-scdaemon", "--no-detach"]
    command = ["gpg-agent", *options, "--daemon", "--", "sh", "-c", AGENT_SCRIPT, str(home_directory)]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True) as process:
        assert process.stdout and process.stderr
        if not (wait([process.stdout.fileno()], TIMEOUT) and process.stdout.readline()):
            _kill_process_group(process.pid)
            raise _create_error("start its agent", process.stderr.read().decode(errors="replace"))
        try:
            yield process.pid
        finally:
            try:
                process.communicate(b"\n", timeout=5)  # the agent shares the pipes, so this waits for it too
            except subprocess.TimeoutExpired:
                _kill_process_group(process.pid)


def _kill_process_group(group_id: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(group_id, signal.SIGKILL)


def _create_error(action: str, output: str) -> SignerError:
    messages = [line for line in output.splitlines() if not line.startswith("[GNUPG:]")]
    return SignerError(f"GnuPG could not {action}: {'; '.join(messages[-3:])}")
