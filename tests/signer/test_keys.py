import codecs
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import timedelta
from importlib.resources import files

import psutil
import pytest
from pysequoia import Profile, Tsk

from rpmsmith_signer import gpg
from rpmsmith_signer.errors import NoKey, SignerError
from rpmsmith_signer.signer import open_signer
from tests.signer.reference_tools import (
    format_future_time,
    generate_secret_key,
    is_accepted_by_gpg,
    is_accepted_by_rpm,
)
from tests.support.mount_namespace import MountNamespace

YEAR = timedelta(days=365)


def is_valid_for_five_years(key):
    return key.expires_within(5 * YEAR + timedelta(days=1)) and not key.expires_within(4 * YEAR)


def test_a_new_key_has_coprs_identity(tmp_path):
    with closing(open_signer(tmp_path / "new" / "home", domain="example.org")) as signer:
        with pytest.raises(NoKey):
            signer.key("@acme/tools")
        assert signer.keys() == []
        key = signer.key("@acme/tools", create=True)
        assert key.user_id == "@acme_tools (None) <@acme#tools@copr.example.org>"
        assert key.armored.startswith("-----BEGIN PGP PUBLIC KEY BLOCK-----")
        assert is_valid_for_five_years(key)
        assert signer.keys() == [key] == [signer.key("@acme/tools", create=True)]
    assert not any(path.stat().st_mode & 0o077 for path in (tmp_path / "new").rglob("*"))


def test_similar_names_get_their_own_keys(signer, key):
    similar = [signer.key(project, create=True) for project in ("@acme/tools", "cme/tools", "acme/Tools")]
    assert len({each.fingerprint for each in [key, *similar]}) == 4


@pytest.mark.parametrize(
    "project", ["", "a", "a/b/c", "../../x", "a/b\nKey-Type: DSA", "a/b\n", "a#b/c", "a/b:pr:1"]
)
def test_bad_project_names_are_rejected(signer, project):
    with pytest.raises(SignerError, match="not a project name"):
        signer.key(project, create=True)


def test_racing_threads_and_processes_make_one_key(signer, key_directory):
    code = (
        "import sys, pathlib, rpmsmith_signer.signer as s;"
        "print(s.open_signer(pathlib.Path(sys.argv[1])).key('new/one', create=True).fingerprint, end='')"
    )

    def create_key(number):
        if number < 3:
            return subprocess.check_output([sys.executable, "-c", code, key_directory], text=True)
        time.sleep(0.1)
        return signer.key("new/one", create=True).fingerprint

    with ThreadPoolExecutor(10) as pool:
        assert len(set(pool.map(create_key, range(10)))) == 1
    assert len(list(key_directory.glob("secrets/*"))) == 3


@pytest.mark.parametrize("project", ["acme/tools", "new/one"])
@pytest.mark.parametrize("content", ["another project's", "", "not a key"])
def test_a_published_key_is_never_silently_replaced(signer, tmp_path, project, content):
    published, before = tmp_path / "pubkey.gpg", signer.keys()
    published.write_text(signer.key("acme/other").armored if content == "another project's" else content)
    for create in True, False:
        with pytest.raises(SignerError, match=r"pubkey\.gpg is not a key that this signer holds"):
            signer.key(project, create=create, published=published)
    assert signer.keys() == before


def test_a_lost_secret_is_an_error_until_rotated(signer, key, key_directory):
    shutil.rmtree(key_directory / "secrets" / key.fingerprint)
    with pytest.raises(SignerError, match=r"secret .* is missing"):
        signer.key(key.project, create=True)
    assert signer.rotate(key.project) == signer.key(key.project)


def test_a_corrupt_record_is_an_error_not_a_new_key(signer, key_directory):
    (key_directory / "projects" / "acme#tools.json").write_text("{")
    with pytest.raises(SignerError, match=r"acme#tools\.json is corrupt"):
        signer.key("acme/tools", create=True)


def test_rotation_by_another_signer_is_detected(signer, key, key_directory, create_rpm, tmp_path):
    path, published = create_rpm(), tmp_path / "pubkey.gpg"
    published.write_text(key.armored, "utf-8-sig", newline="\r\n")
    signer.sign_rpms(key, [path])
    with closing(open_signer(key_directory, backend="gnupg")) as other_signer:
        new = other_signer.rotate(key.project)
    assert new.fingerprint != key.fingerprint
    assert signer.key(key.project, published=published) == new
    with pytest.raises(SignerError, match="no longer the key"):
        signer.sign_detached(key, b"")
    signer.sign_rpms(new, [path])
    assert is_accepted_by_rpm(new, path)


