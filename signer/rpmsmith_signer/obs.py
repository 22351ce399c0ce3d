"""Copr's signing host: obs-sign's `sign` client creates signatures, and the keygen service creates keys.

Only detached signatures are requested from `sign`. Its RPM mode copies the whole file, gives format 6 a tag
that rpm 4 does not read, and reports success for a file that another key has signed.
"""

import http.client
import json
import re
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial

from pysequoia import Cert

from rpmsmith_osutil.subprocesses import CommandError, run_command
from rpmsmith_signer.backend import FileSlice, SignableData, SignFunction
from rpmsmith_signer.certificate import load_policy
from rpmsmith_signer.errors import SignerError, SignerUnavailable, translate_os_errors
from rpmsmith_signer.keys import Identity, Key

TIMEOUT = 60.0
RETRY_DELAYS = (0.5, 2.0)  # before the second and third attempts
# `sign` exits with status 1 for every failure. These messages of signd and GnuPG are about the key itself.
REJECTION = re.compile("illegal user|unusable secret key|no secret key", re.IGNORECASE)


class UnknownKeyError(SignerError):
    """The signing host has no key for the address."""


class ObsBackend:
    concurrency = 16

    def __init__(self, command: Sequence[str], keygen_url: str | None) -> None:
        self._command, self._keygen_url = command, keygen_url

    def preload_key(self, key: Key) -> None:
        """The secret stays on the signing host."""

    def find_key(self, identity: Identity) -> str | None:
        try:
            return self._fetch_public_key(identity)
        except UnknownKeyError:
            return None

    def create_key(self, identity: Identity) -> str:
        if self._keygen_url:
            _call_with_retry(partial(_request_new_key, self._keygen_url, identity))
        return self._fetch_public_key(identity)

    def import_key(self, key: Key, secret: bytes) -> str:
        raise SignerError("the obs-sign backend stores no secret keys: import the key on the signing host")

    def extend_key(self, identity: Identity, key: Key) -> str:
        """Fetch the key again, because the signing host extends its keys itself."""
        return self._fetch_public_key(identity)

    def has_secret(self, key: Key) -> bool:
        return True

    def open_signing_session(self, identity: Identity, key: Key) -> AbstractContextManager[SignFunction]:
        return nullcontext(partial(self._run_with_retry, ["-4", "-h", "sha256", "-u", identity.email, "-d"]))

    def _fetch_public_key(self, identity: Identity) -> str:
        try:
            certs = Cert.split_bytes(self._run_with_retry(["-u", identity.email, "-p"], b""), load_policy())
            matching_certs = [
                cert
                for cert in certs
                if any(f"<{identity.email}>" in str(user_id) for user_id in cert.user_ids)
            ]
        except RuntimeError:
            certs = matching_certs = []
        if len(matching_certs) != 1:
            raise SignerError(f"the signing host did not return the key of {identity.email}")
        return str(matching_certs[0])

    def _run_with_retry(self, arguments: list[str], data: SignableData) -> bytes:
        return _call_with_retry(partial(_run_client, [*self._command, *arguments], data))


def _call_with_retry(operation: Callable[[], bytes]) -> bytes:
    for delay in RETRY_DELAYS:
        try:
            return operation()
        except SignerUnavailable:
            time.sleep(delay)
    return operation()


def _run_client(command: list[str], data: SignableData) -> bytes:
    stdin = data.open().fileno() if isinstance(data, FileSlice) else [data]
    try:
        with translate_os_errors(f"cannot run {command[0]}"):
            return run_command(command, timeout=TIMEOUT, stdin=stdin)
    except CommandError as error:
        message = f"{command[0]} {error.outcome}: {error.stderr[-500:]}".removesuffix(": ")
        if "unknown key:" in error.stderr:
            raise UnknownKeyError(message) from None
        if REJECTION.search(error.stderr):
            raise SignerError(message) from None
        raise SignerUnavailable(f"the signing host is unavailable: {message}") from None


def _request_new_key(url: str, identity: Identity) -> bytes:
    body = json.dumps({"name_real": identity.name, "name_email": identity.email}).encode()
    try:
        request = urllib.request.Request(
            f"{url.rstrip('/')}/gen_key", body, {"Content-Type": "application/json"}
        )
        with urllib.request.urlopen(request, timeout=TIMEOUT):
            return b""
    except (OSError, ValueError, http.client.HTTPException) as error:
        is_rejected = isinstance(error, ValueError) or (
            isinstance(error, urllib.error.HTTPError) and error.code == http.HTTPStatus.BAD_REQUEST
        )
        raise (SignerError if is_rejected else SignerUnavailable)(
            f"the keygen service at {url} failed to create a key for {identity.email}: {error}"
        ) from None
