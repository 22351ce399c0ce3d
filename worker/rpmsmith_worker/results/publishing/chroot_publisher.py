"""Publishes one chroot: record the new keys, upload their objects, switch the mirrorlist, delete old objects.

A client reads the mirrorlist, and then only immutable objects, so it never sees two states. A process that
is killed leaves only objects that the record names.
"""

import hashlib
import logging
import time
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

from rpmsmith_backend.layout import PUBKEY, REPODATA
from rpmsmith_backend.names import Project
from rpmsmith_backend.projects.client_files import render_repo_file
from rpmsmith_backend.responses import PublishedChroot
from rpmsmith_osutil.errors import DependencyUnavailable
from rpmsmith_worker.errors import PublishError
from rpmsmith_worker.results.publishing import statements
from rpmsmith_worker.results.publishing.generation import Generation
from rpmsmith_worker.results.publishing.object_store import (
    ConcurrentChange,
    LinkingStore,
    ObjectStore,
)
from rpmsmith_worker.results.publishing.records import PACKAGES, ChrootRecord, RecordFile
from rpmsmith_worker.results.results_tree import ResultsTree

if TYPE_CHECKING:
    from rpmsmith_signer.signer import Key

log = logging.getLogger(__name__)

MIRRORLIST = "mirrorlist"
UPLOAD_THREAD_COUNT = 8


@dataclass(frozen=True)
class PublishContext:
    tree: ResultsTree
    project: Project
    store: ObjectStore
    public_url: str
    grace_period: float
    repair: bool
    publish_keys: Callable[[], bytes]  # returns the content of the destination's pubkey.gpg
    on_switch: Callable[[PublishedChroot], None]