@pytest.mark.parametrize("method", ["rotate", "extend"])
def test_a_mistyped_project_gets_no_key(signer, method):
    with pytest.raises(NoKey):
        getattr(signer, method)("acme/tolls")


@pytest.mark.parametrize("backend", ["inprocess", "gnupg"])
@pytest.mark.parametrize(
    "key_options",
    [
        {"algorithm": "ed25519"},
        {"algorithm": "rsa2048", "usage": "cert", "subkey": "never"},
        {"algorithm": "rsa2048", "options": ["--cert-digest-algo=SHA1"]},
    ],
)
def test_an_imported_key_signs(signer, create_rpm, monkeypatch, key_options):
    if "options" in key_options:  # rpm 6 imports a key that is certified with SHA-1 only under such a policy
        monkeypatch.setenv("RPM_SEQUOIA_CRYPTO_POLICY", str(files("rpmsmith_signer") / "policy.toml"))
    key = signer.import_key("acme/tools", generate_secret_key(**key_options))
    assert (key.user_id, key.expires) == ("Packager <packager@example.org>", None)
    assert signer.extend(key.project) == signer.key(key.project) == key
    paths = [create_rpm(f"{name}.rpm", name) for name in ("v4", "el6", "el7-large", "v6")]
    assert signer.sign_rpms(key, paths) == {}
    assert is_accepted_by_rpm(key, *paths)


@pytest.mark.parametrize("backend", ["inprocess", "gnupg"])
def test_a_curve_that_needs_a_longer_hash_signs(signer):
    signer.import_key("acme/tools", generate_secret_key(algorithm="nistp384", expire="1y"))
    key = signer.extend("acme/tools")
    assert is_accepted_by_gpg(key, b"data", signer.sign_detached(key, b"data"))


def test_a_key_file_saved_on_windows_is_imported(signer):
    secret = generate_secret_key()
    saved = codecs.BOM_UTF8 + secret.replace(b"\n", b"\r\n") + b"\r\n"
    assert signer.import_key("a/b", saved).fingerprint == signer.import_key("a/c", secret).fingerprint


@pytest.mark.parametrize(
    ("create_secret", "message"),
    [
        (lambda: b"", "exactly one"),
        (lambda: b"hello", "exactly one"),
        (lambda: bytes(2 << 20), "at most 1 MiB"),
        (lambda: generate_secret_key() + generate_secret_key(), "exactly one"),
        (
            lambda: bytes(Tsk.from_bytes(generate_secret_key()).extract_certificate()),
            "public key.*--export-secret-keys",
        ),
        (lambda: generate_secret_key(passphrase="sesame"), "has a passphrase.*--change-passphrase"),
        (lambda: generate_secret_key(usage="cert"), "secret signing key"),
        (lambda: generate_secret_key(algorithm="rsa1024"), "RSA1024 is not considered secure"),
        (lambda: bytes(Tsk.generate("v6", profile=Profile.RFC9580)), "version 4"),
    ],
)
def test_an_unusable_key_is_not_imported(signer, key, key_directory, create_secret, message):
    with pytest.raises(SignerError, match=message):
        signer.import_key(key.project, create_secret())
    assert signer.key(key.project) == key
    assert len(list(key_directory.glob("secrets/*"))) == 2


@pytest.mark.parametrize("option", ["expire", "subkey"])
def test_a_key_near_expiry_is_extended_after_a_warning(signer, create_rpm, caplog, option):
    key_options = {option: format_future_time(days=30), "usage": "cert" if option == "subkey" else "sign"}
    old = signer.import_key("acme/tools", generate_secret_key(**key_options))
    assert "the key of acme/tools expires on" in caplog.text
    path = create_rpm()
    signer.sign_rpms(old, [path])
    new = signer.key("acme/tools")
    assert new.fingerprint == old.fingerprint
    assert is_valid_for_five_years(new)
    assert is_accepted_by_rpm(new, path)
    assert is_accepted_by_gpg(new, b"data", signer.sign_detached(old, b"data"))


def test_only_expiring_keys_are_extended(signer):
    signer.import_key("acme/expiring", generate_secret_key(expire=format_future_time(days=30)))
    signer.import_key("acme/expired", generate_secret_key(expire="1y"))
    (extended,) = signer.extend_expiring()
    assert extended.project == "acme/expiring"
    assert is_valid_for_five_years(extended)
    assert signer.extend_expiring() == []


