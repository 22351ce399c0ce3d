"""A project's public key, and its user id in Copr's format."""

import codecs
import re
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import lru_cache

from pysequoia import Cert

from rpmsmith_signer.certificate import (
    NEVER,
    list_components,
    parse_certificate,
    remove_revoked_subkeys,
    select_signing_component,
)
from rpmsmith_signer.errors import SignerError

LIFETIME = timedelta(days=5 * 365)
EXTEND_WITHIN = timedelta(days=365)
PROJECT_PATTERN = re.compile(r"@?[\w.+-]{1,120}/[\w.+-]{1,120}")


@dataclass(frozen=True)
class Key:
    project: str
    fingerprint: str
    user_id: str
    expires: datetime | None
    armored: str
    signing_subkey: str | None = None  # a fingerprint; None if the primary key signs
    offline_keys: tuple[str, ...] = ()  # the fingerprints of the keys that were imported without a secret

    @property
    def signing_fingerprint(self) -> str:
        return self.signing_subkey or self.fingerprint

    @property
    def is_extendable(self) -> bool:
        return self.fingerprint not in self.offline_keys

    def expires_within(self, period: timedelta) -> bool:
        return self.expires is not None and self.expires <= datetime.now(UTC) + period

    @property
    def expired(self) -> bool:
        return self.expires_within(timedelta(0))


@dataclass(frozen=True)
class Identity:
    name: str
    email: str

    @classmethod
    def from_project(cls, project: str, domain: str) -> Identity:
        owner, name = split_project(project)
        return cls(f"{owner}_{name}", f"{owner}#{name}@copr.{domain}")


def split_project(project: str) -> tuple[str, str]:
    if not PROJECT_PATTERN.fullmatch(project):
        raise SignerError(f"{project!r} is not a project name: expected OWNER/NAME or @GROUP/NAME")
    owner, _, name = project.partition("/")
    return owner, name


def read_key(project: str, armored: str, offline_keys: tuple[str, ...] = ()) -> Key:
    """Return the key without its revoked subkeys. Raise SignerError if none of its keys can sign."""
    try:
        signing = select_signing_component(armored, offline_keys)
        check_creation_time(project, armored, signing.fingerprint if signing else None)
        cert = parse_certificate(armored)
        if cert.is_revoked:
            raise SignerError(f"the key for {project} has been revoked")
        if not signing:
            raise SignerError(
                f"the key for {project} cannot be used: expected a secret signing key that is not revoked"
            )
        expires = min(signing.expires, cert.expiration or NEVER)
        return Key(
            project,
            cert.fingerprint.upper(),
            str(cert.user_ids[0]),
            None if expires == NEVER else expires,
            remove_revoked_subkeys(armored),
            None if signing.is_primary else signing.fingerprint,
            offline_keys,
        )
    except (RuntimeError, IndexError) as error:
        raise SignerError(f"the key for {project} cannot be used: {format_sequoia_error(error)}") from None


def check_creation_time(project: str, armored: str, signing_subkey: str | None) -> None:
    """Raise SignerError if the primary key or `signing_subkey` was created by a clock that was ahead."""
    components = list_components(armored)
    created = max(
        each.created for each in components if each.is_primary or each.fingerprint == signing_subkey
    )
    if created > datetime.now(UTC):
        raise SignerError(
            f"the creation time of the key for {project}, {created:%F %T} UTC, is in the future, so clients "
            f"reject it: correct the clock, wait until then, or run `rpmsmith key rotate -p {project}`"
        )


@lru_cache(maxsize=256)
def list_fingerprints(data: bytes) -> frozenset[str]:
    """Return the fingerprints of the primary keys in `data`, or an empty set if it is not a key file."""
    try:
        certificates = Cert.split_bytes(data.removeprefix(codecs.BOM_UTF8))
        return frozenset(certificate.fingerprint.upper() for certificate in certificates)
    except RuntimeError:
        return frozenset()


def format_sequoia_error(error: Exception) -> str:
    """Return Sequoia's error message on one line, without its backtrace."""
    return " ".join(str(error).partition("Stack backtrace")[0].split())
