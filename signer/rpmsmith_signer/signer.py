"""The signer: one key per project, and signatures of RPMs and metadata.

A Signer is safe to share between threads, and several processes or hosts may use one key directory.
"""

import logging
from collections.abc import Callable, Iterator, Sequence, Set
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import batched
from pathlib import Path

from pysequoia import ArmorKind, armor

from rpmsmith_osutil.threads import map_bounded
from rpmsmith_signer.backend import SignableData, SignFunction, SigningBackend
from rpmsmith_signer.errors import BadRpm, NoKey, SignerError, translate_os_errors
from rpmsmith_signer.key_store import KeyRecord, KeyStore
from rpmsmith_signer.keys import (
    EXTEND_WITHIN,
    Identity,
    Key,
    check_creation_time,
    list_fingerprints,
    read_key,
)
from rpmsmith_signer.rpmfile import sign_rpm
from rpmsmith_signer.secret_key import read_secret_key
from rpmsmith_signer.verify import verify_response

__all__ = ["Key", "Signer", "open_signer"]

log = logging.getLogger(__name__)

CONCURRENT_CALLER_COUNT = 4
MAX_BATCH_SIZE = 16


class Signer:
    def __init__(self, key_directory: Path, backend: SigningBackend, domain: str) -> None:
        self._store, self._backend, self._domain = KeyStore(key_directory), backend, domain
        self._executor = ThreadPoolExecutor(backend.concurrency * CONCURRENT_CALLER_COUNT, "signer")

    def key(self, project: str, *, create: bool = False, published: Path | None = None) -> Key:
        """Return the project's current key, after extending it if it expires within EXTEND_WITHIN.

        If the file `published` exists, it must contain one of the project's keys, because clients trust it.
        """
        record = self._store.read_record(project) or self._store_first_key(project, create, published)
        _check_published_key(project, published, record.fingerprints)
        self._check_secret(record.key)
        return self._extend_if_expiring(record.key)

    def preload_key(self, key: Key) -> None:
        """Make the first signature with `key` as fast as later ones."""
        self._backend.preload_key(key)

    def keys(self) -> list[Key]:
        return [record.key for record in self._store.list_records()]

    def sign_rpms(
        self, key: Key, paths: Sequence[Path], *, in_place: bool = True, check: bool = True
    ) -> dict[Path, BadRpm]:
        """Sign the files durably, and return the error of each rejected file.

        Pass `in_place=False` for files that others may be reading, and `check=False` after `check_digests`.
        """
        errors: dict[Path, BadRpm] = {}
        with self._open_signing_session(key) as (current, sign):

            def sign_file(path: Path) -> None:
                try:
                    sign_rpm(path, current, sign, in_place=in_place, check=check)
                except BadRpm as error:
                    errors[path] = error

            self._run_in_parallel(sign_file, list(dict.fromkeys(paths)))
        return {path: errors[path] for path in paths if path in errors}

    def sign_detached(self, key: Key, data: bytes) -> bytes:
        """Return an armoured detached signature of `data`."""
        with self._open_signing_session(key) as (_, sign):
            return armor(sign(data), ArmorKind.Signature).encode()

    def import_key(self, project: str, secret: bytes, *, pending: bool = False) -> Key:
        """Make `secret` the project's current key, and retire the previous key.

        With `pending`, a project that has a current key keeps it until `activate_pending_key`.
        """
        with self._store.lock_project(project) as old:
            key = read_secret_key(project, secret)
            key = read_key(project, self._backend.import_key(key, secret), key.offline_keys)
            if pending and old:
                self._store.save_key(old.key, old, pending=key)
            else:
                self._store.save_key(key, old)
        _warn_of_expiry(key)
        return key

    def rotate(self, project: str) -> Key:
        """Create a new current key and retire the previous one. The caller must re-sign the RPMs."""
        with self._store.lock_project(project) as old:
            return self._store.save_key(self._create_next_key(_require_record(project, old)), old).key

    def create_pending_key(self, project: str) -> Key:
        """Create a key that signs nothing until `activate_pending_key`. It replaces any pending key."""
        with self._store.lock_project(project) as stored:
            record = _require_record(project, stored)
            self._store.save_key(record.key, record, pending=(key := self._create_next_key(record)))
        return key

    def find_pending_key(self, project: str, *, published: Path | None = None) -> Key | None:
        """`published` is checked as in `key`. The secret of the current key may be missing."""
        if not (record := self._store.read_record(project)):
            return None
        _check_published_key(project, published, record.fingerprints)
        return record.pending

    def activate_pending_key(self, key: Key) -> None:
        """Make the pending `key` current and retire the previous one. The caller must re-sign the RPMs."""
        with self._store.lock_project(key.project) as record:
            if _require_record(key.project, record).pending != key:
                raise SignerError(f"key {key.fingerprint} is no longer the pending key of {key.project}")
            self._store.save_key(key, record)

    def extend(self, project: str) -> Key:
        """Move the key's expiry five years ahead, even if it has passed. The fingerprint stays."""
        with self._store.lock_project(project) as record:
            return self._extend_key(_require_record(project, record))

    def extend_expiring(self) -> list[Key]:
        """Extend every key that is near expiry, and return those that changed."""
        return [new for key in self.keys() if (new := self._extend_if_expiring(key)) != key]

    def close(self) -> None:
        self._executor.shutdown()

    def _get_identity(self, project: str) -> Identity:
        return Identity.from_project(project, self._domain)

    def _store_first_key(self, project: str, create: bool, published: Path | None) -> KeyRecord:
        identity = self._get_identity(project)
        existing_key = self._backend.find_key(identity)
        if not existing_key and not create:
            _check_published_key(project, published, set())
            raise _create_no_key_error(project)
        with self._store.lock_project(project) as record:
            if record:
                return record
            _check_published_key(
                project, published, list_fingerprints(existing_key.encode()) if existing_key else set()
            )
            return self._store.save_key(
                read_key(project, existing_key or self._backend.create_key(identity)), None
            )

    def _create_next_key(self, record: KeyRecord) -> Key:
        project = record.key.project
        key = read_key(project, self._backend.create_key(self._get_identity(project)))
        if key.fingerprint == record.key.fingerprint:
            raise SignerError(f"the signing host manages the key of {project}: replace it there, then rotate")
        return key

    def _check_secret(self, key: Key) -> None:
        if not self._backend.has_secret(key):
            raise SignerError(
                f"the secret of {key.project}'s key {key.fingerprint} is missing: "
                "restore the key store from a backup, import the key, or rotate it"
            )

    def _extend_if_expiring(self, key: Key) -> Key:
        _warn_of_expiry(key)
        # Only the operator extends an expired key, because the expiry may be intentional.
        if key.expired or not key.is_extendable or not key.expires_within(EXTEND_WITHIN):
            return key
        try:
            with self._store.lock_project(key.project) as stored:
                record = _require_record(key.project, stored)
                return self._extend_key(record) if record.key == key else record.key
        except SignerError as error:
            log.warning("could not extend the key of %s: %s", key.project, error)
            return key

    def _extend_key(self, record: KeyRecord) -> Key:
        old = record.key
        self._check_secret(old)
        armored = self._backend.extend_key(self._get_identity(old.project), old)
        key = read_key(old.project, armored, old.offline_keys)
        if key.fingerprint != old.fingerprint:
            raise SignerError(f"the signing host has another key for {old.project}; rotate to accept it")
        return self._store.save_key(key, record, record.pending).key

    @contextmanager
    def _open_signing_session(self, key: Key) -> Iterator[tuple[Key, SignFunction]]:
        """Yield the stored version of `key`, and a function that returns verified binary signatures."""
        current = _require_record(key.project, self._store.read_record(key.project)).key
        if current.fingerprint != key.fingerprint:
            raise SignerError(f"key {key.fingerprint} is no longer the key of {key.project}")
        _check_unexpired(current)
        check_creation_time(current.project, current.armored, current.signing_subkey)
        with self._backend.open_signing_session(self._get_identity(key.project), current) as sign:

            def sign_and_verify(data: SignableData) -> bytes:
                _check_unexpired(current)
                return verify_response(current, data, sign(data))

            yield current, sign_and_verify

    def _run_in_parallel(self, function: Callable[[Path], None], paths: Sequence[Path]) -> None:
        def process_batch(batch: Sequence[Path]) -> None:
            for path in batch:
                function(path)

        # Submitting a small file to a thread costs a fifth as much as signing it, so files are batched.
        concurrency = self._backend.concurrency
        batches = batched(paths, min(MAX_BATCH_SIZE, len(paths) // (8 * concurrency)) or 1, strict=False)
        map_bounded(self._executor, process_batch, batches, concurrency)


def open_signer(
    home: Path,
    *,
    backend: str = "inprocess",
    domain: str = "localhost",
    keygen_url: str | None = None,
    sign_command: Sequence[str] = ("/bin/sign",),
) -> Signer:
    home = home.absolute()
    match backend:
        case "inprocess" | "gnupg":
            from rpmsmith_signer.keyring import GnupgBackend, InProcessBackend

            backend_class = GnupgBackend if backend == "gnupg" else InProcessBackend
            return Signer(home, backend_class(home / "secrets"), domain)
        case "obs-sign":
            from rpmsmith_signer.obs import ObsBackend

            return Signer(home, ObsBackend(sign_command, keygen_url), domain)
    raise SignerError(f"unknown signing backend {backend!r}: expected inprocess, gnupg or obs-sign")


def _create_no_key_error(project: str) -> NoKey:
    return NoKey(f"{project} has no signing key")


def _require_record(project: str, record: KeyRecord | None) -> KeyRecord:
    if record is None:
        raise _create_no_key_error(project)
    return record


def _check_published_key(project: str, published: Path | None, project_fingerprints: Set[str]) -> None:
    with translate_os_errors(f"cannot read the published key of {project}"):
        if (
            published
            and published.exists()
            and not list_fingerprints(published.read_bytes()) & project_fingerprints
        ):
            raise SignerError(
                f"{published} is not a key that this signer holds for {project}: "
                f"import its secret with `rpmsmith key import -p {project}`"
            )


def _check_unexpired(key: Key) -> None:
    if key.expired:
        raise SignerError(
            f"the key of {key.project} expired {key.expires:%F}: run `rpmsmith key extend -p {key.project}`"
        )


def _warn_of_expiry(key: Key) -> None:
    if key.expires_within(EXTEND_WITHIN):
        log.warning(
            "the key of %s %s on %s", key.project, "expired" if key.expired else "expires", key.expires
        )
