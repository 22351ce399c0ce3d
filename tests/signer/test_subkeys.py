"""Only a valid key or subkey signs, and rpm and gpg accept the public key."""

import json
from functools import cache

import pytest
from pysequoia import Sig

from rpmsmith_signer import gpg
from rpmsmith_signer.certificate import parse_certificate
from rpmsmith_signer.errors import SignerError
from rpmsmith_signer.key_store import KeyStore
from rpmsmith_signer.keys import Key
from tests.signer.reference_tools import (
    format_future_time,
    generate_key_with_subkeys,
    generate_secret_key,
    is_accepted_by_gpg,
    is_accepted_by_rpm,
)

# The arguments of `generate_key_with_subkeys`, and the index of the key that signs. 0 is the primary key.
CASES = {
    "revoked": ({"subkeys": ["revoked"]}, 0),
    "expired": ({"subkeys": ["1d"]}, 0),
    "offline primary": ({"subkeys": ["never"], "export": "--export-secret-subkeys"}, 1),
    "newer are invalid": ({"subkeys": ["never", "revoked", "1d"], "usage": "cert"}, 1),
}


@cache
def generate_case(case):
    return generate_key_with_subkeys(**CASES[case][0])


@pytest.mark.parametrize("backend", ["inprocess", "gnupg"])
@pytest.mark.parametrize("case", CASES)
def test_a_valid_key_signs(signer, create_rpm, case):
    (secret, fingerprints), index = generate_case(case), CASES[case][1]
    key, path = signer.import_key("acme/tools", secret), create_rpm()
    assert (key.expires, signer.key("acme/tools")) == (None, key)
    assert signer.sign_rpms(key, [path]) == {}
    assert is_accepted_by_rpm(key, path)
    signature = signer.sign_detached(key, b"data")
    assert is_accepted_by_gpg(key, b"data", signature)
    assert Sig.from_bytes(signature).issuer_fingerprint.upper() == fingerprints[index]


@pytest.mark.parametrize(
    ("subkey", "message"), [("revoked", "signing key that is not revoked"), ("1d", "subkey expired on 2020")]
)
def test_a_file_whose_only_secret_is_invalid_is_rejected(signer, subkey, message):
    secret, _ = generate_key_with_subkeys([subkey], export="--export-secret-subkeys")
    with pytest.raises(SignerError, match=message):
        signer.import_key("acme/tools", secret)


def test_a_key_with_an_offline_primary_expires_with_its_subkey(signer):
    secret, _ = generate_key_with_subkeys([format_future_time(days=30)], export="--export-secret-subkeys")
    key = signer.import_key("acme/tools", secret)
    assert key.expires
    assert signer.key("acme/tools") == key
    with pytest.raises(SignerError, match="imported without its secret"):
        signer.extend("acme/tools")


def test_the_record_of_an_earlier_release_selects_a_valid_key(signer, key_directory):
    key = signer.import_key("acme/tools", generate_secret_key(subkey="1d"))
    fields = {name: getattr(key, name) for name in ("project", "fingerprint", "user_id", "armored")}
    record = {"key": {**fields, "expires": "2020-01-02T00:00:00+00:00"}, "retired": {}}
    (key_directory / "projects/acme#tools.json").write_text(json.dumps(record))
    assert signer.key("acme/tools") == key


def test_a_key_from_the_future_is_named_as_the_cause_and_can_be_rotated(signer, key_directory, monkeypatch):
    time_option = f"--faked-system-time={format_future_time(hours=8)}!"
    with pytest.raises(SignerError, match="is in the future"):
        signer.import_key("acme/tools", generate_secret_key(options=[time_option]))
    with monkeypatch.context() as patch:
        patch.setattr("rpmsmith_signer.gpg.OPTIONS", [*gpg.OPTIONS, time_option])
        key = signer.key("acme/tools")
        armored = signer._backend.create_key(signer._get_identity(key.project))
    future_key = Key(key.project, parse_certificate(armored).fingerprint.upper(), key.user_id, None, armored)
    KeyStore(key_directory).save_key(future_key, None)
    with pytest.raises(SignerError, match=r"is in the future.*key rotate -p acme/tools"):
        signer.sign_detached(signer.key("acme/tools"), b"data")
    key = signer.rotate("acme/tools")
    assert is_accepted_by_gpg(key, b"data", signer.sign_detached(key, b"data"))
