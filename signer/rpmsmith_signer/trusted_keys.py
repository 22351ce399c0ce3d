"""Checks signatures as a client does, against the public keys of one key file."""

import codecs
from pathlib import Path

from pysequoia import Cert, Sig, verify
from pysequoia.packet import HashAlgorithm, PacketPile

from rpmsmith_signer.certificate import load_policy
from rpmsmith_signer.errors import BadRpm
from rpmsmith_signer.header import open_package
from rpmsmith_signer.sigheader import read_signatures


class TrustedKeys:
    def __init__(self, key_file_content: bytes) -> None:
        """Content that is not a key file gives no keys."""
        try:
            self._certs = Cert.split_bytes(key_file_content.removeprefix(codecs.BOM_UTF8), load_policy())
        except RuntimeError:
            self._certs = []
        packets = (packet for cert in self._certs for packet in PacketPile.from_bytes(bytes(cert)))
        self._key_ids = {packet.key_id for packet in packets if packet.key_id}

    def is_file_signed(self, path: Path, signature_file: Path | None = None) -> bool:
        """Return whether `signature_file`, or `PATH.asc`, is a signature of `path` by one of the keys."""
        try:
            return self._is_valid(path.read_bytes(), (signature_file or Path(f"{path}.asc")).read_bytes())
        except FileNotFoundError:
            return False

    def is_rpm_signed(self, path: Path) -> bool:
        """Return whether one of the keys has signed the RPM's header. The payload is not read."""
        try:
            with open_package(path) as package:
                header_signature, combined_signature = read_signatures(package)
                if header_signature:
                    return self._is_valid(package.header.raw, header_signature)
        except BadRpm:
            return False
        return self._is_valid(None, combined_signature)

    def _is_valid(self, data: bytes | None, packet: bytes) -> bool:
        """Only the issuer is checked without `data`, and for the legacy signatures of an imported tree."""
        try:
            signature = Sig.from_bytes(packet)
            issuer = signature.issuer_key_id or (signature.issuer_fingerprint or "")[-16:]
            if issuer not in self._key_ids:
                return False
            if data is None or signature.version < 4 or signature.hash_algorithm == HashAlgorithm.SHA1:
                return True
            return bool(
                verify(data, lambda _: self._certs, signature=signature, policy=load_policy()).valid_sigs
            )
        except RuntimeError:
            return False
