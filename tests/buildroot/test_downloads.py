"""Mirrors, metadata and signatures."""

import base64
import gzip
import hashlib
import struct
import time
from contextlib import suppress
from functools import partial
from urllib.parse import urlsplit

import pytest
import rpm_rs
from hypothesis import given
from hypothesis import strategies as st

from rpmsmith_buildroot.download import MirrorError, join_url
from rpmsmith_buildroot.errors import RepositoryError
from rpmsmith_buildroot.repomd import parse_mirror_list, parse_repomd
from rpmsmith_osutil.urls import has_url_prefix
from tests.buildroot.plans import BASE, define_repository, download_base, list_installed, resolve
from tests.support.clients import is_signed
from tests.support.distribution import create_repository, get_distribution
from tests.support.distribution_repository import PackageSpec, write_repodata
from tests.support.mirror import ARCH, Corrupt, Mirror, Redirect, Stall, Status, Trickle, Truncate

FAULTS = [
    (Status(404), "HTTP 404"),
    (Status(503), "HTTP 503"),
    (Truncate(), "truncated"),
    (Corrupt(), "checksum is not"),
    (Stall(), "no data for 1 s"),
    (Stall(before_headers=True), "no data for 1 s"),
    (Trickle(), "slower than 1000 bytes/s"),
]


@pytest.fixture
def rpm_file(mirror):
    return create_repository(mirror.directory / "repo", [BASE])[0]


@pytest.fixture
def repository(mirror, rpm_file):
    return define_repository(f"{mirror.url}/repo")


@pytest.mark.parametrize("compression", ["gz", "xz", "zst"])
def test_each_metadata_compression_is_read(session, mirror, compression):
    (rpm_file,) = create_repository(mirror.directory, [BASE], compression=compression)
    assert download_base(session, define_repository(mirror.url)) == rpm_file.read_bytes()


@pytest.mark.parametrize(("fault", "expected"), FAULTS, ids=repr)
@pytest.mark.parametrize("path_glob", ["*.rpm", "*primary*"])
def test_a_failed_download_is_named_and_not_cached(
    session, mirror, repository, rpm_file, path_glob, fault, expected
):
    mirror.set_fault(path_glob, fault)
    with pytest.raises(RepositoryError, match=f"cannot download .*{path_glob.strip('*')}.*{expected}"):
        download_base(session, repository)
    mirror.clear_faults()
    assert download_base(session, repository) == rpm_file.read_bytes()
    assert not [entry for entry in session.cache.list_entries() if entry.path.name[0] == "."]


@pytest.mark.parametrize("fault", [Status(404), Truncate(), Corrupt(), Stall()], ids=repr)
@pytest.mark.parametrize("kind", ["metalink", "mirrorlist"])
def test_the_next_mirror_replaces_one_that_fails(session, mirror, rpm_file, kind, fault):
    with Mirror(mirror.directory) as broken:
        broken.set_fault("*.rpm", fault)
        url = getattr(mirror, f"get_{kind}_url")("repo", [broken.url, mirror.url])
        assert download_base(session, define_repository(url, kind=kind)) == rpm_file.read_bytes()
        assert len(broken.list_requests("*.rpm")) == len(mirror.list_requests("*.rpm")) == 1


def test_a_mirror_list_may_have_variables(session, mirror):
    (rpm_file,) = create_repository(mirror.directory / ARCH / "os", [BASE])
    repository = define_repository(
        mirror.get_mirrorlist_url(f"{ARCH}/os"), kind="mirrorlist", variables=(("basearch", ARCH),)
    )
    assert download_base(session, repository) == rpm_file.read_bytes()


def test_a_mirror_whose_repomd_is_not_the_metalinks_is_skipped(session, mirror, rpm_file, tmp_path):
    create_repository(tmp_path / "stale/repo", [PackageSpec("base", "0")])
    with Mirror(tmp_path / "stale") as stale:
        url = mirror.get_metalink_url("repo", [stale.url, mirror.url])
        assert download_base(session, define_repository(url, kind="metalink")) == rpm_file.read_bytes()


def test_a_transient_error_is_retried(session, mirror, repository, rpm_file):
    mirror.set_fault("*.rpm", Status(503), count=2)
    assert download_base(session, repository) == rpm_file.read_bytes()


def test_metadata_is_requested_again_only_after_it_expires(session, mirror, repository):
    lasting = define_repository(repository.url, max_age=3600)
    resolve(session, lasting)
    create_repository(mirror.directory / "repo", [PackageSpec("base", "2")])
    mirror.requests.clear()
    assert list_installed(resolve(session, lasting).base) == ["base-1"]
    assert not mirror.requests
    assert list_installed(resolve(session, repository).base) == ["base-2"]


