"""Pulp's package units: finding, uploading and downloading them."""

import hashlib
import json
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote_plus

from rpmsmith_backend.projects.pulp_paths import get_package_path
from rpmsmith_worker.results.pulp.client import PulpClient, PulpObject

PACKAGES = "content/rpm/packages/"
FIELDS = "prn,pulp_labels,location_href,pkgId,name,epoch,version,release,arch,time_build,rpm_sourcerpm"
MAX_FILTER_LENGTH = 2500  # characters; gunicorn rejects a request line of over 4094
DOWNLOAD_CHUNK_SIZE = 1 << 20


@dataclass(frozen=True)
class Unit:
    """Equal files are one unit, which keeps the labels of its first upload."""

    prn: str
    label_build_id: int  # 0 without a label
    file_name: str  # a repository version has one unit per file name
    checksum: str
    name: str
    epoch: str
    version: str
    release: str
    arch: str
    build_time: int
    source_rpm: str

    @classmethod
    def parse(cls, fields: PulpObject) -> Unit:
        label = str((fields["pulp_labels"] or {}).get("build_id", ""))
        return cls(
            prn=fields["prn"],
            label_build_id=int(label) if label.isascii() and label.isdigit() and len(label) <= 18 else 0,
            file_name=fields["location_href"].rpartition("/")[2],
            checksum=fields["pkgId"],
            build_time=fields["time_build"] or 0,
            source_rpm=fields["rpm_sourcerpm"] or "",
            **{key: fields[key] for key in ("name", "epoch", "version", "release", "arch")},
        )


def list_units(client: PulpClient, **query: object) -> Iterator[Unit]:
    return map(Unit.parse, client.list_objects(PACKAGES, fields=FIELDS, **query))


def find_units(client: PulpClient, field: str, values: Iterable[str], **query: object) -> Iterator[Unit]:
    """Yield the units whose `field` is one of `values`."""
    for batch in _split_rows((value,) for value in values):
        yield from list_units(client, **{f"{field}__in": ",".join(value for (value,) in batch)}, **query)


def find_labeled_units(client: PulpClient, version: str, build_id: int) -> Iterator[Unit]:
    """Each build needs a request, because Pulp fails a query that has both a version and an OR.

    The `chroot` label is ignored, because a branched chroot's units keep that of its source.
    """
    return list_units(client, repository_version=version, pulp_label_select=f"build_id={build_id}")


def count_units(client: PulpClient, version: str) -> int:
    return int(client.get_object(PACKAGES, repository_version=version, fields="prn", limit=1)["count"])


def find_conflicting_units(client: PulpClient, version: str, units: Collection[Unit]) -> set[Unit]:
    """Return the units of `version` that have the file name of one of `units`."""
    file_names, found = {unit.file_name for unit in units}, set[Unit]()
    for batch in _split_rows((unit.name, unit.version, unit.release) for unit in units):
        columns = zip(("name__in", "version__in", "release__in"), zip(*batch, strict=True), strict=True)
        query = {key: ",".join(sorted(set(values))) for key, values in columns}
        found.update(list_units(client, repository_version=version, **query))
    return {unit for unit in found if unit.file_name in file_names}


def upload_rpm(client: PulpClient, rpm: Path, build_id: int, chroot: str) -> Unit:
    """The unit is in no repository yet. copr-backend finds a build's units by these labels."""
    labels = json.dumps({"build_id": str(build_id), "chroot": chroot})
    options = {"file": rpm, "data": {"pulp_labels": labels}}
    return Unit.parse(client.call("POST", f"{PACKAGES}upload/", f"store {rpm.name}", **options))


def download_rpm(client: PulpClient, base_path: str, unit: Unit, destination_dir: Path) -> Path:
    path, checksum = destination_dir / unit.file_name, hashlib.sha256()
    url_path = get_package_path(base_path, unit.file_name)
    with client.transport.open_content(url_path) as response, path.open("wb") as file:
        for chunk in response.iter_content(DOWNLOAD_CHUNK_SIZE):
            checksum.update(chunk)
            file.write(chunk)
    if checksum.hexdigest() != unit.checksum:  # a cache is stale, or a build has just replaced the unit
        client.raise_failure(unit.prn, f"serve {url_path}", "the file is missing, or has another checksum")
    return path


def _split_rows(rows: Iterable[tuple[str, ...]]) -> Iterator[list[tuple[str, ...]]]:
    """Yield batches of the distinct `rows`, each short enough for one request's filters."""
    batch, length = list[tuple[str, ...]](), 0
    for row in sorted(set(rows)):
        row_length = sum(len(quote_plus(f"{value},")) for value in row)
        if batch and length + row_length > MAX_FILTER_LENGTH:
            yield batch
            batch, length = [], 0
        batch.append(row)
        length += row_length
    if batch:
        yield batch
