"""What Pulp's clients get."""

import gzip
import hashlib
import re
from xml.etree import ElementTree

import requests

from tests.support.clients import install_packages


def fetch_metadata(pulp, base_path, kind):
    """Return the repodata's file of type `kind`, or None."""
    base_url = f"{pulp.content_url}/{base_path}"
    if not (repomd := requests.get(f"{base_url}/repodata/repomd.xml")).ok:
        return None
    location = ElementTree.fromstring(repomd.content).find(f"{{*}}data[@type='{kind}']/{{*}}location")
    if location is None:
        return None
    content = requests.get(f"{base_url}/{location.get('href')}").content
    return gzip.decompress(content) if location.get("href").endswith(".gz") else content


def fetch_checksums(pulp, base_path):
    """Map each listed location to its checksum. Return None if there is no repodata."""
    if (primary := fetch_metadata(pulp, base_path, "primary")) is None:
        return None
    packages = ElementTree.fromstring(primary)
    return {each.find("{*}location").get("href"): each.findtext("{*}checksum") for each in packages}


def list_served(pulp, base_path):
    """Return NAME-VERSION of each listed binary RPM, having verified every listed file."""
    if (checksums := fetch_checksums(pulp, base_path)) is None:
        return None
    for location, checksum in checksums.items():
        content = requests.get(f"{pulp.content_url}/{base_path}/{location}").content
        assert hashlib.sha256(content).hexdigest() == checksum
    matches = (re.fullmatch(r"Packages/./(.*)-1\.noarch\.rpm", location) for location in checksums)
    return sorted(match[1] for match in matches if match)


def install_served(pulp, base_path, pubkey, root, *packages):
    """Install with the settings of the frontend's `.repo` files."""
    root.mkdir(parents=True, exist_ok=True)
    (repo_file := root / "pulp.repo").write_text(
        f"[pulp]\nbaseurl={pulp.content_url}/{base_path}/\ngpgcheck=1\ngpgkey={pubkey.as_uri()}\n"
    )
    return install_packages(repo_file, root, *packages)
