"""Runs actions in the test's process, so that a test can intercept each of their writes."""

import hashlib
import os
import secrets
import shutil
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import createrepo_c
import pysequoia
import pytest

from rpmsmith_backend.config.installation import Installation
from rpmsmith_backend.config.settings import Config, Prune, Signing
from rpmsmith_backend.names import Project
from rpmsmith_backend.projects import action_queue
from rpmsmith_backend.projects.action_types import Regenerate, Resign
from rpmsmith_backend.states import State
from rpmsmith_backend.store import schema
from rpmsmith_backend.store.database import Database
from rpmsmith_backend.store.tables import Action
from rpmsmith_worker.actions.runner import run_action
from rpmsmith_worker.claims.claim import Claim
from rpmsmith_worker.results.announcements import Announcer
from rpmsmith_worker.results.disk_repository import DiskRepository
from rpmsmith_worker.results.results_tree import ResultsTree
from rpmsmith_worker.results.storages import create_storages
from tests.support.clients import is_signed
from tests.support.daemon import CHROOT
from tests.support.results_trees import create_result_dir, write_repodata

PROJECT, FORK = Project("acme", "tools"), Project("acme", "fork")
OLD, NEW, DEVEL_ONLY, FAILED = "00000001-hello", "00000002-hello", "00000003-devonly", "00000004-failed"
FILE_OPERATIONS = ("fsync", "link", "rename", "replace")
STATE_DIRECTORIES = ("results", "keys", "cache", "staging")


class ActionHarness:
    """A signed project. NEW is in both repositories, OLD only in the public one, and FAILED in neither."""

    def __init__(self, directory):
        self.directory = directory
        config = Config(prune=Prune(days=14), signing=Signing(grace_period=0))
        self.installation = Installation(directory / "state", config)
        self.database = Database(self.installation)
        self.redis_client = SimpleNamespace(notify_change=lambda _: None, notify_progress=lambda _: None)
        self.announcer = Announcer(self.database, self.redis_client.notify_progress)
        self.tree = ResultsTree(self.installation, announce=self.announcer.announce_publication)
        self.storages = create_storages(self.tree, self.database)
        self.database.write_with_retry(schema.migrate)
        self.chroot_dir = self.installation.layout.get_chroot_dir(PROJECT, CHROOT)
        new_hrefs = create_result_dir(self.chroot_dir, NEW, "2")
        write_repodata(self.chroot_dir, create_result_dir(self.chroot_dir, OLD, days_old=30) + new_hrefs)
        write_repodata(
            self.chroot_dir, create_result_dir(self.chroot_dir, DEVEL_ONLY) + new_hrefs, devel=True
        )
        create_result_dir(self.chroot_dir, FAILED)
        assert self.run(Resign(PROJECT, rotate=False)).state is State.SUCCEEDED
        for devel in (False, True):  # writes the client files
            DiskRepository(self.tree, PROJECT, CHROOT).update([], [], devel=devel)
        self.tree.get_key(FORK)
        side_directory = Project("acme", "tools", ":pr:1")
        assert self.run(Regenerate([side_directory], [CHROOT], False, False)).state is State.SUCCEEDED

    def close(self):
        self.tree.signer.close()
        self.database.engine.dispose()

    def enqueue(self, arguments):
        return self.database.write_with_retry(
            lambda session: action_queue.enqueue_action(session, arguments, PROJECT).id
        )

    def run(self, arguments):
        return self.run_row(self.enqueue(arguments))

    def run_row(self, action_id, **columns):
        """Run the action in a new slot, and return its row."""
        slot = secrets.token_hex(8)
        with self.database.begin_write() as session:
            session.merge(Action(id=action_id, state=State.RUNNING, slot=slot, error=None, **columns))
        run_action(self, action_id, slot)
        return self.load_row(action_id)

    def load_row(self, action_id):
        return self.database.read_with_retry(lambda session: session.get(Action, action_id))

    def save_files(self):
        """Return a copy of the files, as a kill at this point would leave them."""
        copy = self.directory / secrets.token_hex(8)
        for name in STATE_DIRECTORIES:
            shutil.copytree(self.installation.state_dir / name, copy / name, symlinks=True)
        return copy

    def restore_files(self, copy):
        for name in STATE_DIRECTORIES:
            shutil.rmtree(self.installation.state_dir / name)
            shutil.copytree(copy / name, self.installation.state_dir / name, symlinks=True)

    def verify_repositories(self):
        """Make the checks of gpgcheck and repo_gpgcheck. Return each repository's RPM file names."""
        results, names = self.installation.results, {}
        for pubkey_file in results.glob("*/*/pubkey.gpg"):
            pubkey, contents = pubkey_file.read_bytes(), set()
            for repomd in filter(Path.exists, pubkey_file.parent.glob("**/repodata/repomd.xml")):
                assert _is_repomd_signed(pubkey, repomd)
                base_dir = repomd.parents[1]
                packages = list(createrepo_c.RepositoryReader.from_path(str(base_dir)).iter_packages())
                for package in packages:
                    contents.add(content := (base_dir / package.location_href).read_bytes())
                    assert hashlib.sha256(content).hexdigest() == package.pkgId
                names[str(base_dir.relative_to(results))] = {
                    Path(each.location_href).name for each in packages
                }
            assert not contents or _is_each_rpm_signed(pubkey, frozenset(contents))
        return names


@contextmanager
def intercept_steps(callback):
    """Call `callback(name)` before each of FILE_OPERATIONS, and before each write to the action's row.

    Consecutive calls of fsync are one step, because nothing that a client sees changes between them.
    """
    previous_name = None

    def wrap(name, function):
        def wrapper(*arguments, **options):
            nonlocal previous_name
            is_new_step, previous_name = not name == previous_name == "fsync", name
            if is_new_step:
                callback(name)
            return function(*arguments, **options)

        return wrapper

    with pytest.MonkeyPatch.context() as patch:
        for owner, name in (*((os, name) for name in FILE_OPERATIONS), (Claim, "write")):
            patch.setattr(owner, name, wrap(name, getattr(owner, name)))
        yield


def _is_repomd_signed(pubkey, repomd):
    signature = pysequoia.Sig.from_bytes(repomd.with_suffix(".xml.asc").read_bytes())
    return pysequoia.verify(
        repomd.read_bytes(), lambda _: pysequoia.Cert.split_bytes(pubkey), signature=signature
    ).valid_sigs


@cache
def _is_each_rpm_signed(pubkey, contents):
    with TemporaryDirectory() as directory:
        paths = [Path(directory, str(index)) for index in range(len(contents) + 1)]
        for path, content in zip(paths, (pubkey, *contents), strict=True):
            path.write_bytes(content)
        return is_signed(*paths)
