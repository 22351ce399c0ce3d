"""Brings a destination up to date with a project's public repositories."""

import hashlib
import logging
import os
import random
import time
from collections.abc import Callable
from pathlib import Path

from rpmsmith_backend.config.destinations import Destination
from rpmsmith_backend.config.installation import Installation
from rpmsmith_backend.errors import NotFound
from rpmsmith_backend.layout import PUBKEY, ResultsLayout
from rpmsmith_backend.names import Project
from rpmsmith_backend.outages import get_retry_delay
from rpmsmith_backend.responses import PublishedChroot, PublishResult
from rpmsmith_osutil.errors import DependencyUnavailable
from rpmsmith_osutil.locks import lock_file
from rpmsmith_worker.errors import PublishError
from rpmsmith_worker.results.publishing.chroot_publisher import (
    ChrootPublisher,
    PublishContext,
    ensure_content,
    reject_foreign_objects,
)
from rpmsmith_worker.results.publishing.directory_store import DirectoryStore
from rpmsmith_worker.results.publishing.object_store import ConcurrentChange, ObjectStore
from rpmsmith_worker.results.publishing.records import DestinationRecord, RecordFile
from rpmsmith_worker.results.results_tree import ARMORED_BLOCK, ResultsTree

log = logging.getLogger(__name__)

MAX_ATTEMPT_COUNT = 10
NEW_KEY_DELAY = 3  # seconds for a client that has just fetched pubkey.gpg to fetch the mirrorlist too


