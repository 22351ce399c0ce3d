"""Reads a secret key file, and says what is wrong with one that cannot be imported."""

import codecs
from collections.abc import Iterator

from pysequoia import PySigner, Tsk
from pysequoia.packet import Packet, PacketPile, Tag

from rpmsmith_signer.certificate import list_components, load_policy, select_signing_component
from rpmsmith_signer.errors import SignerError
from rpmsmith_signer.keys import Key, format_sequoia_error, read_key

MAX_SECRET_SIZE = 1 << 20
UNENCRYPTED = b"\0"  # the S2K usage octet (RFC 9580, section 5.5.3)
GNU_STUB = b"\x65"  # the S2K type that GnuPG writes for a secret that is offline or on a smart card


def parse_secret_key(data: bytes) -> Tsk:
    if len(data) > MAX_SECRET_SIZE:
        raise SignerError(f"a secret key file may have at most {MAX_SECRET_SIZE >> 20} MiB")
    try:
        (key,) = Tsk.split_bytes(data.removeprefix(codecs.BOM_UTF8), load_policy())
    except RuntimeError, ValueError:
        raise SignerError("expected exactly one OpenPGP secret key") from None
    return key


def read_secret_key(project: str, data: bytes) -> Key:
    """Return the public key of the secret key file `data`. Raise SignerError if no secret in it can sign."""
    secret = parse_secret_key(data)
    armored = str(secret.extract_certificate())
    public_sizes = {each.fingerprint: len(each.packets[0].body) for each in list_components(armored)}
    if any(each.packets[0].body[0] != 4 for each in list_components(armored)):
        raise SignerError("expected a version 4 key, because rpm 4 and GnuPG support no later version")
    secrets = {
        fingerprint: packet.body[public_sizes[fingerprint] :]
        for fingerprint, packet in _list_secret_packets(bytes(secret))
        if fingerprint in public_sizes
    }
    if not secrets:
        raise SignerError(
            "this is a public key: export the secret key with `gpg --export-secret-keys FINGERPRINT`"
        )
    encrypted = {name for name, body in secrets.items() if body[:1] != UNENCRYPTED and body[2:3] != GNU_STUB}
    offline = {name for name in public_sizes if secrets.get(name, b"")[:1] != UNENCRYPTED}
    if not select_signing_component(armored, offline) and select_signing_component(
        armored, offline - encrypted
    ):
        raise SignerError(
            "the key has a passphrase: set an empty one with `gpg --change-passphrase FINGERPRINT`, "
            "preferably in a temporary GNUPGHOME, and export the key again"
        )
    return read_key(project, armored, tuple(sorted(offline)))


def find_secret_packet(secret: bytes, fingerprint: str) -> Packet:
    for name, packet in _list_secret_packets(secret):
        if name == fingerprint:
            return packet
    raise SignerError(f"GnuPG cannot read the secret of key {fingerprint}")


def create_signer(armored: str, secret_packet: Packet) -> PySigner:
    """Return a signer for exactly that key of the certificate `armored`. Sequoia would choose any secret."""
    packets = [
        secret_packet if packet.fingerprint == secret_packet.fingerprint else packet
        for component in list_components(armored)
        for packet in component.packets
    ]
    try:
        return Tsk.from_packets(packets, load_policy()).signer()
    except RuntimeError as error:
        raise SignerError(f"the key cannot sign: {format_sequoia_error(error)}") from None


def _list_secret_packets(secret: bytes) -> Iterator[tuple[str, Packet]]:
    for packet in PacketPile.from_bytes(secret):
        if packet.tag in (Tag.SecretKey, Tag.SecretSubkey) and packet.fingerprint:
            yield packet.fingerprint.upper(), packet
