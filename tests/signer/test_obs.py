import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from pysequoia import Tsk

from rpmsmith_osutil.errors import DependencyUnavailable
from rpmsmith_signer import obs
from rpmsmith_signer.errors import NoKey, SignerError
from rpmsmith_signer.signer import open_signer
from tests.signer.reference_tools import (
    format_future_time,
    generate_secret_key,
    is_accepted_by_gpg,
    is_accepted_by_rpm,
    open_gpg,
)
from tests.signer.signing_host import OUTAGES, SigningHost

EMAIL, OTHER_EMAIL = "acme#tools@copr.localhost", "big-acme#tools@copr.localhost"


@pytest.fixture
def host():
    host = SigningHost()
    host.add_key("big-acme_tools", OTHER_EMAIL)
    host.add_key("acme_tools", EMAIL)
    return host


@pytest.fixture
def signer(host, tmp_path, monkeypatch):
    monkeypatch.setattr(obs, "RETRY_DELAYS", (0, 0))
    with host.serve() as options, closing(open_signer(tmp_path / "home", **options)) as signer:
        yield signer


def test_the_hosts_key_signs_every_kind_of_file(signer, key, host, create_rpm):
    assert key.fingerprint == host.keys[EMAIL].extract_certificate().fingerprint.upper()
    assert host.requests == []
    paths = [create_rpm(f"{kind}.rpm", kind) for kind in ("v4", "el7", "el7-large", "v6")]
    signer.sign_rpms(signer.key("big-acme/tools"), paths)
    assert signer.sign_rpms(key, paths) == {}
    assert is_accepted_by_gpg(key, b"repomd", signer.sign_detached(key, b"repomd"))
    assert is_accepted_by_rpm(key, *paths)


def test_keygen_creates_a_missing_key_after_a_transient_error(signer, host):
    with pytest.raises(NoKey):
        signer.key("@new/one")
    host.keygen_statuses = [500]
    assert signer.key("@new/one", create=True).user_id == "@new_one (None) <@new#one@copr.localhost>"
    assert host.requests == [{"name_real": "@new_one", "name_email": "@new#one@copr.localhost"}] * 2


@pytest.mark.parametrize("status", [400, 404, 500, 503])
def test_a_keygen_failure_names_the_service_and_only_its_rejection_is_final(signer, host, status):
    host.keygen_statuses = [status] * 3
    with pytest.raises(SignerError, match=rf"keygen service .* {status}") as raised:
        signer.key("new/one", create=True)
    assert isinstance(raised.value, DependencyUnavailable) == (status != 400)


@pytest.mark.parametrize("message", [*OUTAGES, "gpg: signing failed: Unusable secret key\n"])
def test_only_a_rejection_of_the_key_is_final(signer, key, host, message):
    host.outage = message
    with pytest.raises(SignerError, match=message.strip()) as raised:
        signer.sign_detached(key, b"data")
    assert isinstance(raised.value, DependencyUnavailable) == (message in OUTAGES)


@pytest.mark.parametrize("project", ["acme/tools", "new/one"])
def test_another_published_key_is_never_replaced(signer, host, tmp_path, project):
    published = tmp_path / "pubkey.gpg"
    published.write_text(signer.key("big-acme/tools").armored)
    with pytest.raises(SignerError, match="not a key that this signer holds"):
        signer.key(project, create=True, published=published)
    assert host.requests == []
    assert signer.key("big-acme/tools", published=published)


def test_a_public_key_of_another_address_is_rejected(signer, host):
    host.keys[EMAIL] = host.keys[OTHER_EMAIL]
    with pytest.raises(SignerError, match="did not return the key"):
        signer.key("acme/tools")


@pytest.mark.parametrize("kind", ["v4", "el7-large"])
@pytest.mark.parametrize("fault", ["empty", "text", "other key", "other data"])
def test_an_invalid_signature_is_never_written(signer, key, host, create_rpm, kind, fault):
    path = create_rpm(kind=kind)
    unsigned = path.read_bytes()

    def respond(email, data):
        if kind == "el7-large" and len(data) < 1 << 20:
            return None
        return {
            "empty": (0, b"", ""),
            "text": (0, b"<stdin>: already signed\n", ""),
            "other key": host.create_signature(OTHER_EMAIL, data),
            "other data": host.create_signature(email, data + b"!"),
        }[fault]

    host.on_sign = respond
    with pytest.raises(SignerError, match="not a signature by acme/tools's key"):
        signer.sign_rpms(key, [path])
    assert path.read_bytes() == unsigned


def test_a_refused_connection_is_retried(signer, key, host):
    failures = [(1, b"", "127.0.0.1: Connection refused\n")] * 2
    host.on_sign = lambda email, data: failures.pop() if failures else None
    assert is_accepted_by_gpg(key, b"data", signer.sign_detached(key, b"data"))


def test_an_unresponsive_host_times_out(signer, key, host, monkeypatch):
    monkeypatch.setattr(obs, "TIMEOUT", 0.2)
    done = threading.Event()
    host.on_sign = lambda email, data: done.wait(30) and None
    with pytest.raises(SignerError, match="did not finish within timeout="):
        signer.sign_detached(key, b"data")
    done.set()


def test_a_large_batch_runs_in_parallel_and_blocks_no_other_caller(signer, key, host, create_rpm):
    arrived, release = threading.Semaphore(0), threading.Event()

    def block(email, data):
        if email == EMAIL:
            arrived.release()
            release.wait(60)

    host.on_sign = block
    large_batch, single_path = [create_rpm(f"{number}.rpm") for number in range(70)], create_rpm()
    with ThreadPoolExecutor() as pool:
        large_future = pool.submit(signer.sign_rpms, key, large_batch)
        try:
            assert all(arrived.acquire(timeout=30) for _ in range(obs.ObsBackend.concurrency))
            assert signer.sign_rpms(signer.key("big-acme/tools"), [single_path]) == {}
            assert not large_future.done()
        finally:
            release.set()
    assert large_future.result() == {}


def test_an_extension_by_the_host_is_fetched(signer, host):
    host.add_key("acme_tools", EMAIL, expire=format_future_time(days=30))
    old = signer.key("acme/tools")
    assert signer.extend_expiring() == []
    with open_gpg() as run_gpg:
        run_gpg("--import", data=bytes(host.keys[EMAIL]))
        run_gpg("--quick-set-expire", old.fingerprint, "5y")
        host.keys[EMAIL] = Tsk.from_bytes(run_gpg("--export-secret-keys").stdout)
    (new,) = signer.extend_expiring()
    assert new.fingerprint == old.fingerprint
    assert new.expires.year >= old.expires.year + 4


def test_a_key_replaced_on_the_host_is_accepted_only_after_rotation(signer, key, host):
    with pytest.raises(SignerError, match="replace it there"):
        signer.rotate(key.project)
    cert = host.add_key("acme_tools", EMAIL)
    with pytest.raises(SignerError, match="not a signature by"):
        signer.sign_detached(signer.key(key.project), b"data")
    with pytest.raises(SignerError, match="rotate to accept it"):
        signer.extend(key.project)
    assert signer.rotate(key.project).fingerprint == cert.fingerprint.upper()


def test_secrets_cannot_be_imported(signer):
    with pytest.raises(SignerError, match="on the signing host"):
        signer.import_key("acme/tools", generate_secret_key())
