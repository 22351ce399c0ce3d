"""Compares published repodata with the files that it lists. It takes no lock, and uses no cache."""

import hashlib
from pathlib import Path
from typing import NamedTuple

from rpmsmith_createrepo.repodata import Repodata
from rpmsmith_createrepo.repodata_reader import get_verified_path, translate_parse_errors

MAX_HASHED_SIZE = 64 << 20  # a larger file is hashed only if its mtime differs from the listed one


class ListedFile(NamedTuple):
    href: str
    size: int
    mtime: int
    algorithm: str
    checksum: str

    def matches(self, path: Path) -> bool:
        status = path.stat()
        if status.st_size != self.size:
            return False
        if self.size > MAX_HASHED_SIZE and int(status.st_mtime) == self.mtime:
            return True
        with path.open("rb") as file:
            return hashlib.file_digest(file, self.algorithm).hexdigest() == self.checksum


def read_listed_files(base_directory: Path) -> list[ListedFile]:
    """Return the RPMs that clients see. Raise CorruptRepodataError if a record has a wrong checksum."""
    from rpmsmith_createrepo.bindings import createrepo_c

    repodata, files = Repodata(base_directory), []
    repomd = repodata.read_repomd()
    with translate_parse_errors(repodata):
        paths = {kind: get_verified_path(repodata, repomd, kind) for kind in {"primary", *repomd.records}}
        createrepo_c.xml_parse_primary(
            paths["primary"],
            pkgcb=lambda parsed: files.append(
                ListedFile(
                    parsed.location_href.removeprefix("../"),
                    parsed.size_package,
                    parsed.time_file,
                    "sha1" if parsed.checksum_type == "sha" else parsed.checksum_type,
                    parsed.pkgId,
                )
            ),
            do_files=False,
        )
    return files