@pytest.mark.parametrize("path_glob", ["*", "*primary*"])
def test_the_cache_is_used_when_the_mirrors_fail(session, mirror, repository, messages, path_glob):
    expected = download_base(session, repository)
    create_repository(mirror.directory / "repo", [PackageSpec("base", "2")])
    mirror.set_fault(path_glob, Status(403))
    assert download_base(session, repository) == expected
    assert any(message.startswith("Using cached metadata") for message in messages)


def test_a_corrupt_cached_package_is_downloaded_again(session, repository, rpm_file):
    download_base(session, repository)
    (cached,) = (session.cache.directory / "packages").iterdir()
    cached.write_bytes(b"garbage")
    assert download_base(session, repository) == rpm_file.read_bytes()


def test_the_proxy_of_the_environment_is_used(session, mirror, rpm_file, monkeypatch):
    with Mirror(mirror.directory) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "")
        assert download_base(session, define_repository(f"{mirror.url}/repo")) == rpm_file.read_bytes()
        assert proxy.proxy_requests and not mirror.requests


@pytest.mark.parametrize(("signed", "expected"), [(False, "no signature"), ("other", "signature by key")])
def test_a_package_without_a_trusted_signature_is_rejected(session, mirror, signed, expected):
    create_repository(mirror.directory, [BASE], signed=signed)
    with pytest.raises(RepositoryError, match=f"base-1-1.td1.noarch is rejected: .*{expected}"):
        download_base(session, define_repository(mirror.url))
    assert not any((session.cache.directory / "packages").iterdir())
    assert download_base(session, define_repository(mirror.url, keys=None))


def test_any_key_of_a_file_may_have_signed(session, mirror):
    (rpm_file,) = create_repository(mirror.directory, [BASE], signed="other")
    keys = get_distribution().key_file.read_text() + get_distribution().other_key_file.read_text()
    assert download_base(session, define_repository(mirror.url, keys=(keys,))) == rpm_file.read_bytes()


def test_a_changed_payload_is_rejected_although_the_metadata_matches(session, mirror, repository, rpm_file):
    rpm_file.write_bytes(rpm_file.read_bytes()[:-3] + b"bad")
    write_repodata(mirror.directory / "repo", "gz")
    with pytest.raises(RepositoryError, match="payload does not match"):
        download_base(session, repository)


@pytest.mark.parametrize("content", [b"<metadata><package", gzip.compress(b"<metadata/>")[:-4]])
def test_invalid_primary_metadata_is_named(session, mirror, content):
    name = "primary.xml" if content.startswith(b"<") else "primary.xml.gz"
    (mirror.directory / "repodata").mkdir(parents=True)
    (mirror.directory / name).write_bytes(content)
    (mirror.directory / "repodata/repomd.xml").write_text(
        f'<repomd><data type="primary"><location href="{name}"/>'
        f'<checksum type="sha256">{hashlib.sha256(content).hexdigest()}</checksum></data></repomd>'
    )
    with pytest.raises(RepositoryError, match=r"invalid primary metadata|cannot decompress primary\.xml\.gz"):
        resolve(session, define_repository(mirror.url))


def test_credentials_reach_no_message(session, mirror, repository, messages):
    url = repository.url.replace("://", "://user:secret@") + "?token=secret"
    mirror.set_fault("*.rpm", Status(401))
    with pytest.raises(RepositoryError, match="HTTP 401") as raised:
        download_base(session, define_repository(url))
    assert messages and "secret" not in f"{raised.value}{messages}"


def test_a_redirect_cannot_leave_the_allowed_prefixes(session, mirror, repository):
    is_url_allowed = partial(has_url_prefix, prefixes=[repository.url])
    with Mirror(mirror.directory) as other:
        mirror.set_fault("*.rpm", Redirect(other.url))
        with pytest.raises(RepositoryError, match="is not an allowed URL"):
            download_base(session, define_repository(repository.url, is_url_allowed=is_url_allowed))
        assert not other.requests
        assert download_base(session, repository)


def test_a_server_cannot_name_a_local_file(session, mirror, repository):
    mirror.set_fault("*.rpm", Redirect(mirror.directory.as_uri()))
    with pytest.raises(RepositoryError, match="not a valid http or https URL"):
        download_base(session, repository)


