"""Package groups: `comps.xml` in the repository's directory, published uncompressed and compressed."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from xml.parsers import expat

from zlib_ng import zlib_ng

from rpmsmith_createrepo.errors import RepoError
from rpmsmith_createrepo.repodata import Repodata
from rpmsmith_createrepo.repomd import Record

MAX_BYTES = 64 << 20

_FILE_NAME = "rpmsmith-comps.xml"  # distinguishes rpmsmith's records from those of other tools


def is_group(kind: str) -> bool:
    return kind.partition("_")[0] == "group"


def is_own_record(record: Record) -> bool:
    return f"-{_FILE_NAME}" in record.name


def read_comps(directory: Path, records: Mapping[str, Record]) -> bytes | None:
    """Return the content of `comps.xml`, or None. It is validated unless it is already published."""
    path = directory / "comps.xml"
    if not path.is_file():
        return None
    if path.stat().st_size > MAX_BYTES:
        raise RepoError(f"{path} is larger than {MAX_BYTES >> 20} MiB")
    text = path.read_bytes()
    if not is_published(text, records):
        try:
            expat.ParserCreate().Parse(text, True)
        except (expat.ExpatError, LookupError, ValueError) as error:  # the last two: an unknown encoding
            raise RepoError(f"{path} is not well-formed XML: {error}") from None
    return text


def is_published(text: bytes, records: Mapping[str, Record]) -> bool:
    name = f"{hashlib.sha256(text).hexdigest()}-{_FILE_NAME}"
    return "group" in records and "group_gz" in records and records["group"].name == name


def store_comps(repodata: Repodata, text: bytes) -> list[Record]:
    return [
        repodata.store_content("group", _FILE_NAME, text),
        repodata.store_content("group_gz", f"{_FILE_NAME}.gz", zlib_ng.compress(text, wbits=31), len(text)),
    ]
