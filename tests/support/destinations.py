"""Destinations of `rpmsmith publish`, and clients that read them."""

import gzip
import hashlib
import os
import subprocess
from pathlib import Path
from urllib.parse import urljoin
from urllib.request import urlopen
from xml.etree import ElementTree

import pysequoia

from rpmsmith_backend.projects.published_repodata import COMMON, REPO
from tests.support.daemon import CHROOT


class DirectoryTarget:
    """`location` is the destination, and `url` is where clients see it."""

    def __init__(self, directory):
        self.directory, self.location, self.url = directory, str(directory), directory.as_uri()

    def list_keys(self):
        paths = self.directory.rglob("*")
        return {
            str(path.relative_to(self.directory)) for path in paths if path.is_symlink() or path.is_file()
        }

    def write(self, key, content):
        (self.directory / key).parent.mkdir(parents=True, exist_ok=True)
        (self.directory / key).write_bytes(content)

    def delete(self, key):
        (self.directory / key).unlink()


def fetch(url):
    with urlopen(url) as response:
        return response.read()


def read_mirrorlist(url, chroot=CHROOT):
    return fetch(f"{url}/{chroot}/mirrorlist").decode().strip()


def verify_signature(pubkey, content, signature):
    """Return the fingerprint of the key in `pubkey` that has signed `content`."""
    certificates, signature = pysequoia.Cert.split_bytes(pubkey), pysequoia.Sig.from_bytes(signature)
    return pysequoia.verify(content, lambda _: certificates, signature=signature).valid_sigs[0].certificate


def download_packages(url, chroot=CHROOT, generation_url=None):
    """Verify the signature and every checksum, as a client does. Return each RPM's content by its name."""
    base = generation_url or read_mirrorlist(url, chroot)
    repomd = fetch(f"{base}repodata/repomd.xml")
    assert verify_signature(fetch(f"{url}/pubkey.gpg"), repomd, fetch(f"{base}repodata/repomd.xml.asc"))

    def fetch_listed(element, namespace):
        content = fetch(urljoin(base, element.find(f"{namespace}location").get("href")))
        assert hashlib.sha256(content).hexdigest() == element.findtext(f"{namespace}checksum")
        return content

    records = ElementTree.fromstring(repomd).iterfind(f"{REPO}data")
    metadata = {record.get("type"): fetch_listed(record, REPO) for record in records}
    return {
        Path(package.find(f"{COMMON}location").get("href")).name: fetch_listed(package, COMMON)
        for package in ElementTree.fromstring(gzip.decompress(metadata["primary"]))
    }


def download_with_zypper(repo_file, root, *packages):
    """Return the names of the RPMs that zypper has downloaded and verified."""
    (root / "etc/zypp/repos.d").mkdir(parents=True, exist_ok=True)
    (root / "etc/zypp/repos.d/test.repo").write_text(repo_file.read_text())
    as_root = [] if os.geteuid() == 0 else ["unshare", "--map-root-user"]
    options = ["--root", root, "--non-interactive", "--gpg-auto-import-keys"]
    for command in (["refresh", "--force"], ["install", "--download-only", *packages]):
        result = subprocess.run(
            [*as_root, "zypper", *options, *command],
            env={**os.environ, "HOME": str(root)},
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stdout + result.stderr
    return {path.name for path in root.glob("var/cache/zypp/**/*.rpm")}


def download_repo_file(url, directory, chroot=CHROOT):
    (path := directory / "downloaded.repo").write_bytes(fetch(f"{url}/{chroot}/acme-tools.repo"))
    return path
