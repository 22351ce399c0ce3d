"""Module metadata and update advisories: files in the repository's directory, published as records."""

import gzip
import hashlib
import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from xml.parsers import expat

from zlib_ng import zlib_ng

from rpmsmith_createrepo.errors import RepoError
from rpmsmith_createrepo.repodata import Repodata
from rpmsmith_createrepo.repomd import Record

MAX_BYTES = 64 << 20


def _validate_xml(text: bytes) -> None:
    try:
        expat.ParserCreate().Parse(text, True)
    except (expat.ExpatError, LookupError) as error:
        raise ValueError(f"it is not well-formed XML: {error}") from None


def _validate_modules(text: bytes) -> None:
    import yaml  # slow to import

    try:
        documents = [each for each in yaml.load_all(text, yaml.BaseLoader) if each]
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"it is not valid YAML: {' '.join(str(error).split())}") from None
    if not all(isinstance(each, dict) and "document" in each for each in documents):
        raise ValueError("a YAML document in it has no `document` key")


@dataclass(frozen=True)
class ExtraMetadata:
    kind: str
    file_name: str  # also read with the suffix .gz
    patterns: tuple[str, ...]  # of further files, which are YAML streams and are appended
    validate: Callable[[bytes], None]

    def is_own_record(self, record: Record) -> bool:
        return record.name.endswith(f"-rpmsmith-{self.file_name}.gz")

    def update_record(
        self, repodata: Repodata, directory: Path, old: Record | None, *, use_patterns: bool
    ) -> Record | None:
        """Return the record to publish instead of `old`. Raise RepoError if a file is invalid."""
        paths = [directory / self.file_name, directory / f"{self.file_name}.gz"]
        paths = [path for path in paths if path.is_file()][:1]
        if use_patterns:
            paths += sorted({path for pattern in self.patterns for path in directory.glob(pattern)})
        if not paths:
            return None if old and self.is_own_record(old) else old
        try:
            text = _join_streams([_read_file(path) for path in paths])
            # The name identifies the content, so unchanged files are not validated or compressed again.
            name = f"{hashlib.sha256(text).hexdigest()[:16]}-rpmsmith-{self.file_name}.gz"
            if old and old.name.endswith(name):
                return old
            self.validate(text)
        except (ValueError, EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise RepoError(f"cannot publish {', '.join(map(str, paths))}: {error}") from None
        return repodata.store_content(self.kind, name, zlib_ng.compress(text, wbits=31), len(text))


EXTRA_METADATA = (
    ExtraMetadata(
        "modules", "modules.yaml", ("*.modulemd.yaml", "*.modulemd-defaults.yaml"), _validate_modules
    ),
    ExtraMetadata("updateinfo", "updateinfo.xml", (), _validate_xml),
)


def _read_file(path: Path) -> bytes:
    with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
        text = file.read(MAX_BYTES + 1)
    if len(text) > MAX_BYTES:
        raise ValueError(f"it is larger than {MAX_BYTES >> 20} MiB")
    return text


def _join_streams(texts: list[bytes]) -> bytes:
    """Concatenate YAML streams. Each after the first needs a document start marker."""
    starts = (text if re.match(rb"(?:\s|#.*\n)*+---", text) else b"---\n" + text for text in texts[1:])
    return b"\n".join([texts[0], *starts])
