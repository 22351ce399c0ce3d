"""Parse the signature header and the main header of an RPM file.

The file is untrusted, so each size is checked against rpm's limits and the file's length before it is read.
This module imports only the standard library.
"""

import errno
import os
import stat
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from rpmsmith_signer.errors import BadRpm, translate_os_errors

LEAD_SIZE = 96
LEAD_MAGIC = b"\xed\xab\xee\xdb"
HEADER_MAGIC = b"\x8e\xad\xe8\x01\0\0\0\0"
INTRO = struct.Struct(">8sII")  # magic, number of entries, size of their data
ENTRY = struct.Struct(">IIiI")  # tag, type, offset, count

BAD_PATH_ERRNOS = {errno.ENOENT, errno.ENOTDIR, errno.EACCES, errno.ELOOP, errno.ENAMETOOLONG, errno.ENXIO}

MAX_ENTRIES = 0xFFFF
MAX_SIGNATURE_HEADER_SIZE = 64 << 20
MAX_MAIN_HEADER_SIZE = 256 << 20

INT16, INT32, INT64, STRING, BINARY, STRING_ARRAY = 3, 4, 5, 6, 7, 8
WIDTHS = {INT16: 2, INT32: 4, INT64: 8, BINARY: 1}

IMMUTABLE_REGION = 63
NAME, VERSION, RELEASE, EPOCH, ARCH, SOURCE_RPM, RPM_FORMAT = 1000, 1001, 1002, 1003, 1022, 1044, 5114


@dataclass(frozen=True)
class Nevra:
    name: str
    epoch: int | None
    version: str
    release: str
    arch: str


class TagValue(NamedTuple):
    """A tag's content in its stored encoding. `item_count` is the count field of its index entry."""

    type: int
    item_count: int
    data: bytes


class Header:
    """The header at offset `start`. `raw` holds all of its bytes, which digests and signatures cover."""

    def __init__(self, path: Path, fd: int, start: int, label: str, max_size: int) -> None:
        self._path, self._label = path, label
        intro = os.pread(fd, INTRO.size, start)
        if len(intro) < INTRO.size:
            raise self._create_error("is truncated")
        magic, entry_count, data_size = INTRO.unpack(intro)
        if magic != HEADER_MAGIC or not entry_count:
            raise self._create_error("is corrupt")
        if entry_count > MAX_ENTRIES or data_size > max_size:
            raise self._create_error(f"is over the limit of {MAX_ENTRIES} tags and {max_size >> 20} MiB")
        self._data_start = INTRO.size + entry_count * ENTRY.size
        self.end: int = start + self._data_start + data_size
        if self.end > os.fstat(fd).st_size:
            raise self._create_error("is truncated")
        self.raw = os.pread(fd, self.end - start, start)
        index = ENTRY.iter_unpack(self.raw[INTRO.size : self._data_start])
        self._entries = {entry[0]: entry for entry in index}
        if len(self._entries) < entry_count:
            raise self._create_error("repeats a tag")

    def __contains__(self, tag: int) -> bool:
        return tag in self._entries

    def get_value(self, tag: int, *types: int) -> TagValue:
        if tag not in self._entries:
            raise self._create_error(f"lacks tag {tag}")
        _, tag_type, offset, count = self._entries[tag]
        if tag_type not in types or offset < 0 or not count or (tag_type == STRING and count > 1):
            raise self._create_error(f"has a corrupt index entry for tag {tag}")
        start = self._data_start + offset
        end = (
            start + count * WIDTHS[tag_type]
            if tag_type in WIDTHS
            else self._find_end_of_strings(start, count)
        )
        if not start < end <= len(self.raw):
            raise self._create_error(f"has a tag {tag} that runs past its end")
        return TagValue(tag_type, count, self.raw[start:end])

    def get_integer(self, tag: int) -> int | None:
        if tag not in self:
            return None
        value = self.get_value(tag, INT32, INT64)
        return int.from_bytes(value.data[: WIDTHS[value.type]])

    def get_string(self, tag: int) -> str:
        try:
            return self.get_value(tag, STRING, STRING_ARRAY).data.partition(b"\0")[0].decode()
        except UnicodeDecodeError:
            raise self._create_error(f"has a tag {tag} that is not UTF-8") from None

    def list_integers(self, tag: int) -> tuple[int, ...]:
        """Return the items of an array, or none if the tag is absent."""
        if tag not in self:
            return ()
        value = self.get_value(tag, INT16, INT32)
        return struct.unpack(f">{value.item_count}{'H' if value.type == INT16 else 'I'}", value.data)

    def list_strings(self, tag: int) -> list[bytes]:
        """Return the items of an array, or none if the tag is absent. A string is an array of one item."""
        return self.get_value(tag, STRING, STRING_ARRAY).data.split(b"\0")[:-1] if tag in self else []

    def _find_end_of_strings(self, position: int, count: int) -> int:
        """Return the offset after `count` strings that start at `position`, or 0 if the header ends first."""
        # Counting terminators by the block is fast even for a tag with millions of strings.
        block_size = 4096
        while count > block_size and position < len(self.raw):
            count -= self.raw.count(0, position, position + block_size)
            position += block_size
        for _ in range(min(count, block_size)):
            if not (position := self.raw.find(0, position) + 1):
                break
        return position

    def _create_error(self, problem: str) -> BadRpm:
        return BadRpm(f"{self._path}: the {self._label} {problem}")


class RpmFile:
    """An open RPM file: lead, signature header, padding, main header, payload."""

    def __init__(self, path: Path, fd: int) -> None:
        self.path, self.fd = path, fd
        self.stat = os.fstat(fd)
        if not stat.S_ISREG(self.stat.st_mode):
            raise self.create_error("not a regular file")
        self.lead = os.pread(fd, LEAD_SIZE, 0)
        if not self.lead.startswith(LEAD_MAGIC):
            raise self.create_error("not an RPM file")
        self.signatures = Header(path, fd, LEAD_SIZE, "signature header", MAX_SIGNATURE_HEADER_SIZE)
        self.header_start = self.signatures.end + -self.signatures.end % 8
        self.header = Header(path, fd, self.header_start, "header", MAX_MAIN_HEADER_SIZE)
        if IMMUTABLE_REGION not in self.header:
            raise self.create_error("package format 3 is not supported")
        self.format = self.header.get_integer(RPM_FORMAT) or 4

    def get_nevra(self) -> Nevra:
        get_string = self.header.get_string
        arch = get_string(ARCH) if SOURCE_RPM in self.header else "src"
        return Nevra(
            get_string(NAME), self.header.get_integer(EPOCH), get_string(VERSION), get_string(RELEASE), arch
        )

    def create_error(self, problem: str) -> BadRpm:
        return BadRpm(f"{self.path}: {problem}")


@contextmanager
def open_package(path: Path) -> Iterator[RpmFile]:
    with translate_os_errors(str(path)):
        try:
            fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # a blocking open of a FIFO would hang
        except OSError as error:
            if error.errno not in BAD_PATH_ERRNOS:
                raise
            raise BadRpm(f"{path}: {error.strerror}") from None
        try:
            yield RpmFile(path, fd)
        finally:
            os.close(fd)


def read_nevra(path: Path) -> Nevra:
    with open_package(path) as package:
        return package.get_nevra()
