"""The two local backends. Each secret key has its own directory, in gpg-agent's format."""

import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import lru_cache, partial
from pathlib import Path

from pysequoia import PySigner, SignatureMode, sign

from rpmsmith_osutil.files import create_directory, sync_path
from rpmsmith_signer.backend import FileSlice, SignableData, SignFunction
from rpmsmith_signer.certificate import parse_certificate
from rpmsmith_signer.errors import SignerError
from rpmsmith_signer.gpg import GnupgSession, open_session
from rpmsmith_signer.keys import LIFETIME, Identity, Key
from rpmsmith_signer.rsa import RsaKey
from rpmsmith_signer.secret_key import create_signer, find_secret_packet, parse_secret_key
from rpmsmith_signer.verify import is_rsa

MAX_SECRET_FILE_SIZE = 16384
UNKNOWN_ERROR = "Unknown system error"


class GnupgBackend:
    """gpg-agent creates each signature, so the secret key never enters this process."""

    concurrency = 4

    def __init__(self, secrets_directory: Path) -> None:
        self._secrets_directory = secrets_directory

    def find_key(self, identity: Identity) -> None:
        return None

    def create_key(self, identity: Identity) -> str:
        def generate_key(gpg: GnupgSession) -> str:
            gpg.generate_key(identity)
            return gpg.export_public_key()

        return self._store_key(generate_key)

    def import_key(self, key: Key, secret: bytes) -> str:
        return self._store_key(partial(_import_secret_key, key, bytes(parse_secret_key(secret))))

    def extend_key(self, identity: Identity, key: Key) -> str:
        if not key.expires_within(LIFETIME):
            return key.armored
        if not key.is_extendable:
            raise SignerError(
                f"the primary key of {key.project} was imported without its secret: extend the key where "
                f"that secret is, and run `rpmsmith key import -p {key.project}` again"
            )
        with self._open_session(key) as gpg:
            gpg.extend_key()
            return gpg.export_public_key()

    def has_secret(self, key: Key) -> bool:
        return any((self._secrets_directory / key.fingerprint).glob("*.key"))

    def preload_key(self, key: Key) -> None:
        """Each session has its own agent."""

    def open_signing_session(self, identity: Identity, key: Key) -> AbstractContextManager[SignFunction]:
        return self._open_agent_session(key)

    @contextmanager
    def _open_agent_session(self, key: Key) -> Iterator[SignFunction]:
        with self._open_session(key) as gpg:
            yield gpg.sign

    def _open_session(self, key: Key) -> AbstractContextManager[GnupgSession]:
        return open_session(key, self._secrets_directory / key.fingerprint)

    def _store_key(self, add_key: Callable[[GnupgSession], str], *, is_retry: bool = False) -> str:
        """Durably store the key that `add_key` adds to an empty session, and return its public key."""
        create_directory(self._secrets_directory, 0o700)
        with tempfile.TemporaryDirectory(prefix=".new-", dir=self._secrets_directory) as temporary_directory:
            with open_session(None, Path(temporary_directory)) as gpg:
                try:
                    armored = add_key(gpg)
                except SignerError as error:
                    # GnuPG reports a full disk as UNKNOWN_ERROR. This write raises the real error.
                    Path(temporary_directory, "probe").write_bytes(bytes(MAX_SECRET_FILE_SIZE))
                    if is_retry or UNKNOWN_ERROR not in str(error):
                        raise
                    return self._store_key(add_key, is_retry=True)  # the disk has space again
            key_directory = self._secrets_directory / parse_certificate(armored).fingerprint.upper()
            create_directory(key_directory, 0o700)
            for file in Path(temporary_directory).iterdir():
                file.chmod(0o600)
                sync_path(file)
                file.replace(key_directory / file.name)
        sync_path(key_directory)
        return armored


class InProcessBackend(GnupgBackend):
    """This process creates each signature, with a secret key that it exports from GnuPG once."""

    def __init__(self, secrets_directory: Path) -> None:
        super().__init__(secrets_directory)
        self._get_sign_function = lru_cache(maxsize=1024)(self._load_sign_function)
        self._load_locks: dict[str, threading.Lock] = {}

    def preload_key(self, key: Key) -> None:
        with self._load_locks.setdefault(key.fingerprint, threading.Lock()):
            self._get_sign_function(key)

    def open_signing_session(self, identity: Identity, key: Key) -> AbstractContextManager[SignFunction]:
        self.preload_key(key)
        return nullcontext(self._get_sign_function(key))

    def _load_sign_function(self, key: Key) -> SignFunction:
        with self._open_session(key) as gpg:
            secret = gpg.export_secret_key()
        packet = find_secret_packet(secret, key.signing_fingerprint)
        signer = create_signer(key.armored, packet)
        if is_rsa(_sign(signer, b"")):
            return RsaKey(key.signing_fingerprint, packet.body).sign
        return partial(self._sign_without_rsa, key, signer)

    def _sign_without_rsa(self, key: Key, signer: PySigner, data: SignableData) -> bytes:
        if isinstance(data, FileSlice):
            # Sequoia would hold the GIL while it hashes the file.
            with self._open_session(key) as gpg:
                return gpg.sign(data)
        return _sign(signer, data)


def _sign(signer: PySigner, data: bytes) -> bytes:
    return sign(signer, data, mode=SignatureMode.DETACHED, armor=False)


def _import_secret_key(key: Key, secret: bytes, gpg: GnupgSession) -> str:
    """Import `secret`, check that `key` can sign with it, and return its public key."""
    if key.expired and not key.is_extendable:
        raise SignerError(f"its signing subkey expired on {key.expires:%F}: extend it, and export it again")
    gpg.import_key(secret)
    armored = gpg.export_public_key()
    try:
        if key.expired:  # extended only for this check: the session's public key is discarded
            gpg.load_key(key)
            gpg.extend_key()
        create_signer(
            gpg.export_public_key(), find_secret_packet(gpg.export_secret_key(), key.signing_fingerprint)
        )
    except SignerError as error:
        raise SignerError(f"expected a secret signing key: {error}") from None
    return armored
