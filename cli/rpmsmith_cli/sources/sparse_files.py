"""Sparse files as entries of GNU tar, which the tarfile module reads but cannot write."""

import copy
import errno
import itertools
import os
import tarfile
from pathlib import Path
from typing import NamedTuple

MIN_HOLE_SIZE = 2**16
MAX_HOLE_COUNT = 2000  # the daemon limits the size of an entry's header
EXTENTS_IN_HEADER, EXTENTS_IN_BLOCK, EXTENT_SIZE = 4, 21, 24
CHECKSUM_FIELD, SPARSE_FIELDS = slice(148, 156), slice(386, 495)


class Extent(NamedTuple):
    offset: int
    size: int


def list_extents(path: Path, size: int) -> list[Extent]:
    """Return the ranges of the file outside its largest holes. The last ends at `size`, even if empty."""
    holes = _list_holes(path, size) if size - path.stat().st_blocks * 512 >= MIN_HOLE_SIZE else []
    extents, position = [], 0
    for hole in sorted(sorted(holes, key=lambda hole: -hole.size)[:MAX_HOLE_COUNT]):
        if hole.offset > position:
            extents.append(Extent(position, hole.offset - position))
        position = hole.offset + hole.size
    return [*extents, Extent(position, size - position)]


def _list_holes(path: Path, size: int) -> list[Extent]:
    holes, end = [], 0
    with path.open("rb", buffering=0) as file:
        while end < size and (start := file.seek(end, os.SEEK_HOLE)) < size:
            try:
                end = min(file.seek(start, os.SEEK_DATA), size)
            except OSError as error:
                if error.errno != errno.ENXIO:  # no data follows
                    raise
                end = size
            if end - start >= MIN_HOLE_SIZE:
                holes.append(Extent(start, end - start))
    return holes


def format_header(member: tarfile.TarInfo, extents: list[Extent]) -> bytes:
    """Return the header of `member`, whose content in the archive is the concatenation of `extents`."""
    stored_size = sum(extent.size for extent in extents)
    if stored_size == member.size:
        return member.tobuf(tarfile.GNU_FORMAT)
    sparse_member = copy.copy(member)
    sparse_member.type, sparse_member.size = tarfile.GNUTYPE_SPARSE, stored_size
    blocks = sparse_member.tobuf(tarfile.GNU_FORMAT)  # a long name precedes the header
    header = bytearray(blocks[-tarfile.BLOCKSIZE :])
    starts = range(EXTENTS_IN_HEADER, len(extents), EXTENTS_IN_BLOCK)
    header[SPARSE_FIELDS] = _format_extents(extents, EXTENTS_IN_HEADER) + _format_number(member.size)
    header[CHECKSUM_FIELD] = b" " * 8
    header[CHECKSUM_FIELD] = b"%06o\0 " % sum(header)
    extensions = (
        _format_extents(extents[start:], EXTENTS_IN_BLOCK).ljust(tarfile.BLOCKSIZE, b"\0") for start in starts
    )
    return b"".join([blocks[: -tarfile.BLOCKSIZE], header, *extensions])


def _format_extents(extents: list[Extent], count: int) -> bytes:
    """Return the first `count` extents, and the flag that says whether more follow."""
    fields = b"".join(map(_format_number, itertools.chain.from_iterable(extents[:count])))
    return fields.ljust(count * EXTENT_SIZE, b"\0") + bytes([len(extents) > count])


def _format_number(value: int) -> bytes:
    return b"%011o\0" % value if value < 8**11 else b"\x80" + value.to_bytes(11)
