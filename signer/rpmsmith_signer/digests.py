"""Verify an RPM against the sizes and digests in its headers. This needs no key."""

import hashlib
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from rpmsmith_signer.header import BINARY, RpmFile, open_package

# In the signature header.
HEADER_DIGESTS = {269: "sha1", 273: "sha256", 279: "sha3_256"}
SIZE, LONG_SIZE, MD5 = 1000, 270, 1004  # of header and payload together
# In the main header. The second tag is of the uncompressed payload, and rpm accepts a match with either.
PAYLOAD_DIGESTS = {"sha256": (5092, 5097), "sha512": (5121, 5122), "sha3_256": (5123, 5124)}
PAYLOAD_SIZES = (5112, 5113)

BLOCK_SIZE = 256 << 10
MIN_THREADED_SIZE = 4 << 20


class ExpectedDigest(NamedTuple):
    """The accepted digests of the file's bytes from offset `start` to the end."""

    algorithm: str
    start: int
    digests: set[str]


def check_digests(path: Path) -> None:
    """Raise BadRpm unless header and payload match every size and digest that the file states."""
    with open_package(path) as package:
        check_sizes(package)
        check_contents(package)


def has_payload_digest(package: RpmFile) -> bool:
    """Whether the main header has a payload digest, so that its signature also covers the payload."""
    return any(tag in package.header for tag in PAYLOAD_DIGESTS["sha256"])


def check_sizes(package: RpmFile) -> None:
    combined_sizes = {package.signatures.get_integer(tag) for tag in (SIZE, LONG_SIZE)}
    payload_sizes = {package.header.get_integer(tag) for tag in PAYLOAD_SIZES}
    for start, sizes in (package.header_start, combined_sizes), (package.header.end, payload_sizes):
        expected_sizes = [start + size for size in sizes if size is not None]
        if expected_sizes and package.stat.st_size not in expected_sizes:
            problem = "truncated" if package.stat.st_size < min(expected_sizes) else "too long"
            raise package.create_error(
                f"{problem}: {package.stat.st_size} bytes instead of {min(expected_sizes)}"
            )


def check_contents(package: RpmFile) -> None:
    _check_header(package)
    expected_digests = _read_expected_digests(package)
    if not expected_digests:
        raise package.create_error("no digest covers the payload")
    if package.stat.st_size < MIN_THREADED_SIZE:
        for expected in expected_digests:
            _check_payload_digest(package, expected)
    else:
        with ThreadPoolExecutor(len(expected_digests)) as executor:
            list(executor.map(lambda expected: _check_payload_digest(package, expected), expected_digests))


def _check_header(package: RpmFile) -> None:
    algorithms = {tag: name for tag, name in HEADER_DIGESTS.items() if tag in package.signatures}
    if not algorithms and MD5 not in package.signatures:
        raise package.create_error("no digest covers the header")
    for tag, algorithm in algorithms.items():
        digest = hashlib.new(algorithm, package.header.raw, usedforsecurity=False)
        if digest.hexdigest() != package.signatures.get_string(tag).lower():
            raise package.create_error(f"the header does not match its {algorithm} digest")


def _read_expected_digests(package: RpmFile) -> list[ExpectedDigest]:
    header = package.header
    expected_digests = [
        ExpectedDigest(algorithm, header.end, digests)
        for algorithm, tags in PAYLOAD_DIGESTS.items()
        if (digests := {header.get_string(tag).lower() for tag in tags if tag in header})
    ]
    if MD5 in package.signatures:
        expected_digests.append(
            ExpectedDigest(
                "md5", package.header_start, {package.signatures.get_value(MD5, BINARY).data.hex()}
            )
        )
    return expected_digests


def _check_payload_digest(package: RpmFile, expected: ExpectedDigest) -> None:
    digest = hashlib.new(expected.algorithm, usedforsecurity=False)
    size = package.stat.st_size
    for offset in range(expected.start, size, BLOCK_SIZE):
        digest.update(os.pread(package.fd, min(BLOCK_SIZE, size - offset), offset))
    if digest.hexdigest() not in expected.digests:
        raise package.create_error(f"the payload does not match its {expected.algorithm} digest")
