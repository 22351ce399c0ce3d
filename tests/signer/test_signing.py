import base64
import errno
import os
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from pysequoia import Sig

from rpmsmith_signer.errors import SignerError
from tests.signer.reference_tools import is_accepted_by_gpg, is_accepted_by_rpm
from tests.signer.rpms import LAYOUTS, Rpm, encode_binary, encode_string

both_backends = pytest.mark.parametrize("backend", ["inprocess", "gnupg"])


def sign_in_child(key_directory, path, prelude):
    """Sign in a process that runs `prelude` once the key is loaded."""
    code = f"""
import os, resource, signal, sys
from pathlib import Path
from rpmsmith_signer.signer import open_signer
signer = open_signer(Path(sys.argv[1]))
key = signer.key("acme/tools")
signer.sign_detached(key, b"")
{prelude}
signer.sign_rpms(key, [Path(sys.argv[2])])
"""
    return subprocess.run(
        [sys.executable, "-B", "-c", code, key_directory, path], capture_output=True, text=True
    )


def list_temporary_files(directory):
    return list(directory.glob(".*"))


@both_backends
def test_every_layout_is_signed_once(signer, key, create_rpm):
    paths = [create_rpm(f"{kind}.rpm", kind) for kind in [*LAYOUTS, "source"]]
    before = [Rpm.parse(path.read_bytes()) for path in paths]
    assert not is_accepted_by_rpm(key, paths[0])
    assert signer.sign_rpms(key, paths) == {}
    assert is_accepted_by_rpm(key, *paths)
    signed = [path.read_bytes() for path in paths]
    for old, new in zip(before, map(Rpm.parse, signed), strict=True):
        assert (old.lead, old.header, old.payload) == (new.lead, new.header, new.payload)
        assert all(new.signatures[tag] == old.signatures[tag] for tag in old.signatures.keys() - {999, 1008})
    assert signer.sign_rpms(key, paths + paths) == {}
    assert [path.read_bytes() for path in paths] == signed


@pytest.mark.parametrize(("kind", "tags"), [("v4", {268}), ("el7", {268, 1002}), ("v6", {268, 278})])
def test_other_signatures_are_replaced_in_place(signer, key, create_rpm, kind, tags):
    path = create_rpm(kind=kind)
    other = signer.key("acme/other")
    signer.sign_rpms(other, [path])
    rpm = Rpm.parse(path.read_bytes())
    rpm.signatures |= {
        267: encode_binary(b"junk"),
        1005: encode_binary(b"junk"),
        278: encode_string("anVuaw==", 8),
    }
    path.write_bytes(bytes(rpm))
    before = path.stat()
    signer.sign_rpms(key, [path])
    assert is_accepted_by_rpm(key, path)
    assert not is_accepted_by_rpm(other, path)
    assert (path.stat().st_ino, path.stat().st_size) == (before.st_ino, before.st_size)
    signatures = Rpm.parse(path.read_bytes()).signatures
    assert signatures.keys() & {267, 268, 278, 1002, 1005} == tags
    if kind == "v6":
        assert signatures[278] == encode_string(base64.b64encode(signatures[268][2]).decode(), 8)
        assert max(signatures) == 999


def test_a_signature_copied_from_another_file_is_replaced(signer, key, create_rpm):
    other_path, path = create_rpm("donor.rpm", "source"), create_rpm()
    signer.sign_rpms(key, [other_path])
    rpm = Rpm.parse(path.read_bytes())
    rpm.signatures[268] = Rpm.parse(other_path.read_bytes()).signatures[268]
    path.write_bytes(bytes(rpm))
    signer.sign_rpms(key, [path])
    assert is_accepted_by_rpm(key, path)


def test_file_signatures_are_preserved_and_unknown_tags_are_dropped(signer, key, create_rpm):
    path = create_rpm()
    rpm = Rpm.parse(path.read_bytes())
    rpm.signatures |= {274: encode_string("030204aa", 8), 500: encode_string("unsigned content")}
    path.write_bytes(bytes(rpm))
    signer.sign_rpms(key, [path])
    signatures = Rpm.parse(path.read_bytes()).signatures
    assert signatures[274] == rpm.signatures[274]
    assert 500 not in signatures


def test_any_size_of_reserved_space_works(signer, key, built_rpms, tmp_path):
    rpm = Rpm.parse(built_rpms[0])
    paths = []
    for reserved_size in range(340, 440):
        rpm.signatures[1008] = encode_binary(bytes(reserved_size))
        paths.append(tmp_path / f"{reserved_size}.rpm")
        paths[-1].write_bytes(bytes(rpm))
    assert signer.sign_rpms(key, paths) == {}
    assert is_accepted_by_rpm(key, *paths)