@pytest.mark.parametrize("backend", ["inprocess", "gnupg"])
@pytest.mark.parametrize("key_options", [{"expire": "1y"}, {"usage": "cert", "subkey": "1y"}])
def test_an_expired_key_signs_nothing_until_extended(signer, create_rpm, key_options):
    signer.import_key("acme/tools", generate_secret_key(**key_options))
    path, key = create_rpm(), signer.key("acme/tools")
    unsigned = path.read_bytes()
    with pytest.raises(SignerError, match=r"expired .* key extend -p acme/tools"):
        signer.sign_rpms(key, [path])
    assert path.read_bytes() == unsigned
    key = signer.extend("acme/tools")
    signer.sign_rpms(key, [path])
    assert is_accepted_by_rpm(key, path)


def list_agent_processes(home_directory):
    """Return the running processes of the agent that uses `home_directory`."""
    return [
        process
        for process in psutil.process_iter(["cmdline"])
        if str(home_directory) in (process.info["cmdline"] or [])
    ]


def test_no_agent_outlives_its_session():
    with gpg.open_session(None) as session:
        assert list_agent_processes(session._home_directory)
    assert not list_agent_processes(session._home_directory)
    assert not session._home_directory.exists()


@pytest.mark.parametrize("backend", ["inprocess", "gnupg"])
def test_keys_work_where_the_host_configures_keyboxd(key_directory, tmp_path, backend):
    """GnuPG 2.2 has no keyboxd, so this test is for `make test-next`."""
    (tmp_path / "common.conf").write_text("use-keyboxd\n")
    code = """
import pathlib, sys, psutil
from rpmsmith_signer.signer import open_signer
signer = open_signer(pathlib.Path(sys.argv[1]), backend=sys.argv[2])
for key in signer.key("acme/tools"), signer.key("acme/new", create=True):
    signer.sign_detached(key, b"data")
daemons = [each for each in psutil.process_iter() if each.name() == "keyboxd"]
assert not psutil.wait_procs(daemons, timeout=20)[1]
"""
    command = ["bwrap", "--dev-bind", "/", "/", "--unshare-pid", "--proc", "/proc", "--tmpfs", "/etc"]
    command += ["--ro-bind", tmp_path / "common.conf", "/etc/gnupg/common.conf"]
    subprocess.run([*command, sys.executable, "-c", code, key_directory, backend], check=True)


def test_no_agent_outlives_a_killed_process(key, key_directory):
    code = """
import os, pathlib, sys
from rpmsmith_signer.gpg import open_session
with open_session(None, pathlib.Path(sys.argv[1])) as gpg:
    print(gpg._home_directory, end="", flush=True)
    os.kill(os.getpid(), 9)
"""
    secrets = key_directory / "secrets" / key.fingerprint
    result = subprocess.run([sys.executable, "-c", code, secrets], capture_output=True, text=True)
    assert result.returncode == -signal.SIGKILL
    _, alive = psutil.wait_procs(list_agent_processes(result.stdout), timeout=20)
    assert not alive or not list_agent_processes(result.stdout)
    assert list(secrets.iterdir())


def test_a_suspended_agent_times_out(key, key_directory, monkeypatch):
    with gpg.open_session(key, key_directory / "secrets" / key.fingerprint) as session:
        monkeypatch.setattr(gpg, "TIMEOUT", 0.3)
        for process in list_agent_processes(session._home_directory):
            process.suspend()
        with pytest.raises(SignerError, match="could not sign"):
            session.sign(b"data")
    assert not list_agent_processes(session._home_directory)


def test_an_unknown_backend_is_rejected(tmp_path):
    with pytest.raises(SignerError, match="unknown signing backend 'gpg'"):
        open_signer(tmp_path, backend="gpg")


def test_a_key_that_cannot_be_stored_names_the_full_disk(tmp_path):
    with MountNamespace() as namespace:
        namespace.mount_tmpfs(tmp_path / "disk", "size=1m")
        with closing(open_signer(namespace.resolve(tmp_path / "disk/keys"))) as signer:
            filler = namespace.fill_disk(tmp_path / "disk/filler")
            with pytest.raises(SignerError, match="No space left on device"):
                signer.key("acme/tools", create=True)
            filler.unlink()
            assert signer.key("acme/tools", create=True).project == "acme/tools"


def test_a_key_is_generated_if_the_disk_was_full_only_while_gnupg_wrote_it(tmp_path, monkeypatch):
    def fail_once(session, identity):
        monkeypatch.undo()
        raise SignerError("GnuPG could not generate a key: gpg: agent_genkey failed: Unknown system error")

    monkeypatch.setattr(gpg.GnupgSession, "generate_key", fail_once)
    with closing(open_signer(tmp_path)) as signer:
        key = signer.key("acme/tools", create=True)
    assert [path.name for path in (tmp_path / "secrets").iterdir()] == [key.fingerprint]
