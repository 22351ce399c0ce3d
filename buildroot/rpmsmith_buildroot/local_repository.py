"""The metadata of packages on this host, in createrepo_c's format. It changes often, so it is not cached."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from rpmsmith_osutil.compressed_files import DECOMPRESSION_ERRORS, open_decompressed

CHUNK_SIZE = 2**20
PRIMARY_START = (
    b'<metadata xmlns="http://linux.duke.edu/metadata/common" xmlns:rpm="http://linux.duke.edu/metadata/rpm">'
)

type Source = Path | bytes  # a file that may be compressed, or the XML itself


@dataclass(frozen=True)
class LocalRepository:
    primary: Source
    filelists: Source

    @classmethod
    def find(cls, directory: Path) -> Self | None:
        """Return None if `directory` has no repodata. Raise OSError if that is unreadable."""
        from rpmsmith_buildroot.download import MirrorError  # a solver process starts faster without these
        from rpmsmith_buildroot.repomd import REPOMD_HREF, parse_repomd

        try:
            records = parse_repomd((repomd_file := directory / REPOMD_HREF).read_bytes(), [])
        except FileNotFoundError, NotADirectoryError:
            return None
        except MirrorError as error:
            raise OSError(f"cannot read {REPOMD_HREF}: {error}") from None
        paths = {kind: repomd_file.parent / Path(record.href).name for kind, record in records.items()}
        return cls(paths["primary"], paths.get("filelists", b""))

    @classmethod
    def from_fragments(cls, packages: Iterable[Sequence[bytes]]) -> Self:
        """Each of `packages` starts with its <package> elements of primary and of filelists."""
        packages = list(packages)
        primary = b"".join([PRIMARY_START, *(each[0] for each in packages), b"</metadata>"])
        return cls(primary, b"".join(each[1] for each in packages))


def read_chunks(source: Source) -> Iterator[bytes]:
    """Raise OSError if `source` is unreadable."""
    if isinstance(source, bytes):
        yield source
        return
    try:
        with open_decompressed(source) as file:
            while chunk := file.read(CHUNK_SIZE):
                yield chunk
    except DECOMPRESSION_ERRORS as error:
        raise OSError(f"cannot read {source.name}: {getattr(error, 'strerror', None) or error}") from None
