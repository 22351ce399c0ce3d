"""Verifying a package's signature on the host, since `rpm -U` only warns of an unknown key."""

import hashlib
import re
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import pysequoia
import rpm_rs

from rpmsmith_buildroot.definition import Package, Repository
from rpmsmith_buildroot.errors import RepositoryError


def verify_package(repository: Repository, package: Package, path: Path) -> None:
    """Raise RepositoryError unless `path` is `package` and, header and payload, has a trusted signature."""
    try:
        metadata = rpm_rs.PackageMetadata.open(str(path))
        if (metadata.name, metadata.arch) != (package.name, package.arch):
            raise RuntimeError(f"the file holds {metadata.name}.{metadata.arch}")
        if repository.keys is None:
            return
        if not metadata.header.entry_is_present(rpm_rs.Tag.PAYLOADSHA256):
            # Before rpm 4.14 only a signature of the whole file covers the payload.
            _verify_signature(rpm_rs.Package.open(str(path)), repository.keys)
            return
        try:
            _verify_signature(metadata, repository.keys)
        except RuntimeError:
            if not _has_valid_rsa_tag(metadata, repository.keys):
                raise
        with path.open("rb") as file:
            file.seek(metadata.package_segment_offsets().payload)
            if hashlib.file_digest(file, "sha256").hexdigest() not in metadata.header.entry(
                rpm_rs.Tag.PAYLOADSHA256
            ):
                raise RuntimeError("its payload does not match the signed header")
    except (RuntimeError, ValueError) as error:
        raise RepositoryError(repository, f"package {package.nevra} is rejected: {error}") from None


def _verify_signature(package: rpm_rs.Package | rpm_rs.PackageMetadata, keys: tuple[str, ...]) -> None:
    verifier = load_verifier(keys)
    try:
        package.verify_signature(verifier)
    except RuntimeError:
        if not (key_ids := sorted({str(each.key_id or each.fingerprint) for each in package.signatures()})):
            raise RuntimeError("it has no signature") from None
        raise RuntimeError(
            f"its signature by key {', '.join(key_ids)} does not verify with the repository's keys"
        ) from None


def _has_valid_rsa_tag(metadata: rpm_rs.PackageMetadata, keys: tuple[str, ...]) -> bool:
    """rpm-rs ignores this tag beside a post-quantum signature, and finds no subkey by its key id alone."""
    with suppress(RuntimeError):
        if metadata.signature.entry_is_present(rpm_rs.SignatureTag.RSA):
            signature = pysequoia.Sig.from_bytes(bytes(metadata.signature.entry(rpm_rs.SignatureTag.RSA)))
            certificates = [each for key in _split_keys(keys) for each in pysequoia.Cert.split_bytes(key)]
            header = bytes(metadata.header_bytes())
            return bool(pysequoia.verify(header, lambda _: certificates, signature=signature).valid_sigs)
    return False


def _split_keys(keys: tuple[str, ...]) -> list[bytes]:
    """The parsers read one armored block at a time."""
    return re.findall(rb"(?s)-----BEGIN PGP.*?-----END PGP[A-Z ]*-----", "".join(keys).encode())


@lru_cache(maxsize=64)
def load_verifier(keys: tuple[str, ...]) -> rpm_rs.Verifier:
    """Raise RuntimeError if one of the armored `keys` is invalid."""
    verifier = rpm_rs.Verifier()
    for block in _split_keys(keys):
        verifier.load_from_asc_bytes(block)
    return verifier
