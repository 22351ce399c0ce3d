"""Write a transaction as repodata: the package lists, then the other records, and repomd.xml last."""

import hashlib
import json
import logging
import re
import sqlite3
from collections.abc import Iterable

from zlib_ng import zlib_ng

from rpmsmith_createrepo import appstream, comps, devel_links, packing, repomd, rpm_scanner
from rpmsmith_createrepo.change import Publication
from rpmsmith_createrepo.errors import RepoError
from rpmsmith_createrepo.extra_metadata import EXTRA_METADATA
from rpmsmith_createrepo.index import Layout
from rpmsmith_createrepo.repodata_reader import SHADOWED
from rpmsmith_createrepo.repomd import Record
from rpmsmith_createrepo.transaction import UpdateTransaction

_DERIVED_KINDS = re.compile(r".*_(db|zck)|filelists[-_]ext")  # other formats of the package lists

log = logging.getLogger(__name__)


class RepodataWriter:
    def __init__(self, transaction: UpdateTransaction) -> None:
        self._transaction = transaction
        self._settings = transaction.settings
        self._repodata = transaction.repodata
        self._records = {
            kind: record
            for kind, record in transaction.old_repomd.records.items()
            if not _DERIVED_KINDS.fullmatch(kind) and transaction.repodata.get_path(record).exists()
        }
        self.metadata_error: RepoError | None = None

    def publish(self) -> None:
        transaction, layout = self._transaction, self._transaction.layout
        if transaction.index.has_changes:
            layout = self._write_package_lists(layout)
        self._write_groups()
        self._write_extra_metadata()
        layout = self._write_appstream(layout)
        devel_links.create_links(transaction.directory, transaction.linked_names)
        if self._is_outdated():
            text = repomd.render_repomd(self._records.values(), transaction.get_tags())
            self._repodata.switch_repomd(transaction.old_repomd, text, self._sign_repomd(text))
            layout = layout._replace(
                files=transaction.identify_lists(repomd.parse_repomd(text)), repomd=_compute_sha256(text)
            )
        rpm_scanner.remove_markers(transaction.directory, transaction.removed_paths)
        if self._settings.on_publish:  # before the commit, whose failure would revert the index
            self._settings.on_publish(self._describe_publication())
        for package_error in transaction.package_errors:
            log.warning("a package is omitted from %s: %s", transaction.directory, package_error)
        try:
            transaction.index.commit(None if layout is transaction.layout else layout)
        except sqlite3.Error as error:  # the change is published, and the next update detects the stale cache
            log.warning("cannot save the cache of %s: %s", transaction.directory, error)

    def _describe_publication(self) -> Publication:
        index, previous = self._transaction.index, self._transaction.old_repomd.records.get("primary")
        return Publication(
            checksum=self._records["primary"].checksum,
            previous_checksum=previous.checksum if previous else "",
            changed_hrefs=None if index.was_cleared else index.changed_hrefs,
            list_packages=index.list_visible,
        )

    def _is_outdated(self) -> bool:
        transaction = self._transaction
        return (
            transaction.index.has_changes
            or transaction.resign
            or self._records != transaction.old_repomd.records
            or transaction.layout.repomd != _compute_sha256(transaction.old_repomd.text)
            or (self._settings.signed and not self._repodata.is_signed)
            or (self._settings.marked_only and len(transaction.get_tags()) > len(transaction.old_repomd.tags))
        )

    def _sign_repomd(self, text: bytes) -> bytes | None:
        if not self._settings.sign:
            if self._repodata.is_signed:
                log.warning("the signature in %s is removed: sign the new repomd.xml", self._repodata.path)
            return None
        if not (signature := self._settings.sign(text)):
            raise RepoError(f"the signer returned no signature for {self._repodata.path}")
        return signature

    def _replace_records(self, kinds: Iterable[str], records: Iterable[Record]) -> None:
        for kind in list(kinds):
            self._records.pop(kind, None)
        self._records.update((record.kind, record) for record in records)

    def _write_package_lists(self, layout: Layout) -> Layout:
        index = self._transaction.index
        records, chunks = packing.write_package_lists(index, self._repodata, layout.chunks, self._records)
        if rows := index.list_shadowed():
            text = json.dumps(rows).encode()
            compressed = zlib_ng.compress(text, wbits=31)
            records.append(self._repodata.store_content(SHADOWED, "shadowed.json.gz", compressed, len(text)))
        self._replace_records([SHADOWED], records)
        return layout._replace(chunks=chunks)

    def _write_groups(self) -> None:
        groups = {kind: record for kind, record in self._records.items() if comps.is_group(kind)}
        try:
            text = comps.read_comps(self._transaction.directory, groups)
        except RepoError as error:
            log.warning("%s; the previous groups stay published", error)
            self.metadata_error = error
            return
        if text is None:
            if self._settings.marked_only or any(map(comps.is_own_record, groups.values())):
                self._replace_records(groups, [])
        elif not comps.is_published(text, groups):
            self._replace_records(groups, comps.store_comps(self._repodata, text))

    def _write_extra_metadata(self) -> None:
        # A project's directory has an entry per build, so listing it would slow down each publish.
        directory, use_patterns = self._transaction.directory, not self._settings.marked_only
        for metadata in EXTRA_METADATA:
            try:
                old = self._records.get(metadata.kind)
                record = metadata.update_record(self._repodata, directory, old, use_patterns=use_patterns)
            except RepoError as error:
                log.warning("%s; the previous %s record stays published", error, metadata.kind)
                self.metadata_error = error
            else:
                if record is not old:
                    self._replace_records([metadata.kind], [record] if record else [])

    def _write_appstream(self, layout: Layout) -> Layout:
        origin = self._settings.appstream_origin
        if not origin or self._settings.devel or not appstream.is_enabled(self._transaction.directory):
            return layout
        inputs = self._transaction.index.list_appstream_inputs()
        identity = _compute_sha256(json.dumps([origin, inputs]).encode())
        if identity == layout.appstream and not self._transaction.full:
            return layout
        self._replace_records(appstream.FILE_NAMES, appstream.store_catalogue(self._repodata, inputs, origin))
        return layout._replace(appstream=identity)


def _compute_sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
