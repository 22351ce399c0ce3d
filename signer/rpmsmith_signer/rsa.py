"""RSA signatures through OpenSSL, encoded as version 4 OpenPGP signatures (RFC 9580, section 5.2.3).

Sequoia's binding takes three times as long and holds the GIL, so it cannot use a second core. It also marks
the creation time as critical, which rpm 4.17.0 rejects. Sequoia still verifies each signature made here.
"""

import hashlib
import io
import struct
import time

from cryptography.hazmat.primitives.asymmetric import padding, rsa, utils
from cryptography.hazmat.primitives.hashes import SHA256

from rpmsmith_signer.backend import FileSlice, SignableData

VERSION, BINARY_DOCUMENT, ALGORITHM_RSA, ALGORITHM_SHA256 = 4, 0, 1, 8
CREATION_TIME, ISSUER_ID, ISSUER_FINGERPRINT = 2, 16, 33
SIGNATURE_PACKET = b"\x89"  # followed by a two-byte length


class RsaKey:
    def __init__(self, fingerprint: str, secret_packet_body: bytes) -> None:
        self._fingerprint = bytes.fromhex(fingerprint)
        body = io.BytesIO(secret_packet_body[6:])  # skips the version, creation time and algorithm
        n, e = _read_integer(body), _read_integer(body)
        body.read(1)  # the S2K usage octet: the rest is not encrypted
        d, p, q = _read_integer(body), _read_integer(body), _read_integer(body)
        crt = rsa.rsa_crt_dmp1(d, p), rsa.rsa_crt_dmq1(d, q), rsa.rsa_crt_iqmp(p, q)
        numbers = rsa.RSAPrivateNumbers(p, q, d, *crt, rsa.RSAPublicNumbers(e, n))
        # The primality tests are slow, and verifying the signature detects an invalid key.
        self._key = numbers.private_key(unsafe_skip_rsa_key_validation=True)

    def sign(self, data: SignableData) -> bytes:
        created = _encode_subpacket(CREATION_TIME, int(time.time()).to_bytes(4))
        issuer = _encode_subpacket(ISSUER_FINGERPRINT, bytes([VERSION]) + self._fingerprint)
        hashed = bytes([VERSION, BINARY_DOCUMENT, ALGORITHM_RSA, ALGORITHM_SHA256]) + _prefix_length(
            created + issuer
        )
        unhashed = _prefix_length(_encode_subpacket(ISSUER_ID, self._fingerprint[-8:]))
        hasher = (
            hashlib.file_digest(data.open(), "sha256")
            if isinstance(data, FileSlice)
            else hashlib.sha256(data)
        )
        hasher.update(hashed + struct.pack(">BBI", VERSION, 0xFF, len(hashed)))
        digest = hasher.digest()
        value = self._key.sign(digest, padding.PKCS1v15(), utils.Prehashed(SHA256())).lstrip(b"\0")
        bit_count = int.from_bytes(value).bit_length()
        return SIGNATURE_PACKET + _prefix_length(
            hashed + unhashed + digest[:2] + bit_count.to_bytes(2) + value
        )


def _read_integer(stream: io.BytesIO) -> int:
    bit_count = int.from_bytes(stream.read(2))
    return int.from_bytes(stream.read((bit_count + 7) // 8))


def _encode_subpacket(subpacket_type: int, body: bytes) -> bytes:
    return bytes([len(body) + 1, subpacket_type]) + body


def _prefix_length(data: bytes) -> bytes:
    return len(data).to_bytes(2) + data