class Publisher:
    """`on_switch` is called once clients see a change of a chroot. `repair` replaces lost objects."""

    def __init__(
        self,
        tree: ResultsTree,
        destination: Destination,
        on_switch: Callable[[Project, PublishedChroot], None],
        *,
        repair: bool = False,
    ) -> None:
        self._tree, self._destination, self._on_switch, self._repair = tree, destination, on_switch, repair
        self._project, self._store = (
            Project.parse(destination.project),
            open_store(tree.installation, destination),
        )

    def publish(self, chroot: str | None = None, *, may_withdraw_all: bool = False) -> PublishResult:
        """Publish `chroot`, or every chroot. A chroot that the project no longer has is withdrawn.

        If the project has none, as when its volume is not mounted, that needs `may_withdraw_all`.
        """
        name = hashlib.sha256(os.fsencode(self._store.location)).hexdigest()[:32]
        # The conditional writes protect the mirrorlist. The lock also keeps a deletion from racing an upload.
        with lock_file(self._tree.installation.cache / f"publish-{name}.lock"):
            for attempt in range(MAX_ATTEMPT_COUNT):
                try:
                    return self._publish_once(chroot, may_withdraw_all)
                except ConcurrentChange:  # the random delay lets one of two competing publishers finish
                    time.sleep(random.uniform(0, get_retry_delay(attempt)))
        raise DependencyUnavailable(
            f"{self._project} or {self._store.location} has changed during {MAX_ATTEMPT_COUNT} attempts"
        )

    def _publish_once(self, only_chroot: str | None, may_withdraw_all: bool) -> PublishResult:
        file = read_destination_record(self._store, str(self._project))
        record = file.record
        record.public_url = self._destination.public_url or record.public_url or self._store.default_url
        context = PublishContext(
            self._tree,
            self._project,
            self._store,
            record.public_url,
            self._destination.grace_period,
            self._repair,
            publish_keys=lambda: self._add_keys(file),
            on_switch=lambda result: self._on_switch(self._project, result),
        )
        local_chroots = self._tree.layout.list_public_chroots(self._project)
        local_keys = self._read_local_keys()
        chroots = sorted({*local_chroots, *record.chroots})
        # Every chroot is checked before the first write.
        publishers = [ChrootPublisher(context, each) for each in chroots if only_chroot in (None, each)]
        record.chroots = sorted({*record.chroots, *(each.chroot for each in publishers)})
        for publisher in publishers:
            if publisher.chroot in local_chroots:
                publisher.publish()
            elif local_chroots or may_withdraw_all:
                publisher.withdraw()
            if not publisher.finish():
                record.chroots.remove(publisher.chroot)
        if local_chroots and not only_chroot:
            self._retire_keys(file, local_keys)
        if file.stored:
            file.save()
        return PublishResult(
            destination=self._destination.destination,
            public_url=record.public_url,
            chroots=[each.result for each in publishers],
        )

    def _read_local_keys(self) -> dict[str, str]:
        from rpmsmith_signer.keys import list_fingerprints

        path = self._tree.layout.get_pubkey_file(self._project)
        blocks = ARMORED_BLOCK.findall(path.read_text(errors="replace")) if path.exists() else []
        return {" ".join(sorted(list_fingerprints(block.encode()))): block for block in blocks}

    def _add_keys(self, file: RecordFile[DestinationRecord]) -> bytes:
        """The earlier keys stay, because the destination may still serve what they have signed."""
        if not (local_keys := self._read_local_keys()):
            raise PublishError(
                f"{self._project} has no {PUBKEY}: run `rpmsmith key resign -p {self._project}`"
            )
        has_new_key = file.record.keys and local_keys.keys() - file.record.keys.keys()
        file.record.keys |= local_keys
        for fingerprint in local_keys:
            file.record.retired_keys.pop(fingerprint, None)
        content = self._write_keys(file)
        if has_new_key:
            time.sleep(min(NEW_KEY_DELAY, self._tree.installation.config.signing.grace_period))
        return content

    def _retire_keys(self, file: RecordFile[DestinationRecord], needed_keys: dict[str, str]) -> None:
        """`needed_keys` were the project's before every chroot was published."""
        record, now = file.record, time.time()
        unneeded = record.keys.keys() - needed_keys.keys() - self._read_local_keys().keys()
        for fingerprint in unneeded:
            if record.retired_keys.setdefault(fingerprint, now) <= now - self._destination.grace_period:
                del record.keys[fingerprint], record.retired_keys[fingerprint]
        if unneeded:
            self._write_keys(file)

    def _write_keys(self, file: RecordFile[DestinationRecord]) -> bytes:
        is_new = not file.stored
        file.save()
        if is_new and file.stored and not self._store.enforces_conditions(file.key, file.stored):
            log.warning(
                "%s ignores conditional writes, so no other installation may publish there",
                self._store.location,
            )
        content = "".join(f"{block}\n" for block in file.record.keys.values()).encode()
        ensure_content(self._store, PUBKEY, content)
        return content


def read_destination_record(store: ObjectStore, project: str) -> RecordFile[DestinationRecord]:
    """Raise PublishError if `store` is in use for something other than `project`."""
    file = RecordFile(store, DestinationRecord)
    if not file.stored:
        reject_foreign_objects(store, [PUBKEY], file.key)
        file.record.project = project
    if file.record.project != project:
        raise PublishError(f"{store.location} holds another project: use another destination")
    return file


def require_repositories(layout: ResultsLayout, project: Project) -> None:
    if not layout.list_public_chroots(project):
        raise NotFound(
            f"{project} has no public repository in the results tree, so there is nothing to publish"
        )


def open_store(installation: Installation, destination: Destination) -> ObjectStore:
    if not destination.is_s3:
        store, layout = DirectoryStore(Path(destination.destination)), installation.layout
        for path in (layout.root, *installation.list_private_paths()):
            if Path(store.location).is_relative_to(path.resolve()):
                raise PublishError(f"cannot publish to {store.location}, since rpmsmith itself uses {path}")
        return store
    try:
        from rpmsmith_worker.results.publishing.s3_store import S3Store
    except ModuleNotFoundError:
        raise PublishError("publishing to S3 needs boto3: run `pip install 'rpmsmith[s3]'`") from None
    return S3Store(destination.destination, destination.profile)
