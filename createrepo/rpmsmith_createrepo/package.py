"""One RPM's repodata: its identity, and its XML for primary, filelists and other."""

import hashlib
import os
import re
import stat
import struct
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple
from xml.parsers import expat

from rpmsmith_createrepo.errors import BadPackage

MAX_HEADER_BYTES = 64 << 20
MAX_TEXT_BYTES = 8 << 20  # libxml2, and so dnf, refuses a whole file for one value over 10 MB

_MFD_CLOEXEC = 1
_LEAD_BYTES = 96
_INTRO_BYTES = 16
_SMALL_PAYLOAD_BYTES = 256 << 10
_SIZE_TAGS = {1000: 4, 270: 8}  # the signature's tags for the size of header plus payload, and their widths
# Format 6 has these in the main header instead: the payload's size as built, and uncompressed.
_PAYLOAD_SIZE_TAGS = {5112: 8, 5113: 8}
# libxml2 writes well-formed XML but for forbidden characters: these bytes begin them, raw or as references.
_SUSPECT_BYTES = (*range(9), 11, 12, *range(14, 32), 0xEF, ord("#"))
_BUILD_DIRECTORY = re.compile(r"([0-9]{8,})(-[^/]*)?/")
_FORBIDDEN_CHARACTERS = "[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]"
_TAGS = (
    *("name", "epoch", "version", "release", "arch", "summary", "description", "url", "rpm_license"),
    *("rpm_vendor", "rpm_group", "rpm_buildhost", "rpm_sourcerpm", "rpm_packager", "requires", "provides"),
    *("conflicts", "obsoletes", "suggests", "enhances", "recommends", "supplements", "files", "changelogs"),
    "location_href",
)


class Package(NamedTuple):
    href: str
    name: str
    epoch: str
    version: str
    release: str
    arch: str
    build_time: int
    file_time: int
    source_rpm: str
    checksum: str
    has_appstream: bool
    stamp: str  # of the file that was read; see format_stamp()
    xml: tuple[bytes, ...]  # for primary, filelists and other


def format_stamp(status: os.stat_result) -> str:
    """Return size, mtime and ctime. Signing in place keeps the size, and some tools restore the mtime."""
    return f"{status.st_size} {status.st_mtime_ns}/{status.st_ctime_ns}"


def get_mtime(stamp: str) -> int:
    return int(stamp.partition("/")[0].split()[1])


def has_same_size_and_mtime(stamp: str, other_stamp: str) -> bool:
    """Whether two stamps are equal except for the ctime, which a rename changes."""
    return stamp.partition("/")[0] == other_stamp.partition("/")[0]


def get_recency_key(href: str, build_time: int, file_time: int) -> tuple[int, int, int, str]:
    """Return a sort key for the packages of one NEVRA, newest last."""
    match = _BUILD_DIRECTORY.match(href)
    return int(match[1]) if match else -1, build_time, file_time, href


def describe(path: Path, href: str) -> Package:
    """Read the RPM at `path`, whose location relative to the repository is `href`."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # it may be a FIFO
        try:
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode):
                raise ValueError("it is not a regular file")
            header_bytes = _read_payload_offset(descriptor, status.st_size)
            if status.st_size - header_bytes < _SMALL_PAYLOAD_BYTES:
                parsed = _parse_rpm(descriptor, href)
            else:
                parsed = _parse_large_rpm(descriptor, header_bytes, href)
        finally:
            os.close(descriptor)
    except UnicodeError:
        raise _create_error(href, "its name is not UTF-8") from None
    except (ValueError, FileNotFoundError, PermissionError) as error:
        raise _create_error(href, getattr(error, "strerror", None) or str(error)) from None
    parsed.size_package, parsed.time_file = status.st_size, int(status.st_mtime)
    return convert_parsed_package(parsed, format_stamp(status))


def _parse_rpm(descriptor: int, href: str) -> Any:
    from rpmsmith_createrepo.bindings import createrepo_c  # slow to import, and a removal does not need it

    try:
        return createrepo_c.package_from_rpm(
            f"/proc/self/fd/{descriptor}",
            location_href=href,
            header_reading_flags=createrepo_c.HDRR_NOFILEDIGESTS,
        )
    except OSError, createrepo_c.CreaterepoCError:
        raise ValueError("its header is corrupt") from None


def _parse_large_rpm(descriptor: int, header_bytes: int, href: str) -> Any:
    """Pass only the headers to createrepo_c, which hashes in small reads and holds the GIL."""
    with _create_memory_file() as headers:
        headers.write(os.pread(descriptor, header_bytes, 0))
        headers.flush()
        parsed = _parse_rpm(headers.fileno(), href)
    checksum = hashlib.sha256()
    while block := os.read(descriptor, 1 << 16):
        checksum.update(block)
    parsed.pkgId = checksum.hexdigest()
    return parsed


def _create_memory_file() -> BinaryIO:
    """A file on disk costs more to create and delete than a header costs to parse."""
    import ctypes  # a Python that was built for an old glibc lacks os.memfd_create

    if (descriptor := _load_libc().memfd_create(b"headers", _MFD_CLOEXEC)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return open(descriptor, "wb")


@cache
def _load_libc() -> Any:
    import ctypes

    return ctypes.CDLL(None, use_errno=True)


def convert_parsed_package(parsed: Any, stamp: str) -> Package:
    """Convert createrepo_c's package `parsed`. Raise BadPackage if its XML would corrupt the metadata."""
    from rpmsmith_createrepo.bindings import createrepo_c

    href = parsed.location_href
    try:
        xml = tuple(text.encode() for text in createrepo_c.xml_dump(parsed))
        for fragment in xml:
            if any(map(fragment.__contains__, _SUSPECT_BYTES)):
                expat.ParserCreate().Parse(fragment, True)
        nevra = parsed.name, parsed.epoch or "0", parsed.version, parsed.release, parsed.arch
        source_rpm = parsed.rpm_sourcerpm or ""
    except (createrepo_c.CreaterepoCError, expat.ExpatError, UnicodeError) as error:
        raise _create_error(
            href, _describe_invalid_tag(parsed) or f"its header does not make valid XML ({error})"
        ) from None
    if not all(nevra):
        raise _create_error(href, "it lacks a name, version, release or architecture")
    if any(len(fragment) > MAX_TEXT_BYTES < max(map(len, fragment.split(b"<"))) for fragment in xml):
        raise _create_error(href, f"one of its header's values is longer than {MAX_TEXT_BYTES >> 20} MiB")
    has_appstream = b">/usr/share/metainfo/" in xml[1] or b">/usr/share/appdata/" in xml[1]
    times = parsed.time_build, parsed.time_file
    return Package(href, *nevra, *times, source_rpm, parsed.pkgId, has_appstream, stamp, xml)


