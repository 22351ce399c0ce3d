"""What holds for every kind of destination. A subclass supplies the fixture `target`."""

import dataclasses
import gzip
import json
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from itertools import count
from types import SimpleNamespace

import pytest

from rpmsmith_backend.config.destinations import Destination
from rpmsmith_backend.names import Project
from rpmsmith_backend.projects.action_types import Resign, SetComps
from rpmsmith_backend.states import State
from rpmsmith_worker.errors import PublishError
from rpmsmith_worker.results.disk_repository import DiskRepository
from rpmsmith_worker.results.publishing import chroot_publisher, publisher
from rpmsmith_worker.results.publishing.publisher import Publisher, open_store
from tests.support.clients import install_packages, is_signed, run_dnf
from tests.support.daemon import CHROOT
from tests.support.destinations import (
    download_packages,
    download_repo_file,
    download_with_zypper,
    fetch,
    read_mirrorlist,
)
from tests.support.results_trees import COMPS, create_result_dir
from tests.worker.actions.action_harness import FORK, NEW, OLD, PROJECT

VERSION_1, VERSION_2 = ({f"hello-{n}-1.noarch.rpm", f"hello-{n}-1.src.rpm"} for n in (1, 2))
CHROOT_RECORD = f"{CHROOT}/rpmsmith-chroot.json.gz"


class Killed(BaseException):
    pass


def publish(harness, target, project=PROJECT, repair=False, may_withdraw_all=False, **settings):
    """Return the result of the first chroot."""
    destination = Destination(str(project), target.location, **settings)
    instance = Publisher(harness.tree, destination, harness.announcer.announce_switch, repair=repair)
    return next(iter(instance.publish(may_withdraw_all=may_withdraw_all)["chroots"]), None)


def add_build(harness, name):
    hrefs = create_result_dir(harness.chroot_dir, name)
    harness.tree.signer.sign_rpms(
        harness.tree.get_key(PROJECT), [harness.chroot_dir / each for each in hrefs]
    )
    open_repository(harness).update([name], [], devel=False)


def open_repository(harness):
    return DiskRepository(harness.tree, PROJECT, CHROOT)


def get_store_class(harness, target):
    return type(open_store(harness.installation, Destination(str(PROJECT), target.location)))


def intercept_writes(monkeypatch, store_class, callback):
    """Call `callback(method, key)` before each write to the destination."""

    def wrap(name, method):
        def write(store, key, *arguments):
            callback(name, key)
            return method(store, key, *arguments)

        return write

    for name in ("replace", "upload", "delete", "set_link"):
        if hasattr(store_class, name):
            monkeypatch.setattr(store_class, name, wrap(name, getattr(store_class, name)))


def assert_only_current_files(target, package_count):
    keys = target.list_keys()
    assert sum(key.endswith(".rpm") for key in keys) == package_count
    assert len({key.split("/")[2] for key in keys if "/generations/" in key}) == 1