class ChrootPublisher:
    def __init__(self, context: PublishContext, chroot: str) -> None:
        self._context, self._store, self.chroot = context, context.store, chroot
        self._file = RecordFile(self._store, ChrootRecord, chroot)
        self._record = self._file.record
        self._source_dir = context.tree.layout.get_chroot_dir(context.project, chroot)
        self._url = f"{context.public_url}/{quote(chroot)}"
        self._mirrorlist_key = f"{chroot}/{MIRRORLIST}"
        self._repo_file_key = f"{chroot}/{context.project.short_repo_file}"
        self._mutable_keys = [self._repo_file_key, self._mirrorlist_key]
        if isinstance(self._store, LinkingStore):
            self._mutable_keys.append(f"{chroot}/{REPODATA}")
        if not self._file.stored:
            reject_foreign_objects(self._store, self._mutable_keys, self._file.key)
        self._mirrorlist = self._store.read(self._mirrorlist_key)  # before the repository is read
        self.result = PublishedChroot(
            chroot=chroot,
            changed=False,
            mirrorlist_url=f"{self._url}/{MIRRORLIST}",
            repo_file_url=f"{self._url}/{quote(context.project.short_repo_file)}",
            repository_url=None,
            uploaded_packages=0,
            uploaded_bytes=0,
            deleted_files=0,
        )

    def publish(self) -> None:
        context, record = self._context, self._record
        repomd_file = context.tree.layout.get_repomd_file(context.project, self.chroot, devel=False)
        context.tree.layout.reject_symlinks(repomd_file.parent)
        try:
            repomd_text = repomd_file.read_bytes()
        except FileNotFoundError:
            raise ConcurrentChange from None
        key = context.tree.get_key(context.project, create=False)
        revision = hashlib.sha256(repomd_text + key.fingerprint.encode()).hexdigest()
        pubkey = context.publish_keys()  # after the reads above, so that it has every key that they need
        existing = set(record.current)
        if context.repair:
            existing &= {each.partition("/")[2] for each in self._store.list_keys(self.chroot)}
        self._set_repository_url(record.generation)
        is_served = self._mirrorlist and self._mirrorlist.content == self._render_mirrorlist()
        if (
            record.revision == revision
            and is_served
            and len(existing) == len(record.current)
            and record.statements == statements.read_versions(self._source_dir, record.statements)
        ):
            self._write_entry_points(record.generation)
            self._set_current(record.current)
            return
        has_links = isinstance(self._store, LinkingStore)
        generation = Generation(repomd_file, repomd_text, "" if has_links else "../../")
        self._publish_generation(generation, key, pubkey, existing)
        record.generation, record.revision = generation.directory, revision

    def withdraw(self) -> None:
        """Stop serving a chroot that the project no longer has."""
        if self._record.current or self._record.pending:
            self._store.delete(self._mutable_keys)
            self._record.generation, self._record.revision, self._record.statements = "", "", {}
            self._set_current([])
            self.result["changed"] = True
            self._context.on_switch(self.result)

    def finish(self) -> bool:
        """Save the record, and delete the expired objects. Return whether the chroot has any object left."""
        record, deadline = self._record, time.time() - self._context.grace_period
        if record.has_objects:
            self._file.save()
        if expired := {key for key, retired_at in record.retired.items() if retired_at <= deadline}:
            try:
                self._store.delete([f"{self.chroot}/{key}" for key in sorted(expired)])
                record.retired = {key: value for key, value in record.retired.items() if key not in expired}
                self._file.save()
                self.result["deleted_files"] = len(expired)
            except (PublishError, DependencyUnavailable) as error:
                log.warning("Old files stay until the next publish, since %s", error)
        if self._file.stored and not record.has_objects:
            self._store.delete([self._file.key])
        return record.has_objects

    def _publish_generation(
        self, generation: Generation, key: Key, pubkey: bytes, existing: set[str]
    ) -> None:
        record, store = self._record, self._store
        generation.sign(partial(self._context.tree.signer.sign_detached, key), pubkey)
        link_key = f"{generation.directory}/{PACKAGES}"
        versions = statements.read_versions(self._source_dir, sorted(generation.list_result_directories()))
        statement_files = {name: statements.list_files(self._source_dir, name) for name in versions}
        keys = [
            *generation.files,
            *chain.from_iterable(statement_files.values()),
            *[link_key] * isinstance(store, LinkingStore),
        ]
        missing = [each for each in generation.files if each not in existing]
        uncertain = {*record.pending, *record.retired}  # an earlier run may have uploaded them
        record.pending = sorted({*record.pending, *keys}.difference(record.current))
        for each in record.pending:
            record.retired.pop(each, None)
        self._file.save()
        self._upload_files(generation, missing, uncertain)
        self._upload_statements(
            {
                key: path
                for name, files in statement_files.items()
                for key, path in files.items()
                if key not in existing or record.statements.get(name) != versions[name]
            }
        )
        record.statements = versions
        if isinstance(store, LinkingStore):
            store.set_link(f"{self.chroot}/{link_key}", f"{self.chroot}/{PACKAGES}")
        self._set_repository_url(generation.directory)
        store.replace(self._mirrorlist_key, self._render_mirrorlist(), self._mirrorlist)
        self._write_entry_points(generation.directory)
        self._set_current(keys)
        self.result["changed"] = True
        self._context.on_switch(self.result)  # before the record is saved, so that a kill repeats it

    def _upload_files(self, generation: Generation, keys: list[str], uncertain: set[str]) -> None:
        def upload_file(key: str) -> int | None:
            if key in uncertain and self._store.exists(f"{self.chroot}/{key}"):
                return None
            with generation.open_file(key) as file:
                size = file.seek(0, 2)
                file.seek(0)
                self._store.upload(f"{self.chroot}/{key}", file)
            return size

        with ThreadPoolExecutor(UPLOAD_THREAD_COUNT) as executor:
            for key, size in zip(keys, executor.map(upload_file, keys), strict=True):
                if size is not None:
                    self.result["uploaded_bytes"] += size
                    self.result["uploaded_packages"] += key in generation.packages

    def _upload_statements(self, files: dict[str, Path]) -> None:
        def upload_file(key: str) -> None:
            try:
                content = files[key].read_bytes()
            except FileNotFoundError:  # its build has been deleted
                raise ConcurrentChange from None
            ensure_content(self._store, f"{self.chroot}/{key}", content)

        with ThreadPoolExecutor(UPLOAD_THREAD_COUNT) as executor:
            list(executor.map(upload_file, files))

    def _write_entry_points(self, generation_dir: str) -> None:
        """Write the .repo file and, in a directory, make the chroot's own URL a repository too."""
        context = self._context
        text = render_repo_file(
            context.project,
            self.chroot,
            context.project.get_unique_repo_id(self.chroot, devel=False),
            f"mirrorlist={self.result['mirrorlist_url']}",
            f"{context.public_url}/{PUBKEY}",
        )
        ensure_content(self._store, self._repo_file_key, text.encode())
        if isinstance(self._store, LinkingStore):
            self._store.set_link(f"{self.chroot}/{REPODATA}", f"{self.chroot}/{generation_dir}/{REPODATA}")

    def _set_current(self, keys: list[str]) -> None:
        """Start the grace period of every other key."""
        record = self._record
        unused = {*record.current, *record.pending}.difference(keys)
        record.retired |= dict.fromkeys(sorted(unused), time.time())
        record.current, record.pending = keys, []

    def _set_repository_url(self, generation_dir: str) -> None:
        self.result["repository_url"] = f"{self._url}/{generation_dir}/"

    def _render_mirrorlist(self) -> bytes:
        return f"{self.result['repository_url']}\n".encode()


def ensure_content(store: ObjectStore, key: str, content: bytes) -> None:
    if not (stored := store.read(key)) or stored.content != content:
        store.replace(key, content, stored)


def reject_foreign_objects(store: ObjectStore, keys: Collection[str], record_key: str) -> None:
    """For a record that was missing when it was read."""
    for key in filter(store.exists, keys):
        if store.exists(record_key):
            raise ConcurrentChange
        raise PublishError(
            f"{store.location}/{key} exists, and rpmsmith has no record of writing it: "
            "remove it, or publish to another destination"
        )
