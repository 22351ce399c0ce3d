"""Uses every name that docs/signing.md documents, with each parameter passed by keyword."""

from contextlib import closing
from dataclasses import asdict

import pytest

from rpmsmith_signer.digests import check_digests
from rpmsmith_signer.errors import BadRpm, NoKey, SignerError
from rpmsmith_signer.header import read_nevra
from rpmsmith_signer.signer import Key, Signer, open_signer
from tests.signer.reference_tools import generate_secret_key, is_accepted_by_gpg, is_accepted_by_rpm


def test_documented_names(tmp_path, create_rpm):
    project, path, missing_path = "acme/tools", create_rpm(), tmp_path / "missing.rpm"
    check_digests(path=path)
    assert list(asdict(read_nevra(path=path))) == ["name", "epoch", "version", "release", "arch"]
    options = {"backend": "gnupg", "domain": "example.org", "keygen_url": None, "sign_command": ["sign"]}
    with closing(open_signer(home=tmp_path / "keys", **options)) as signer:
        assert isinstance(signer, Signer)
        with pytest.raises(NoKey):
            signer.key(project=project)
        key = signer.key(project=project, create=True, published=tmp_path / "pubkey.gpg")
        assert signer.keys() == [Key(key.project, key.fingerprint, key.user_id, key.expires, key.armored)]
        errors = signer.sign_rpms(key=key, paths=[path, missing_path], in_place=False, check=True)
        assert {path: type(error) for path, error in errors.items()} == {missing_path: BadRpm}
        assert is_accepted_by_rpm(key, path)
        assert is_accepted_by_gpg(key, b"data", signer.sign_detached(key=key, data=b"data"))
        assert signer.rotate(project=project).fingerprint != key.fingerprint
        with pytest.raises(SignerError):
            signer.sign_detached(key=key, data=b"data")
        imported = signer.import_key(project=project, secret=generate_secret_key())
        assert signer.extend(project=project) == imported
        assert signer.extend_expiring() == []
