"""A copy of a repository's metadata for another location, in which the packages have other hrefs."""

import hashlib
import html
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from zlib_ng import zlib_ng

from rpmsmith_createrepo import repomd
from rpmsmith_createrepo.errors import CorruptRepodataError
from rpmsmith_createrepo.repodata_reader import SHADOWED
from rpmsmith_createrepo.repomd import Record
from rpmsmith_osutil.compressed_files import DECOMPRESSION_ERRORS, open_decompressed

# These records hold the original hrefs. Clients need none of them.
_OMITTED_KINDS = {"primary", "primary_db", "primary_zck", "prestodelta", SHADOWED}
_CHECKSUM = re.compile(rb'<checksum [^>]*?type="(\w+)"[^>]*>([0-9a-f]{32,})<')
_LOCATION = re.compile(rb'<location [^>]*?href="([^"]+)"[^>]*/>')
_PACKAGE_END = b"</package>"
_BLOCK_SIZE = 4 << 20
_COMPRESSION_LEVEL = 3


class ListedFile(NamedTuple):
    href: str  # relative to the repository
    algorithm: str
    checksum: str


@dataclass(frozen=True)
class Export:
    repomd: bytes
    primary_href: str
    primary: bytes
    metadata: list[ListedFile]  # the other files that `repomd` names, which are unchanged
    packages: dict[str, ListedFile]  # by their new hrefs, without the prefix


def export_repodata(
    directory: Path, repomd_text: bytes, get_href: Callable[[ListedFile], str], href_prefix: str
) -> Export:
    """`repomd_text` is a current or recent repomd.xml of `directory`. New hrefs must need no XML escapes."""
    original = repomd.parse_repomd(repomd_text)
    if "primary" not in original.records:
        raise CorruptRepodataError(f"{directory}/repodata/repomd.xml names no primary file")
    packages: dict[str, ListedFile] = {}

    def replace_location(xml: bytes) -> bytes:
        checksum, location = _CHECKSUM.search(xml), _LOCATION.search(xml)
        if not checksum or not location:
            raise ValueError("a package has no checksum or no location")
        algorithm = "sha1" if checksum[1] == b"sha" else checksum[1].decode()
        package = ListedFile(html.unescape(location[1].decode()), algorithm, checksum[2].decode())
        packages[href := get_href(package)] = package
        new_location = f'<location href="{href_prefix}{href}"/>'.encode()
        return xml[: location.start()] + new_location + xml[location.end() :]

    compressor, parts, open_size = zlib_ng.compressobj(_COMPRESSION_LEVEL, wbits=31), [], 0
    path = directory / original.records["primary"].href
    try:
        for block in _transform_packages(path, replace_location):
            parts.append(compressor.compress(block))
            open_size += len(block)
    except FileNotFoundError:
        raise
    except (ValueError, *DECOMPRESSION_ERRORS) as error:
        raise CorruptRepodataError(f"cannot read {path}: {error}") from None
    primary = b"".join([*parts, compressor.flush()])
    sha256 = hashlib.sha256(primary).hexdigest()
    record = Record.create("primary", f"{sha256}-primary.xml.gz", sha256, len(primary), open_size)
    kept = [each for kind, each in original.records.items() if kind not in _OMITTED_KINDS]
    return Export(
        repomd.render_repomd([record, *kept], original.tags),
        record.href,
        primary,
        [ListedFile(each.href, each.algorithm, each.checksum) for each in kept],
        packages,
    )


def _transform_packages(path: Path, transform: Callable[[bytes], bytes]) -> Iterator[bytes]:
    """Yield the file's XML in blocks. Text cannot contain "<", so no parser is needed to find the tags."""
    rest = b""
    with open_decompressed(path) as file:
        while block := file.read(_BLOCK_SIZE):
            *packages, rest = (rest + block).split(_PACKAGE_END)
            yield b"".join([transform(xml) + _PACKAGE_END for xml in packages])
    yield rest
