"""Parsers for the metadata that libsolv does not read. Each takes the chunks of an uncompressed file."""

import html
import re
from collections.abc import Iterable, Iterator
from typing import TypedDict
from xml.etree import ElementTree

import yaml

from rpmsmith_buildroot.dependency_names import list_names

SOURCE_ARCH = re.compile(rb"<arch>(no)?src</arch>")
MAX_PACKAGE_XML_SIZE = 256 * 2**20


class ModuleFilter(TypedDict):
    disabled: list[str]  # NEVRAs that belong only to streams other than the default ones
    enabled: list[str]  # NEVRAs of default streams, which hide ordinary packages of the same name


def parse_groups(chunks: Iterable[bytes]) -> dict[str, list[str]]:
    """Return the mandatory and default packages of each comps group."""
    return {
        group.findtext("id", ""): [
            package.text or ""
            for package in group.iter("packagereq")
            if package.get("type", "mandatory") in ("mandatory", "default")
        ]
        for group in ElementTree.fromstringlist(list(chunks)).iter("group")
    }


def parse_modules(chunks: Iterable[bytes]) -> ModuleFilter:
    # The base loader keeps the stream 1.10 from becoming the number 1.1.
    documents = [each for each in yaml.load_all(b"".join(chunks), yaml.CBaseLoader) if each]
    default_streams = {
        (document["data"]["module"], document["data"].get("stream"))
        for document in documents
        if document["document"] == "modulemd-defaults"
    }
    enabled, disabled = set[str](), set[str]()
    for module in (document["data"] for document in documents if document["document"] == "modulemd"):
        artifacts = enabled if (module["name"], module["stream"]) in default_streams else disabled
        artifacts.update(
            nevra.replace("-0:", "-") for nevra in (module.get("artifacts") or {}).get("rpms", ())
        )
    return ModuleFilter(disabled=sorted(disabled - enabled), enabled=sorted(enabled))


def find_file_owners(chunks: Iterable[bytes], paths: list[str]) -> list[tuple[str, str, str]]:
    """Search filelists for `paths`, in constant memory. Return (path, package name, package checksum)."""
    owners = []
    for block in _split_at_packages(chunks):
        for path in paths:
            needle, offset = f">{html.escape(path, quote=False)}</file>".encode(), -1
            while (offset := block.find(needle, offset + 1)) >= 0:
                start = block.rfind(b"<package ", 0, offset)
                tag = ElementTree.fromstring(block[start : block.index(b">", start)] + b"/>")
                owners.append((path, tag.attrib["name"], tag.attrib["pkgid"]))
    return owners


def list_capabilities(chunks: Iterable[bytes]) -> list[str]:
    """Return what the packages of a primary.xml in createrepo_c's format provide, obsolete or contain."""
    return _list_entries(chunks, (b"rpm:provides", b"rpm:obsoletes"), include_files=True)


def list_provided_names(chunks: Iterable[bytes]) -> list[str]:
    return _list_entries(chunks, (b"rpm:provides",), include_files=True)


def list_required_names(chunks: Iterable[bytes]) -> set[str]:
    """The requirements of a source package are those of its build, and are omitted."""
    packages = (each for block in _split_at_packages(chunks) for each in block.split(b"</package>"))
    binaries = (each + b"</package>" for each in packages if not SOURCE_ARCH.search(each))
    dependencies = _list_entries(binaries, (b"rpm:requires",), include_files=False)
    return {name for dependency in dependencies for name in list_names(dependency)}


def _list_entries(chunks: Iterable[bytes], tags: tuple[bytes, ...], *, include_files: bool) -> list[str]:
    names: set[bytes] = set()
    for block in _split_at_packages(chunks):
        for tag in tags:
            sections = (part.partition(b"</%s>" % tag)[0] for part in block.split(b"<%s>" % tag)[1:])
            names.update(re.findall(rb' name="([^"]*)"', b"".join(sections)))
        names.update(re.findall(rb"<file[^>]*>([^<]*)", block) if include_files else ())
    return [html.unescape(name.decode(errors="replace")) for name in names]


def _split_at_packages(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Regroup `chunks` into blocks of whole <package> elements."""
    pending: list[bytes] = []
    for chunk in chunks:
        head, separator, tail = chunk.rpartition(b"</package>")
        if separator:
            yield b"".join([*pending, head])
            pending.clear()
        pending.append(tail)
        if sum(map(len, pending)) > MAX_PACKAGE_XML_SIZE:
            raise ValueError(f"a <package> element is larger than {MAX_PACKAGE_XML_SIZE} bytes")
    yield b"".join(pending)
