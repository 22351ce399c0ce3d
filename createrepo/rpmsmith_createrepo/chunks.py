"""Write primary, filelists and other as gzip files that can be updated without recompression.

Each file is one gzip member whose deflate stream is a sequence of independent segments. The next version
copies the unchanged segments, and computes its CRC from their CRCs.
"""

import hashlib
import os
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

from zlib_ng import zlib_ng

from rpmsmith_createrepo.errors import CorruptRepodataError

KINDS = ("primary", "filelists", "other")
CHUNK_BYTES = 512 << 10  # of XML, in the three files together

_ROOT_ELEMENTS = {
    "primary": (
        "metadata",
        'xmlns="http://linux.duke.edu/metadata/common" xmlns:rpm="http://linux.duke.edu/metadata/rpm"',
    ),
    "filelists": ("filelists", 'xmlns="http://linux.duke.edu/metadata/filelists"'),
    "other": ("otherdata", 'xmlns="http://linux.duke.edu/metadata/other"'),
}
_GZIP_HEADER = b"\x1f\x8b\x08\x00\x00\x00\x00\x00\x00\x03"
_PACKAGE_END = b"</package>\n"
_COMPRESSION_LEVEL = 5
_COPY_BYTES = 2 << 20  # few, large calls, because each has to reacquire the GIL


class DeflateSegment(NamedTuple):
    offset: int
    size: int
    crc: int
    open_size: int
    open_crc: int


class Chunk(NamedTuple):
    """A group of packages that has one segment in each of the three files."""

    id: int
    package_count: int
    segments: tuple[DeflateSegment, ...]

    @property
    def is_full(self) -> bool:
        return sum(segment.open_size for segment in self.segments) >= CHUNK_BYTES


def decompress_packages(source: Path, segment: DeflateSegment) -> list[bytes]:
    """Return the XML of each package in `segment`."""
    text = zlib_ng.decompressobj(-zlib_ng.MAX_WBITS).decompress(_read_segments(source, [segment]))
    return [package + _PACKAGE_END for package in text.split(_PACKAGE_END)[:-1]]


def _read_segments(source: Path, adjacent: Sequence[DeflateSegment]) -> bytes:
    expected_crc = 0
    for segment in adjacent:
        expected_crc = zlib_ng.crc32_combine(expected_crc, segment.crc, segment.size)
    with source.open("rb", buffering=0) as file:
        data = os.pread(file.fileno(), sum(segment.size for segment in adjacent), adjacent[0].offset)
    if zlib_ng.crc32(data) != expected_crc:
        raise CorruptRepodataError(f"{source} is corrupt")
    return data


def _group_adjacent_segments(segments: Sequence[DeflateSegment]) -> Iterator[list[DeflateSegment]]:
    """Yield groups of adjacent segments. Each group is read with one call."""
    adjacent: list[DeflateSegment] = []
    for segment in segments:
        if adjacent and (
            segment.offset != adjacent[-1].offset + adjacent[-1].size
            or segment.offset - adjacent[0].offset > _COPY_BYTES
        ):
            yield adjacent
            adjacent = []
        adjacent.append(segment)
    if adjacent:
        yield adjacent


class ChunkWriter:
    def __init__(self, kind: str, file: BinaryIO, package_count: int) -> None:
        self.kind = kind
        self.file = file
        self.segments: list[DeflateSegment] = []
        self.sha256 = hashlib.sha256()
        self.size = self.open_size = self._open_crc = 0
        self._root_element, namespaces = _ROOT_ELEMENTS[kind]
        self._write(_GZIP_HEADER)
        start_tag = f'<{self._root_element} {namespaces} packages="{package_count}">\n'
        self._deflate(b'<?xml version="1.0" encoding="UTF-8"?>\n' + start_tag.encode())

    def copy_segments(self, source: Path, segments: Sequence[DeflateSegment]) -> None:
        for adjacent in _group_adjacent_segments(segments):
            start = self.size
            self._write(_read_segments(source, adjacent), starts_writeback=True)
            for offset, size, crc, open_size, open_crc in adjacent:
                self.segments.append(
                    DeflateSegment(offset - adjacent[0].offset + start, size, crc, open_size, open_crc)
                )
                self._add_open_data(open_size, open_crc)

    def append_segment(self, packages: Sequence[bytes]) -> None:
        self.segments.append(self._deflate(b"".join(packages)))

    def finish(self) -> None:
        self._deflate(f"</{self._root_element}>\n".encode(), zlib_ng.Z_FINISH)
        self._write(struct.pack("<II", self._open_crc, self.open_size & 0xFFFFFFFF))
        self.file.flush()
        os.fsync(self.file.fileno())

    def _deflate(self, text: bytes, flush_mode: int = zlib_ng.Z_FULL_FLUSH) -> DeflateSegment:
        compressor = zlib_ng.compressobj(_COMPRESSION_LEVEL, zlib_ng.DEFLATED, -zlib_ng.MAX_WBITS)
        data = compressor.compress(text) + compressor.flush(flush_mode)
        segment = DeflateSegment(self.size, len(data), zlib_ng.crc32(data), len(text), zlib_ng.crc32(text))
        self._write(data)
        self._add_open_data(segment.open_size, segment.open_crc)
        return segment

    def _add_open_data(self, open_size: int, open_crc: int) -> None:
        self._open_crc = zlib_ng.crc32_combine(self._open_crc, open_crc, open_size)
        self.open_size += open_size

    def _write(self, data: bytes, *, starts_writeback: bool = False) -> None:
        self.file.write(data)
        if starts_writeback:  # so that disk I/O overlaps with hashing
            os.posix_fadvise(self.file.fileno(), self.size, len(data), os.POSIX_FADV_DONTNEED)
        self.sha256.update(data)
        self.size += len(data)