@pytest.mark.parametrize(
    ("base_url", "href", "expected"),
    [
        ("http://h", "a/b+c.rpm", "http://h/a/b%2Bc.rpm"),
        ("http://h/x/?token=1", "a b%.rpm", "http://h/x/a%20b%25.rpm?token=1"),
        ("http://h/x/devel", "../a.rpm", "http://h/x/a.rpm"),
        ("file:///x", "a.rpm", "file:///x/a.rpm"),
    ],
)
def test_join_url(base_url, href, expected):
    assert join_url(base_url, href) == expected


@given(st.text())
def test_an_href_cannot_change_the_host(href):
    assert urlsplit(join_url("http://host/repo", href)).netloc == "host"


REPOMD = b"""<repomd><data type="primary">
<location href="p"/><checksum type="sha">AB</checksum><size>7</size></data></repomd>"""
METALINK = b"""<metalink><url preference="1">http://b/repodata/repomd.xml</url>
<url preference="9">https://a/repodata/repomd.xml</url></metalink>"""


@given(st.integers(0, 200), st.binary(max_size=8))
def test_a_damaged_document_is_parsed_or_is_a_mirror_error(offset, noise):
    assert parse_repomd(REPOMD, []) == {"primary": ("p", "sha1", "ab", 7)}
    assert parse_mirror_list(METALINK).mirrors == ["https://a/", "http://b/"]
    for parse, document in ((partial(parse_repomd, checksums=[]), REPOMD), (parse_mirror_list, METALINK)):
        with suppress(MirrorError):
            assert parse(document[:offset] + noise + document[offset:])


def test_a_version_3_signature_is_verified(session, mirror):
    """Red Hat's and SUSE's signing servers write this format, which GnuPG no longer creates."""
    (rpm_file,) = create_repository(mirror.directory, [BASE], signed=False)
    package = rpm_rs.Package.open(str(rpm_file))
    package.apply_signature(sign_version_3(package.header_bytes(), get_distribution().secret_key_file))
    package.write_file(str(rpm_file))
    write_repodata(mirror.directory, "gz")
    assert is_signed(get_distribution().key_file, rpm_file)
    assert download_base(session, define_repository(mirror.url)) == rpm_file.read_bytes()


def test_the_rsa_signature_counts_beside_one_of_an_unknown_key(session, mirror):
    """EL 9.7 and 10.1 put a post-quantum signature in the tag OPENPGP, and only that one."""
    (rpm_file,) = create_repository(mirror.directory, [BASE])
    (other_file,) = create_repository(mirror.directory.with_name("other"), [BASE], signed="other")
    metadata = rpm_rs.PackageMetadata.open(str(rpm_file))
    trusted = bytes(metadata.raw_signatures()[0])
    unknown = base64.b64encode(rpm_rs.PackageMetadata.open(str(other_file)).raw_signatures()[0]) + b"\0"
    data = trusted + unknown + struct.pack(">2IiI", 62, 7, -48, 16)
    index = struct.pack(">12I", 62, 7, len(data) - 16, 16, 268, 7, 0, len(trusted), 278, 8, len(trusted), 1)
    header = b"\x8e\xad\xe8\1" + struct.pack(">3I", 0, 3, len(data)) + index + data + bytes(-len(data) % 8)
    content = rpm_file.read_bytes()
    rpm_file.write_bytes(content[:96] + header + content[metadata.package_segment_offsets().header :])
    write_repodata(mirror.directory, "gz")
    assert download_base(session, define_repository(mirror.url)) == rpm_file.read_bytes()


def sign_version_3(data, secret_key_file):
    """Return an RSA/SHA-256 signature packet as in section 5.2.2 of RFC 4880."""
    packet = base64.b64decode("".join(secret_key_file.read_text().split("\n\n")[1].splitlines()[:-2]))[3:]

    def read_integer(offset):
        end = offset + 2 + (int.from_bytes(packet[offset : offset + 2]) + 7) // 8
        return int.from_bytes(packet[offset + 2 : end]), end

    modulus, offset = read_integer(6)
    _, public_size = read_integer(offset)
    exponent, _ = read_integer(public_size + 1)
    key_id = hashlib.sha1(b"\x99" + public_size.to_bytes(2) + packet[:public_size]).digest()[-8:]
    hashed = b"\0" + int(time.time()).to_bytes(4)
    digest = hashlib.sha256(data + hashed).digest()
    padded = b"\1" + (b"\0" + bytes.fromhex("3031300d060960864801650304020105000420") + digest).rjust(
        254, b"\xff"
    )
    value = pow(int.from_bytes(padded), exponent, modulus)
    integer = value.bit_length().to_bytes(2) + value.to_bytes((value.bit_length() + 7) // 8)
    body = b"\3\5" + hashed + key_id + b"\1\x08" + digest[:2] + integer
    return b"\x89" + len(body).to_bytes(2) + body
