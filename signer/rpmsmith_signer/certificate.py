"""The structure of an OpenPGP certificate: its primary key and subkeys, and which of them signs."""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache, lru_cache
from pathlib import Path

from pysequoia import Cert, Policy
from pysequoia.packet import Packet, PacketPile, SignatureType, Tag

NEVER = datetime.max.replace(tzinfo=UTC)


@dataclass(frozen=True)
class KeyComponent:
    """The primary key or a subkey."""

    fingerprint: str
    is_primary: bool
    created: datetime
    expires: datetime  # NEVER if it does not expire; never later than the primary key
    is_revoked: bool
    can_sign: bool
    packets: list[Packet]


@cache
def load_policy() -> Policy:
    return Policy.from_sequoia_config_file(Path(__file__).with_name("policy.toml"))


@lru_cache(maxsize=1024)
def parse_certificate(armored: str) -> Cert:
    return Cert.from_bytes(armored.encode(), load_policy())


@lru_cache(maxsize=1024)
def list_components(armored: str) -> list[KeyComponent]:
    """Return the primary key, then the subkeys."""
    groups: list[list[Packet]] = []
    for packet in PacketPile.from_bytes(bytes(parse_certificate(armored))):
        if packet.tag in (Tag.PublicKey, Tag.PublicSubkey):
            groups.append([])
        groups[-1].append(packet)
    primary = _read_component(groups[0], None)
    return [primary, *(_read_component(packets, primary) for packets in groups[1:])]


@lru_cache(maxsize=1024)
def list_key_ids(armored: str) -> set[str]:
    return {component.fingerprint[-16:].lower() for component in list_components(armored)}


def select_signing_component(armored: str, offline_keys: Collection[str]) -> KeyComponent | None:
    """Return the usable key that expires last. The primary key is preferred, and then the newest subkey.

    The choice does not depend on the time or the backend. `offline_keys` are fingerprints without a secret.
    """
    usable = (
        component
        for component in list_components(armored)
        if component.can_sign and not component.is_revoked and component.fingerprint not in offline_keys
    )
    return max(usable, key=lambda each: (each.expires, each.is_primary, each.created), default=None)


def remove_revoked_subkeys(armored: str) -> str:
    """rpm 4.18 does not import a certificate that has one."""
    components = list_components(armored)
    kept = [component for component in components if component.is_primary or not component.is_revoked]
    if len(kept) == len(components):
        return armored
    return str(Cert.from_packets([packet for each in kept for packet in each.packets], load_policy()))


def merge_certificates(old: str, new: str) -> str:
    """Return `new` with the subkeys that only `old` has, which is another version of the same key."""
    old = remove_revoked_subkeys(old)
    if list_key_ids(old) <= list_key_ids(new):
        return new
    return str(parse_certificate(new).merge(parse_certificate(old)))


def _read_component(packets: list[Packet], primary: KeyComponent | None) -> KeyComponent:
    fingerprint, created = packets[0].fingerprint, packets[0].key_created
    assert fingerprint and created
    issuer = (primary.fingerprint if primary else fingerprint)[-16:].lower()
    signatures = [
        packet
        for packet in packets
        if packet.tag == Tag.Signature
        and (packet.issuer_fingerprint or packet.issuer_key_id or "").endswith(issuer)
    ]
    bindings = [signature for signature in signatures if signature.key_flags] or signatures
    binding = max(bindings, key=lambda signature: signature.signature_created or created, default=None)
    flags = binding.key_flags if binding else None
    validity = binding.key_validity_period if binding else None
    expires = min(created + validity if validity else NEVER, primary.expires if primary else NEVER)
    revocations = (SignatureType.KeyRevocation, SignatureType.SubkeyRevocation)
    return KeyComponent(
        fingerprint=fingerprint.upper(),
        is_primary=not primary,
        created=created,
        expires=expires,
        is_revoked=any(signature.signature_type in revocations for signature in signatures),
        can_sign=flags.signing if flags else not primary,
        packets=packets,
    )
