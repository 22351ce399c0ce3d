"""Verify a signature against a project's key."""

from pysequoia import Sig, verify
from pysequoia.packet import PublicKeyAlgorithm, SignatureType

from rpmsmith_signer.backend import FileSlice, SignableData
from rpmsmith_signer.certificate import list_key_ids, load_policy, parse_certificate
from rpmsmith_signer.errors import SignerError
from rpmsmith_signer.keys import Key


def verify_response(key: Key, data: SignableData, response: bytes) -> bytes:
    """Return the binary signature in `response`. Raise SignerError unless `key` made it for `data`."""
    signature = _parse_signature(response)
    if signature is None or not _is_verified(key, data, signature):
        raise SignerError(
            f"the backend's response is not a signature by {key.project}'s key {key.fingerprint}"
        )
    return bytes(signature)


def is_valid_signature(key: Key, data: SignableData, packet: bytes) -> bool:
    """Whether `packet` is exactly one signature of `data` by `key`."""
    signature = _parse_signature(packet)
    if signature is None or signature.issuer_key_id not in list_key_ids(key.armored):
        return False  # Sequoia is slow to reject a signature
    return bytes(signature) == packet and _is_verified(key, data, signature)


def is_rsa(packet: bytes) -> bool:
    return Sig.from_bytes(packet).key_algorithm == PublicKeyAlgorithm.RSAEncryptSign


def _parse_signature(data: bytes) -> Sig | None:
    try:
        return Sig.from_bytes(data) if data else None
    except RuntimeError:
        return None


def _is_verified(key: Key, data: SignableData, signature: Sig) -> bool:
    if signature.version != 4 or signature.signature_type != SignatureType.Binary:
        return False
    if isinstance(data, FileSlice):
        # Sequoia would hold the GIL while it hashes the file.
        from rpmsmith_signer.gpg import open_session

        with open_session(key) as gpg:
            return gpg.is_valid_signature(data, bytes(signature))
    cert = parse_certificate(key.armored)
    try:
        return bool(verify(data, lambda _: [cert], signature=signature, policy=load_policy()).valid_sigs)
    except RuntimeError:
        return False
