"""repomd.xml: the list of a repository's metadata files."""

import time
from collections.abc import Iterable, Mapping
from pathlib import PurePosixPath
from typing import NamedTuple
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

_NAMESPACE = "http://linux.duke.edu/metadata/repo"


class Record(NamedTuple):
    element: Element  # the whole element, so that all fields of another tool's record are preserved

    @classmethod
    def create(cls, kind: str, name: str, sha256: str, size: int, open_size: int | None = None) -> Record:
        element = Element("data", type=kind)
        SubElement(element, "checksum", type="sha256").text = sha256
        SubElement(element, "location", href=f"repodata/{name}")
        for field, value in ("timestamp", int(time.time())), ("size", size), ("open-size", open_size):
            if value is not None:
                SubElement(element, field).text = str(value)
        return cls(element)

    @property
    def kind(self) -> str:
        return self.element.get("type", "")

    @property
    def href(self) -> str:
        return self._get_attribute("location", "href")

    @property
    def name(self) -> str:
        return PurePosixPath(self.href).name

    @property
    def checksum(self) -> str:
        return self.element.findtext("checksum", "").strip()

    @property
    def algorithm(self) -> str:
        name = self._get_attribute("checksum", "type")
        return "sha1" if name == "sha" else name

    def _get_attribute(self, child: str, name: str) -> str:
        return next((element.get(name, "") for element in self.element.iterfind(child)), "")


class Repomd(NamedTuple):
    text: bytes  # empty when there is no such file
    records: Mapping[str, Record]
    tags: list[Element]


def parse_repomd(text: bytes) -> Repomd:
    """Parse `text`. Malformed XML gives no records, and a record without a location is skipped."""
    try:
        root = ElementTree.fromstring(text)
    except ElementTree.ParseError, LookupError, ValueError:  # the last two: an unknown encoding
        return Repomd(text, {}, [])
    for element in root.iter():
        element.tag = element.tag.removeprefix(f"{{{_NAMESPACE}}}")
    records = map(Record, root.iterfind("data"))
    return Repomd(text, {record.kind: record for record in records if record.name}, root.findall("tags/*"))


def render_repomd(records: Iterable[Record], tags: list[Element]) -> bytes:
    root = Element("repomd", {"xmlns": _NAMESPACE, "xmlns:rpm": "http://linux.duke.edu/metadata/rpm"})
    SubElement(root, "revision").text = str(int(time.time()))
    if tags:
        SubElement(root, "tags").extend(tags)
    root.extend(record.element for record in records)
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{ElementTree.tostring(root, "unicode")}\n'.encode()