class PublishingCases:
    def test_only_what_changed_is_sent(self, harness, target, monkeypatch):
        assert publish(harness, target)["uploaded_packages"] == 4
        assert download_packages(target.url).keys() == VERSION_1 | VERSION_2  # not devel, and not the failed
        writes = []
        intercept_writes(monkeypatch, get_store_class(harness, target), lambda *write: writes.append(write))
        assert not publish(harness, target)["changed"]
        assert [write for write in writes if write[0] != "set_link"] == []
        add_build(harness, "00000007-devonly")
        assert publish(harness, target)["uploaded_packages"] == 2
        assert len([key for _, key in writes if key.endswith(".rpm")]) == 2
        packages = download_packages(target.url)
        assert packages["hello-2-1.src.rpm"] == (harness.chroot_dir / NEW / "hello-2-1.src.rpm").read_bytes()
        assert len(packages) == 6

    def test_old_files_go_after_the_grace_period_and_foreign_files_stay(self, harness, target, monkeypatch):
        publish(harness, target)
        old_generation = read_mirrorlist(target.url)
        old_key = next(key for key in target.list_keys() if key.endswith("hello-1-1.src.rpm"))
        foreign = {
            "index.html",
            old_key.replace("hello-1-1.src", "vendor-1-1.src"),
            f"{CHROOT}/packages/00000009-x/{'0' * 16}/x-1-1.src.rpm",
        }
        for key in foreign:
            target.write(key, b"not rpmsmith's")
        elapsed = 5000  # the period starts at the switch, however old a file is
        monkeypatch.setattr(chroot_publisher, "time", SimpleNamespace(time=lambda: time.time() + elapsed))
        open_repository(harness).remove([OLD])
        assert publish(harness, target, grace_period=100)["deleted_files"] == 0
        assert download_packages(target.url).keys() == VERSION_2
        assert download_packages(target.url, generation_url=old_generation).keys() == VERSION_1 | VERSION_2
        elapsed += 101
        assert publish(harness, target, grace_period=100)["deleted_files"] > 2
        assert download_packages(target.url).keys() == VERSION_2
        assert foreign <= target.list_keys()
        assert_only_current_files(target, 2 + 2)

    @pytest.mark.slow
    def test_a_package_that_returns_is_neither_sent_again_nor_deleted(self, harness, target):
        publish(harness, target)
        open_repository(harness).unlist([OLD])
        publish(harness, target)
        open_repository(harness).update([OLD], [], devel=False)
        assert publish(harness, target, grace_period=0)["uploaded_packages"] == 0
        assert download_packages(target.url).keys() == VERSION_1 | VERSION_2

    @pytest.mark.slow
    def test_both_keys_verify_until_the_grace_period_of_a_rotation_ends(
        self, harness, target, monkeypatch, tmp_path
    ):
        publish(harness, target)
        old_generation = read_mirrorlist(target.url)
        assert harness.run(Resign(PROJECT, rotate=True)).state is State.SUCCEEDED
        with monkeypatch.context() as patch:
            store_class = get_store_class(harness, target)
            intercept_writes(patch, store_class, lambda *_: download_packages(target.url))
            assert publish(harness, target)["uploaded_packages"] == 4
        old, new = download_packages(target.url, generation_url=old_generation), download_packages(target.url)
        assert old.keys() == new.keys() and not set(old.values()) & set(new.values())
        publish(harness, target, grace_period=0)
        (tmp_path / "key").write_bytes(pubkey := fetch(f"{target.url}/pubkey.gpg"))
        assert pubkey.decode().strip() == harness.tree.get_key(PROJECT).armored.strip()
        (tmp_path / "a.rpm").write_bytes(download_packages(target.url)["hello-1-1.noarch.rpm"])
        assert is_signed(tmp_path / "key", tmp_path / "a.rpm")

    @pytest.mark.slow
    def test_a_kill_at_any_write_leaves_one_state_and_no_lasting_file(self, harness, target, monkeypatch):
        repository, store_class = open_repository(harness), get_store_class(harness, target)
        for kill_index in count():
            repository.update([OLD], [NEW], devel=False)
            publish(harness, target, grace_period=0)
            assert_only_current_files(target, 2)
            repository.update([NEW], [OLD], devel=False)

            def kill(*_, indexes=count(), kill_index=kill_index):  # noqa: B008
                if next(indexes) >= kill_index:
                    raise Killed

            with monkeypatch.context() as patch:
                intercept_writes(patch, store_class, kill)
                try:
                    publish(harness, target, grace_period=0)
                    break
                except Killed:
                    assert download_packages(target.url).keys() in (VERSION_1, VERSION_2)
            if kill_index % 2:  # otherwise, the next publish abandons this one's files
                publish(harness, target, grace_period=0)
                assert download_packages(target.url).keys() == VERSION_2
        assert kill_index > 10

    @pytest.mark.slow
    def test_an_interrupted_first_publish_keeps_its_uploads(self, harness, target, monkeypatch):
        def kill(_, key):
            if key.endswith("/mirrorlist"):
                raise Killed

        with monkeypatch.context() as patch, pytest.raises(Killed):
            intercept_writes(patch, get_store_class(harness, target), kill)
            publish(harness, target)
        assert publish(harness, target)["uploaded_packages"] == 0
        assert len(download_packages(target.url)) == 4

    def test_a_slow_publisher_cannot_restore_an_older_state(self, harness, target, monkeypatch):
        """Without the lock, as in two installations, only the conditional write orders them."""
        publish(harness, target)
        monkeypatch.setattr(publisher, "lock_file", lambda _: nullcontext())
        open_repository(harness).unlist([OLD])
        is_first = threading.Lock()

        def overtake(_, key):
            if key.endswith("/mirrorlist") and is_first.acquire(blocking=False):
                open_repository(harness).update([OLD], [NEW], devel=False)
                publish(harness, target)
            assert download_packages(target.url).keys() != VERSION_2

        with monkeypatch.context() as patch:
            intercept_writes(patch, get_store_class(harness, target), overtake)
            publish(harness, target)
        publish(harness, target, grace_period=0)
        assert download_packages(target.url).keys() == VERSION_1
        assert_only_current_files(target, 2)

    @pytest.mark.slow
    @pytest.mark.parametrize("has_lock", [True, False])
    def test_clients_see_one_state_while_publishers_race(self, harness, target, monkeypatch, has_lock):
        publish(harness, target)
        if not has_lock:
            monkeypatch.setattr(publisher, "lock_file", lambda _: nullcontext())

        def change_and_publish(index):
            add, remove = (OLD, NEW) if index % 2 else (NEW, OLD)
            open_repository(harness).update([add], [remove], devel=False)
            publish(harness, target)

        with ThreadPoolExecutor(3) as executor:
            futures = [executor.submit(change_and_publish, index) for index in range(6)]
            while not all(future.done() for future in futures):
                assert download_packages(target.url).keys() in (VERSION_1, VERSION_2, VERSION_1 | VERSION_2)
                time.sleep(0.01)
        assert not any(future.exception() for future in futures)
        listed = {href.partition("/")[2] for href in open_repository(harness).list_hrefs()}
        assert download_packages(target.url).keys() == listed - {name for name in listed if "devonly" in name}

    def test_provenance_is_published_updated_and_deleted_with_its_build(self, harness, target):
        for content in (b"first", b"signed again"):
            for name in ("provenance.json", "provenance.json.asc"):
                (harness.chroot_dir / OLD / name).write_bytes(content)
            publish(harness, target)
            assert fetch(f"{target.url}/{CHROOT}/packages/{OLD}/provenance.json") == content
            assert not publish(harness, target)["changed"]
        open_repository(harness).unlist([OLD])
        publish(harness, target, grace_period=0)
        assert not [key for key in target.list_keys() if OLD in key]

    def test_repair_replaces_what_the_destination_has_lost(self, harness, target):
        publish(harness, target)
        assert not publish(harness, target, repair=True)["changed"]
        target.delete(next(key for key in target.list_keys() if key.endswith(".rpm")))
        assert publish(harness, target, repair=True)["uploaded_packages"] == 1
        assert len(download_packages(target.url)) == 4

    def test_a_deleted_chroot_is_withdrawn_and_a_missing_tree_is_not(self, harness, target):
        publish(harness, target)
        shutil.rmtree(harness.chroot_dir)
        assert not publish(harness, target, grace_period=0)["changed"]
        assert len(download_packages(target.url)) == 4
        assert publish(harness, target, may_withdraw_all=True)["repository_url"] is None
        assert not {f"{CHROOT}/mirrorlist", f"{CHROOT}/acme-tools.repo"} & target.list_keys()
        publish(harness, target, grace_period=0)
        assert target.list_keys() == {"pubkey.gpg", "rpmsmith-destination.json.gz"}

    @pytest.mark.parametrize("key", ["pubkey.gpg", f"{CHROOT}/mirrorlist", f"{CHROOT}/acme-tools.repo"])
    def test_a_foreign_file_is_not_replaced(self, harness, target, key):
        target.write(key, b"foreign")
        with pytest.raises(PublishError, match=f"{key} exists"):
            publish(harness, target)
        assert target.list_keys() == {key} and fetch(f"{target.url}/{key}") == b"foreign"

    def test_a_destination_holds_one_project(self, harness, target):
        publish(harness, target)
        for project in (FORK, Project("acme", "tools", ":pr:1")):
            with pytest.raises(PublishError, match="holds another project"):
                publish(harness, target, project)

    @pytest.mark.parametrize(
        "fields", [{"retired": {"packages/../../index.html": 0}}, {"format": 2}, {"a": 1}]
    )
    def test_an_invalid_record_deletes_nothing(self, harness, target, fields):
        publish(harness, target)
        target.write("index.html", b"foreign")
        target.write(CHROOT_RECORD, gzip.compress(json.dumps({"format": 1, **fields}).encode()))
        keys = target.list_keys()
        with pytest.raises(PublishError, match="is corrupt, or from a later release"):
            publish(harness, target, grace_period=0)
        assert target.list_keys() == keys

    def test_a_damaged_rpm_is_not_published(self, harness, target):
        publish(harness, target)
        add_build(harness, "00000007-devonly")
        (harness.chroot_dir / "00000007-devonly/devonly-1-1.src.rpm").write_bytes(b"truncated")
        with pytest.raises(PublishError, match=r"devonly-1-1\.src\.rpm is missing or does not match"):
            publish(harness, target)
        assert download_packages(target.url).keys() == VERSION_1 | VERSION_2

    @pytest.mark.slow
    def test_the_public_url_is_kept_until_it_is_changed(self, harness, target):
        for public_url in ("https://a.example.org/x", None, "https://b.example.org"):
            publish(harness, target, public_url=public_url)
            expected = public_url or "https://a.example.org/x"
            assert read_mirrorlist(target.url).startswith(f"{expected}/{CHROOT}/generations/")
            lines = fetch(f"{target.url}/{CHROOT}/acme-tools.repo").decode().splitlines()
            assert {f"mirrorlist={expected}/{CHROOT}/mirrorlist", f"gpgkey={expected}/pubkey.gpg"} < set(
                lines
            )

    def test_an_action_ends_once_its_change_is_published(self, harness, target, monkeypatch):
        destinations = (Destination(str(PROJECT), target.location),)
        config = dataclasses.replace(harness.installation.config, publish=destinations)
        monkeypatch.setitem(vars(harness.installation), "config", config)
        assert harness.run(SetComps(PROJECT, CHROOT, COMPS)).state is State.SUCCEEDED
        assert b'type="group' in fetch(f"{read_mirrorlist(target.url)}repodata/repomd.xml")
        target.write(CHROOT_RECORD, b"corrupt")
        assert harness.run(SetComps(PROJECT, CHROOT, None)).error.startswith("the change is made, but")

    @pytest.mark.slow
    def test_dnf_and_zypper_install_also_after_a_rotation(self, harness, target, tmp_path):
        add_build(harness, "00000007-lib++")
        publish(harness, target)
        repo_file = download_repo_file(target.url, tmp_path)
        assert (install_packages(repo_file, tmp_path / "dnf", "hello-1", "lib++") / "opt/lib++").exists()
        assert len(download_with_zypper(repo_file, tmp_path / "suse", "hello=1", "lib++")) == 2
        assert harness.run(Resign(PROJECT, rotate=True)).state is State.SUCCEEDED
        publish(harness, target)
        assert run_dnf(repo_file, tmp_path / "dnf", "reinstall", "lib++", refresh=False).returncode == 0
        install_packages(repo_file, tmp_path / "dnf", "hello-2")
        assert "hello-2-1.noarch.rpm" in download_with_zypper(repo_file, tmp_path / "suse", "hello=2")
