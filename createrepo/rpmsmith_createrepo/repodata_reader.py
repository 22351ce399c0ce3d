"""Parse published repodata, written by any tool, so that no RPM has to be read again."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from rpmsmith_createrepo.chunks import KINDS
from rpmsmith_createrepo.errors import BadPackage, CorruptRepodataError
from rpmsmith_createrepo.package import Package, convert_parsed_package, format_stamp
from rpmsmith_createrepo.repodata import Repodata
from rpmsmith_createrepo.repomd import Repomd

SHADOWED = "rpmsmith_shadowed"  # the record that lists shadowed packages, in case the cache is lost


def read_packages(directory: Path, repodata: Repodata, repomd: Repomd) -> Iterator[Package]:
    """Yield the listed packages. Their hrefs are relative to `directory`, also for its devel repository."""
    if not repomd.records:
        raise CorruptRepodataError(f"{repodata.path} has no readable repomd.xml")
    from rpmsmith_createrepo.bindings import createrepo_c

    with translate_parse_errors(repodata):
        files = [get_verified_path(repodata, repomd, kind) for kind in KINDS]
        metadata_mtime = os.stat(files[0]).st_mtime_ns
        for parsed in createrepo_c.PackageIterator(*files):
            if repodata.root != directory:
                parsed.location_base = None
                parsed.location_href = parsed.location_href.removeprefix("../")
            yield convert_parsed_package(parsed, _get_stamp_if_unchanged(directory, parsed, metadata_mtime))


def read_shadowed(repodata: Repodata, repomd: Repomd) -> list[Any]:
    from rpmsmith_createrepo.bindings import createrepo_c

    if SHADOWED not in repomd.records:
        return []
    with translate_parse_errors(repodata), TemporaryFile() as plain_file:
        source = get_verified_path(repodata, repomd, SHADOWED)  # another tool may have recompressed it
        target = f"/proc/self/fd/{plain_file.fileno()}"
        createrepo_c.decompress_file(source, target, createrepo_c.AUTO_DETECT_COMPRESSION)
        return list(json.load(plain_file))


def read_hrefs(repodata: Repodata) -> set[str]:
    """Return the href of each listed or shadowed package, as far as the metadata is readable."""
    locations: set[str] = set()
    repomd = repodata.read_repomd()
    if not repomd.records:
        return locations
    from rpmsmith_createrepo.bindings import createrepo_c

    with suppress(CorruptRepodataError), translate_parse_errors(repodata):
        createrepo_c.xml_parse_primary(
            get_verified_path(repodata, repomd, "primary"),
            pkgcb=lambda parsed: locations.add(parsed.location_href.removeprefix("../")),
            do_files=False,
        )
        locations.update(row[0] for row in read_shadowed(repodata, repomd))
    return locations


@contextmanager
def translate_parse_errors(repodata: Repodata) -> Iterator[None]:
    from rpmsmith_createrepo.bindings import createrepo_c

    try:
        yield
    except (createrepo_c.CreaterepoCError, BadPackage, FileNotFoundError, ValueError) as error:
        raise CorruptRepodataError(f"{repodata.path} cannot be read: {error}") from error


def get_verified_path(repodata: Repodata, repomd: Repomd, kind: str) -> str:
    if not (record := repomd.records.get(kind)):
        raise CorruptRepodataError(f"{repodata.path} has no {kind} record")
    with repodata.get_path(record).open("rb") as file:
        if hashlib.file_digest(file, record.algorithm).hexdigest() != record.checksum:
            raise CorruptRepodataError(f"{file.name} does not match its checksum")
        return file.name


def _get_stamp_if_unchanged(directory: Path, parsed: Any, metadata_mtime: int) -> str:
    """Return the file's stamp if it matches `parsed`, otherwise "".

    Metadata stores whole seconds, so a file that was modified after `metadata_mtime` counts as changed.
    """
    with suppress(OSError):
        status = (directory / parsed.location_href).stat()
        is_same = (status.st_size, int(status.st_mtime)) == (parsed.size_package, parsed.time_file)
        if is_same and status.st_mtime_ns <= metadata_mtime:
            return format_stamp(status)
    return ""
