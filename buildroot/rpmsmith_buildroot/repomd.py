"""Parsers for the documents that lead to a repository's metadata: metalinks, mirror lists and repomd.xml."""

import hashlib
from typing import NamedTuple
from xml.etree import ElementTree

from rpmsmith_buildroot.download import ContentMismatchError, MirrorError, RemoteFile

REPOMD_HREF = "repodata/repomd.xml"
RECORD_TYPES = ("primary", "filelists", "group", "modules")


class MirrorList(NamedTuple):
    mirrors: list[str]
    repomd_checksums: list[str]  # the SHA-256 of each acceptable repomd.xml; empty: any


def parse_mirror_list(document: bytes) -> MirrorList:
    """Parse a metalink, or a list of URLs. As in dnf, either may come from a `mirrorlist` URL."""
    text = document.decode("utf-8-sig", errors="replace")
    if "<metalink" in text:
        root = _parse_xml(document)
        try:
            elements = sorted(root.iterfind(".//{*}url"), key=lambda url: -int(url.get("preference", 0)))
        except ValueError as error:
            raise MirrorError(f"the metalink has an invalid preference: {error}") from None
        urls = [(url.text or "").strip().removesuffix(REPOMD_HREF) for url in elements]
        checksums = [(each.text or "").strip() for each in root.iterfind(".//{*}hash[@type='sha256']")]
    else:
        urls, checksums = [line.strip() for line in text.splitlines()], []
    if not (mirrors := [url for url in dict.fromkeys(urls) if url.startswith(("http://", "https://"))]):
        raise MirrorError("it lists no http or https mirror")
    return MirrorList(mirrors, checksums)


def parse_repomd(document: bytes, checksums: list[str]) -> dict[str, RemoteFile]:
    """Return the records of RECORD_TYPES. `checksums` is a metalink's `repomd_checksums`."""
    if checksums and hashlib.sha256(document).hexdigest() not in checksums:
        raise ContentMismatchError("its checksum is not among the metalink's")
    records = {}
    for data in _parse_xml(document).iterfind("{*}data"):
        record_type = data.get("type", "").removesuffix("_gz")
        location, checksum = data.find("{*}location"), data.find("{*}checksum")
        if record_type in RECORD_TYPES and location is not None and checksum is not None:
            checksum_type, size = checksum.get("type", ""), data.findtext("{*}size", "").strip()
            records[record_type] = RemoteFile(
                location.get("href", ""),
                "sha1" if checksum_type == "sha" else checksum_type,
                (checksum.text or "").strip().lower(),
                int(size) if size.isdecimal() and len(size) < 20 else 0,
            )
    if "primary" not in records:
        raise MirrorError("it has no record of type primary")
    return records


def _parse_xml(document: bytes) -> ElementTree.Element:
    try:
        return ElementTree.fromstring(document)
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise MirrorError(f"it is not XML: {error}") from None
