"""Metadata beyond each limit is rejected."""

import hashlib
from compression import zstd

import pytest

from rpmsmith_buildroot.errors import RepositoryError
from tests.buildroot.plans import define_repository, resolve

MiB = 2**20


def publish_primary(mirror, content):
    (mirror.directory / "repodata").mkdir(parents=True)
    (mirror.directory / "primary.xml.zst").write_bytes(content)
    (mirror.directory / "repodata/repomd.xml").write_text(
        '<repomd><data type="primary"><location href="primary.xml.zst"/>'
        f'<checksum type="sha256">{hashlib.sha256(content).hexdigest()}</checksum></data></repomd>'
    )


@pytest.mark.parametrize("kind", ["baseurl", "metalink", "mirrorlist"])
def test_a_large_document_is_rejected(session, mirror, kind):
    (mirror.directory / "repodata").mkdir(parents=True)
    (mirror.directory / "repodata/repomd.xml").write_bytes(b" " * 5 * MiB)
    url = mirror.url if kind == "baseurl" else f"{mirror.url}/repodata/repomd.xml"
    with pytest.raises(RepositoryError, match=str(4 * MiB)):
        resolve(session, define_repository(url, kind=kind))


@pytest.mark.parametrize("start", [b"<metadata>", b"<metadata><package><name>"], ids=["between", "inside"])
def test_metadata_that_expands_without_end_is_rejected(session, mirror, start):
    publish_primary(mirror, zstd.compress(start) + zstd.compress(b" " * 16 * MiB) * 200)
    with pytest.raises(RepositoryError, match=r"expands to more than \d{8} bytes"):
        resolve(session, define_repository(mirror.url))