def _create_error(href: str, reason: str) -> BadPackage:
    return BadPackage(f"cannot index {href if href.isprintable() else ascii(href)}: {reason}")


def _describe_invalid_tag(parsed: Any) -> str | None:
    for attribute in _TAGS:
        tag = attribute.removeprefix("rpm_")
        try:
            value = getattr(parsed, attribute)
        except UnicodeError, SystemError:
            continue  # Latin-1, which createrepo_c converts as it writes
        texts = [field for item in value for field in item] if isinstance(value, list) else [value]
        if match := re.search(_FORBIDDEN_CHARACTERS, " ".join(map(str, texts))):
            return f"its {tag} tag contains the character 0x{ord(match[0]):02X}, which XML forbids"
    return None


def _read_payload_offset(descriptor: int, file_size: int) -> int:
    """Return the offset of the payload."""
    if os.pread(descriptor, 4, 0) != b"\xed\xab\xee\xdb":
        raise ValueError("it is not an RPM")
    _, signature_size = _read_header_sizes(descriptor, _LEAD_BYTES)
    header_start = _LEAD_BYTES + signature_size + -signature_size % 8
    header_end = header_start + _read_header_sizes(descriptor, header_start)[1]
    if file_size < header_end:
        raise ValueError("it is truncated")
    if sizes := _read_integer_tags(descriptor, _LEAD_BYTES, _SIZE_TAGS):
        is_truncated = file_size - header_start < sizes[0]
    else:
        sizes = _read_integer_tags(descriptor, header_start, _PAYLOAD_SIZE_TAGS)
        payload_size = file_size - header_end
        is_truncated = bool(sizes) and payload_size < sizes[0] and payload_size not in sizes
    if is_truncated:
        raise ValueError("it is truncated")
    return header_end


def _read_header_sizes(descriptor: int, offset: int) -> tuple[int, int]:
    """Return the size of the index and the total size of the header at `offset`."""
    intro = os.pread(descriptor, _INTRO_BYTES, offset)
    if len(intro) < _INTRO_BYTES:
        raise ValueError("it is truncated")
    magic, entry_count, data_bytes = struct.unpack(">4s4xII", intro)
    if magic != b"\x8e\xad\xe8\x01":
        raise ValueError("its header is corrupt")
    if 16 * entry_count + data_bytes > MAX_HEADER_BYTES:
        raise ValueError(f"its header is larger than {MAX_HEADER_BYTES >> 20} MiB")
    return 16 * entry_count, _INTRO_BYTES + 16 * entry_count + data_bytes


def _read_integer_tags(descriptor: int, header_offset: int, widths: dict[int, int]) -> list[int]:
    """Return the values of the tags in `widths` that the header at `header_offset` has, in its order."""
    index_bytes, _ = _read_header_sizes(descriptor, header_offset)
    index_offset = header_offset + _INTRO_BYTES
    return [
        int.from_bytes(os.pread(descriptor, widths[tag], index_offset + index_bytes + offset))
        for tag, offset in struct.iter_unpack(">I4xI4x", os.pread(descriptor, index_bytes, index_offset))
        if tag in widths
    ]
