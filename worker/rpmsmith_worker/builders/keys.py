"""SSH keys for one disposable builder."""

import io
from typing import NamedTuple

import paramiko
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, PublicFormat

from rpmsmith_worker.remote.ssh import SshCredentials


class KeyPair(NamedTuple):
    private: str
    public: str


def generate_key_pair() -> KeyPair:
    key = Ed25519PrivateKey.generate()
    private = key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption())
    return KeyPair(
        private.decode(), key.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH).decode()
    )


def create_credentials(user: str, client_private: str, host_public: str) -> SshCredentials:
    key = paramiko.Ed25519Key.from_private_key(io.StringIO(client_private))
    return SshCredentials(user, [key], lambda offered: offered.get_base64() == host_public.split()[1])
