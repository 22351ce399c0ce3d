"""dist-git's `sources` file, and the lookaside caches that hold the files that it lists."""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from rpmsmith_backend.errors import BadRequest

MAX_SIZE = 2**20
ALGORITHMS = {32: "md5", 40: "sha1", 56: "sha224", 64: "sha256", 96: "sha384", 128: "sha512"}  # by length
TAGGED_LINE = re.compile(r"(?P<algorithm>[\w-]+)\s*\((?P<name>.+)\)\s*=\s*(?P<digest>[0-9A-Fa-f]+)")
UNTAGGED_LINE = re.compile(r"(?P<digest>[0-9A-Fa-f]{16,})\s+\*?(?P<name>.+)")
# Another file that is named `sources` has no match.
CHECKSUM_FRAGMENT = re.compile(r"(?i)[0-9a-f]{32}|\b(md5|sha-?\d+)\s*\(")

LAYOUT = "{name}/{filename}/{hashtype}/{hash}/{filename}"
LOOKASIDES = {
    "fedora": f"https://src.fedoraproject.org/repo/pkgs/rpms/{LAYOUT}",
    "centos-stream": f"https://sources.stream.centos.org/sources/rpms/{LAYOUT}",
}
REMOTES = {
    "fedora": r"(src|pkgs)\.fedoraproject\.org[:/]",
    "centos-stream": r"gitlab\.com[:/]+redhat/centos-stream/",
}


@dataclass(frozen=True)
class Checksum:
    file_name: str
    algorithm: str
    digest: str

    def matches(self, path: Path) -> bool:
        return self._compute_digest(path) == self.digest

    def verify(self, path: Path, origin: str) -> None:
        if (actual := self._compute_digest(path)) != self.digest:
            raise BadRequest(
                f"{self.file_name} from {origin} does not match the file `sources`: "
                f"its {self.algorithm.upper()} checksum is {actual}, not {self.digest}"
            )

    def _compute_digest(self, path: Path) -> str:
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, lambda: hashlib.new(self.algorithm, usedforsecurity=False))
        return digest.hexdigest()


def read_checksums(path: Path) -> dict[str, Checksum]:
    """Return the entries by file name, in the format of `sha512sum --tag` or in that of `md5sum`."""
    with path.open("rb") as file:
        text = file.read(MAX_SIZE + 1).decode("utf-8-sig", "surrogateescape")
    if not CHECKSUM_FRAGMENT.search(text.replace("\0", "")):
        return {}
    if "\0" in text or len(text) > MAX_SIZE:
        raise BadRequest(f"{path} is binary, UTF-16 text, or larger than 1 MiB (save it as UTF-8)")
    checksums: dict[str, Checksum] = {}
    for number, line in enumerate(map(str.strip, text.splitlines()), 1):
        if line and not line.startswith("#"):
            checksum = _parse_line(line, f"{path}, line {number}")
            previous = checksums.setdefault(checksum.file_name, checksum)
            if previous.algorithm == checksum.algorithm and previous != checksum:
                raise BadRequest(f"{path}, line {number}: {checksum.file_name} has two different checksums")
    return checksums


def _parse_line(line: str, location: str) -> Checksum:
    if not (match := TAGGED_LINE.fullmatch(line) or UNTAGGED_LINE.fullmatch(line)):
        raise BadRequest(f"{location}: expected `SHA512 (FILE) = CHECKSUM`, not {line[:200]!r}")
    algorithm, label = ALGORITHMS.get(len(match["digest"])), match.groupdict().get("algorithm")
    if not algorithm or (label and label.lower().replace("-", "") != algorithm):
        raise BadRequest(f"{location}: {match['digest']} is not a complete {label or 'MD5 or SHA'} checksum")
    return Checksum(match["name"].strip().rpartition("/")[2], algorithm, match["digest"].lower())


def parse_lookaside(text: str) -> str:
    """Return the URL template for the value of --lookaside."""
    if text.lower() in LOOKASIDES:
        return LOOKASIDES[text.lower()]
    if not re.match(r"(?i)(https?|ftp)://", text):
        raise BadRequest(
            f"--lookaside: expected an http, https or ftp URL, or one of {', '.join(LOOKASIDES)}"
        )
    placeholders = re.findall(r"\{[^{}]*\}", text)
    if unknown := [placeholder for placeholder in placeholders if placeholder not in LAYOUT]:
        raise BadRequest(f"--lookaside: {unknown[0]} is not {{name}}, {{filename}}, {{hashtype}} or {{hash}}")
    return text if placeholders else f"{text.rstrip('/')}/{LAYOUT}"


def find_lookaside(remote_urls: list[str]) -> str | None:
    """Return the URL template of the distribution that hosts one of `remote_urls`."""
    for name, pattern in REMOTES.items():
        if any(re.match(rf"(?i)([a-z+]+://)?([^/]*@)?{pattern}", url) for url in remote_urls):
            return LOOKASIDES[name]
    return None


def format_lookaside_url(template: str, package: str, checksum: Checksum) -> str:
    values = {
        "name": package,
        "filename": checksum.file_name,
        "hashtype": checksum.algorithm,
        "hash": checksum.digest,
    }
    return re.sub(r"\{(\w+)\}", lambda match: quote(values[match[1]], errors="surrogateescape"), template)
