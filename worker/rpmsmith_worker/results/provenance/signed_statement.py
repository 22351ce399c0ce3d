"""A result directory's provenance.json and its signature, which follow the RPMs when they are signed again.

A signature changes an RPM's digest, but not its header, which holds the payload's digest. So each subject has
its header's digest too, and a file with that header is the same package.
"""

import hashlib
import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rpmsmith_backend.layout import PROVENANCE, PROVENANCE_SIGNATURE, list_subdirectories
from rpmsmith_backend.names import Project
from rpmsmith_osutil.files import create_file, sync_path, write_atomically
from rpmsmith_signer.digests import check_digests
from rpmsmith_signer.errors import BadRpm
from rpmsmith_signer.header import open_package
from rpmsmith_signer.signer import Key, Signer
from rpmsmith_signer.trusted_keys import TrustedKeys
from rpmsmith_worker.results.results_tree import ResultsTree
from rpmsmith_worker.results.signed_copies import COPY_DIRECTORY_PREFIX

log = logging.getLogger(__name__)

type Descriptor = dict[str, Any]  # in-toto's ResourceDescriptor

HEADER_DIGEST = "headerSha256"
NEXT_SIGNATURE = f".{PROVENANCE_SIGNATURE}.next"  # exists while the pair is being replaced


def describe_rpm(directory: Path, name: str, sha256: str) -> Descriptor:
    with open_package(directory / name) as package:
        header_digest = hashlib.sha256(package.header.raw).hexdigest()
    return {"name": name, "digest": {"sha256": sha256}, "annotations": {HEADER_DIGEST: header_digest}}


def create_statement_files(directory: Path, statement: dict[str, Any], signer: Signer, key: Key) -> None:
    """For a staging directory, which nobody reads. The caller syncs it."""
    content = _serialize(statement)
    for name, data in ((PROVENANCE, content), (PROVENANCE_SIGNATURE, signer.sign_detached(key, content))):
        (directory / name).unlink(missing_ok=True)
        create_file(directory / name, data)


class StatementUpdater:
    """Signs statements with `key`, but only those that a published key of `project` has signed.

    Any other may have been written by a build, in a tree from copr-backend.
    """

    def __init__(self, tree: ResultsTree, key: Key, project: Project) -> None:
        self._signer, self._key, pubkey_file = tree.signer, key, tree.layout.get_pubkey_file(project)
        self._trusted = TrustedKeys(pubkey_file.read_bytes() if pubkey_file.exists() else b"")
        self._current = TrustedKeys(key.armored.encode())

    def update_original(self, result_dir: Path) -> None:
        """After a step of a key change. The subject of a pruned RPM is kept."""
        if statement := self._read_statement(result_dir):
            originals = [each for each in statement["subject"] if "/" not in each["name"]]
            subjects = {each["name"]: each for each in (*originals, *_describe_files(result_dir, statement))}
            self._replace(result_dir, statement | {"subject": list(subjects.values())})

    def update_copy(self, result_dir: Path) -> None:
        """For a copy in another project, which is in a staging directory."""
        statement = self._read_statement(result_dir)
        for name in (PROVENANCE, PROVENANCE_SIGNATURE, NEXT_SIGNATURE):
            (result_dir / name).unlink(missing_ok=True)
        if statement and (subjects := list(_describe_files(result_dir, statement))):
            create_statement_files(result_dir, statement | {"subject": subjects}, self._signer, self._key)

    def _read_statement(self, result_dir: Path) -> dict[str, Any] | None:
        if not (path := result_dir / PROVENANCE).is_file(follow_symlinks=False):
            return None
        if self._trusted.is_file_signed(path, result_dir / NEXT_SIGNATURE):  # a replacement was interrupted
            (result_dir / NEXT_SIGNATURE).replace(result_dir / PROVENANCE_SIGNATURE)
        elif not self._trusted.is_file_signed(path):
            log.warning("%s is not signed again, since no published key of its project has signed it", path)
            return None
        statement: dict[str, Any] = json.loads(path.read_bytes())
        return statement

    def _replace(self, result_dir: Path, statement: dict[str, Any]) -> None:
        content, path = _serialize(statement), result_dir / PROVENANCE
        if content != path.read_bytes() or not self._current.is_file_signed(path):
            for name, data in (
                (NEXT_SIGNATURE, self._signer.sign_detached(self._key, content)),
                (PROVENANCE, content),
            ):
                with write_atomically(result_dir / name) as file:
                    file.write(data)
            (result_dir / NEXT_SIGNATURE).replace(result_dir / PROVENANCE_SIGNATURE)
            sync_path(result_dir)


def _describe_files(result_dir: Path, statement: dict[str, Any]) -> Iterator[Descriptor]:
    """Yield each intact file that is one of the statement's packages, including a key change's copies."""
    known_digests = {each["digest"]["sha256"] for each in statement["subject"]}
    annotations = {
        each["name"]: each["annotations"] for each in statement["subject"] if "/" not in each["name"]
    }
    copy_dirs = [
        f"{name}/" for name in list_subdirectories(result_dir) if name.startswith(COPY_DIRECTORY_PREFIX)
    ]
    for prefix in ("", *copy_dirs):
        for name, expected in annotations.items():
            if not (path := result_dir / prefix / name).is_file(follow_symlinks=False):
                continue
            with path.open("rb") as file:
                sha256 = hashlib.file_digest(file, "sha256").hexdigest()
            try:
                if sha256 not in known_digests:
                    check_digests(path)
                subject = describe_rpm(result_dir, prefix + name, sha256)
            except BadRpm:
                continue
            if subject["annotations"][HEADER_DIGEST] == expected[HEADER_DIGEST]:
                yield subject | {"annotations": expected}


def _serialize(statement: dict[str, Any]) -> bytes:
    return json.dumps(statement, indent=1).encode() + b"\n"