@settings(derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(offset=st.integers(96, 400), noise=st.binary(min_size=1, max_size=4))
@example(offset=96, noise=b"")
def test_a_corrupt_file_is_signed_or_left_unchanged(signer, key, create_rpm, offset, noise):
    path = create_rpm()
    good = path.read_bytes()
    bad = good[:offset] + noise + good[offset + len(noise) :]
    path.write_bytes(bad)
    if signer.sign_rpms(key, [path]):
        assert path.read_bytes() == bad != good
    else:
        rpm = Rpm.parse(path.read_bytes())
        assert (rpm.header, rpm.payload) == (Rpm.parse(good).header, Rpm.parse(good).payload)
        assert 268 in rpm.signatures


@pytest.mark.parametrize("check", [True, False])
def test_bad_files_are_rejected_by_name_and_the_rest_signed(signer, key, create_rpm, tmp_path, check):
    good = create_rpm("gut ü\n.rpm")
    data = good.read_bytes()
    bad = {"empty": b"", "text": b"hello" * 100, "short": data[:-10], "stub": data[:300]}
    if check:
        bad["flipped"] = data[:-1] + bytes([data[-1] ^ 1])
    for name, content in bad.items():
        (tmp_path / name).write_bytes(content)
    paths = [tmp_path / name for name in [*bad, "missing"]]
    errors = signer.sign_rpms(key, [*paths, good], check=check)
    assert list(errors) == paths
    assert all(str(error).startswith(f"{path}: ") for path, error in errors.items())
    assert {name: (tmp_path / name).read_bytes() for name in bad} == bad
    assert is_accepted_by_rpm(key, good)


def test_a_hard_linked_copy_is_not_changed(signer, key, create_rpm, tmp_path):
    path = create_rpm()
    path.chmod(0o640)
    unsigned = path.read_bytes()
    (tmp_path / "link.rpm").hardlink_to(path)
    signer.sign_rpms(key, [path])
    assert is_accepted_by_rpm(key, path)
    assert (tmp_path / "link.rpm").read_bytes() == unsigned
    assert path.stat().st_mode & 0o777 == 0o640


def test_a_reader_of_a_published_file_keeps_the_old_one(signer, key, create_rpm):
    path = create_rpm("x" * 251 + ".rpm")
    unsigned = path.read_bytes()
    with path.open("rb") as download:
        signer.sign_rpms(key, [path], in_place=False)
        assert download.read() == unsigned
    assert is_accepted_by_rpm(key, path)


def test_a_link_to_a_read_only_file_stays_a_link(signer, key, create_rpm, tmp_path):
    path, link = create_rpm(kind="no-reserve"), tmp_path / "link.rpm"
    path.chmod(0o444)
    link.symlink_to(path)
    signer.sign_rpms(key, [link])
    assert link.is_symlink()
    assert is_accepted_by_rpm(key, path)


@pytest.mark.parametrize("kind", ["v4", "no-reserve"])
def test_a_partial_write_corrupts_nothing(key_directory, create_rpm, tmp_path, kind):
    path = create_rpm(kind=kind)
    unsigned = path.read_bytes()
    result = sign_in_child(key_directory, path, "resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))")
    assert f"SignerError: {path}: [Errno {errno.EFBIG}]" in result.stderr
    assert path.read_bytes() == unsigned
    assert not list_temporary_files(tmp_path)


def test_a_crash_corrupts_nothing_and_the_next_run_cleans_up(
    signer, key, key_directory, create_rpm, tmp_path
):
    path = create_rpm(kind="no-reserve")
    unsigned = path.read_bytes()
    result = sign_in_child(
        key_directory, path, "os.sendfile = lambda *_: os.kill(os.getpid(), signal.SIGKILL)"
    )
    assert result.returncode == -signal.SIGKILL
    assert path.read_bytes() == unsigned
    assert list_temporary_files(tmp_path)
    signer.sign_rpms(key, [path])
    assert is_accepted_by_rpm(key, path)
    assert not list_temporary_files(tmp_path)


def test_racing_rewrites_leave_a_whole_file(signer, key, create_rpm, tmp_path):
    path = create_rpm(kind="v4-large")
    with ThreadPoolExecutor(8) as pool:
        results = list(
            pool.map(lambda _: signer.sign_rpms(key, [path], in_place=False, check=False), range(8))
        )
    assert results == [{}] * 8
    assert is_accepted_by_rpm(key, path)
    assert not list_temporary_files(tmp_path)


@both_backends
def test_gpg_accepts_detached_signatures(signer, key):
    data = os.urandom(3 << 20)
    signature = signer.sign_detached(key, data)
    assert signature.startswith(b"-----BEGIN PGP SIGNATURE-----")
    assert is_accepted_by_gpg(key, data, signature)
    assert not is_accepted_by_gpg(key, data + b"!", signature)


def test_rsa_signatures_with_a_leading_zero_are_well_formed(signer, key):
    signed = ((data, signer.sign_detached(key, data)) for data in (b"%d" % n for n in range(20_000)))
    usual_size = max(len(bytes(Sig.from_bytes(next(signed)[1]))) for _ in range(10))
    data, signature = next(pair for pair in signed if len(bytes(Sig.from_bytes(pair[1]))) < usual_size)
    assert is_accepted_by_gpg(key, data, signature)


def test_missing_gnupg_is_named(signer, key, monkeypatch):
    monkeypatch.setenv("PATH", tempfile.gettempdir())
    with pytest.raises(SignerError, match=r"cannot run GnuPG.*gpg-agent"):
        signer.sign_detached(key, b"")


def test_relative_paths_work(signer, key, create_rpm, tmp_path, monkeypatch):
    create_rpm("-r.rpm", "el6")
    monkeypatch.chdir(tmp_path)
    assert signer.sign_rpms(key, [Path("-r.rpm")]) == {}
    assert is_accepted_by_rpm(key, tmp_path / "-r.rpm")
