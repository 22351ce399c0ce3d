"""A repository is installable at every step of a key change, and the change can be resumed from each."""

import shutil
import threading
from types import SimpleNamespace

import pytest
from sqlalchemy import select

from rpmsmith_backend.projects import key_changes
from rpmsmith_backend.projects.action_types import Branch, DeleteBuilds, Fork, Prune, Regenerate, Resign
from rpmsmith_backend.states import State
from rpmsmith_backend.store.tables import Action
from rpmsmith_signer.key_store import KeyStore
from rpmsmith_worker.results.signed_copies import COPY_DIRECTORY_PREFIX, SWITCH_TIME_FILE, SignedCopies
from tests.signer.reference_tools import generate_key_with_subkeys, generate_secret_key
from tests.support.clients import install_packages, is_signed, list_locations, run_dnf
from tests.support.daemon import CHROOT
from tests.support.results_trees import find_repo_file, list_published_directories, set_age, take_snapshot
from tests.worker.actions.action_harness import FORK, NEW, OLD, PROJECT, intercept_steps


def get_fingerprint(harness):
    return harness.tree.get_key(PROJECT).fingerprint


@pytest.mark.timeout(1200)
@pytest.mark.slow
def test_dnf_installs_after_a_kill_at_any_step_and_the_key_is_rotated_once(harness, tmp_path):
    old_fingerprint, before = get_fingerprint(harness), harness.verify_repositories()
    action_id, checkpoints = harness.enqueue(Resign(PROJECT, rotate=True)), []

    def save_checkpoint(operation):
        # Only a rename changes what a client sees. The signer's threads write only to staging.
        if operation != "fsync" and threading.current_thread() is threading.main_thread():
            checkpoints.append((harness.save_files(), harness.load_row(action_id).result))

    with intercept_steps(save_checkpoint):
        assert harness.run_row(action_id).state is State.SUCCEEDED

    client_views, pubkey_file = set(), harness.chroot_dir.with_name("pubkey.gpg")
    base_dirs = {harness.chroot_dir: "hello", harness.chroot_dir / "devel": "devonly"}
    harness.restore_files(checkpoints[0][0])
    for base_dir, package in base_dirs.items():  # clients that have imported only the old key
        install_packages(find_repo_file(base_dir), tmp_path / package, package)
    for files, result in checkpoints:
        harness.restore_files(files)
        assert harness.verify_repositories() == before
        for base_dir, package in base_dirs.items():
            view = (pubkey_file.read_bytes(), (base_dir / "repodata/repomd.xml.asc").read_bytes())
            if view not in client_views:
                client_views.add(view)
                repo_file = find_repo_file(base_dir)
                install_packages(repo_file, tmp_path / str(len(client_views)), package)
                process = run_dnf(repo_file, tmp_path / package, "reinstall", package)
                assert process.returncode == 0, process.stderr

        action = harness.run_row(action_id, result=result)
        assert (action.state, action.result["signed"]) == (State.SUCCEEDED, 6)
        assert harness.verify_repositories() == before
        record = KeyStore(harness.installation.keys).read_record(str(PROJECT))
        assert (list(record.retired), record.pending) == ([old_fingerprint], None)
        assert harness.tree.list_published_keys(PROJECT) == 2 * [{action.result["fingerprint"]}]
        assert not list(harness.chroot_dir.rglob(f"{COPY_DIRECTORY_PREFIX}*"))
    assert len(client_views) == 10  # per repository: initial, two keys, two switches, and the new key alone


@pytest.fixture
def interrupted(harness, monkeypatch):
    """A harness whose rotation failed while the repositories listed the signed copies."""
    with monkeypatch.context() as patch:
        patch.setattr(SignedCopies, "replace_originals", lambda *_: 1 / 0)
        assert harness.run(Resign(PROJECT, rotate=True)).state is State.FAILED
    assert all(COPY_DIRECTORY_PREFIX in href for href in list_locations(harness.chroot_dir))
    return harness


def resume_after_grace_period(harness):
    """Return whether the key change is complete."""
    for path in harness.installation.results.rglob(SWITCH_TIME_FILE):
        set_age(path, days=1)
    action = harness.run(Resign(PROJECT, rotate=False, is_resumed=True))
    assert action.state is State.SUCCEEDED, action.error
    return action.result["complete"]


def assert_only_the_current_key_is_used(harness):
    assert harness.tree.list_published_keys(PROJECT) == 2 * [{get_fingerprint(harness)}]
    assert harness.verify_repositories()
    assert not [*harness.installation.results.rglob(f"{COPY_DIRECTORY_PREFIX}*")]
    assert not [*harness.installation.results.rglob(SWITCH_TIME_FILE)]


@pytest.mark.usefixtures("grace_period")
def test_dnf_installs_with_the_repodata_from_before_each_switch(harness, tmp_path):
    repo_file, locations = find_repo_file(harness.chroot_dir), list_locations(harness.chroot_dir)
    steps = [
        lambda: harness.run(Resign(PROJECT, rotate=True)),
        lambda: harness.run(Resign(PROJECT, rotate=True)),  # a second key change within the grace period
        lambda: resume_after_grace_period(harness),
    ]
    for index, run_step in enumerate(steps):
        root, before = tmp_path / str(index), list_locations(harness.chroot_dir)
        assert run_dnf(repo_file, root, "makecache").returncode == 0
        run_step()
        assert not harness.run(Resign(PROJECT, rotate=False)).result["complete"]
        assert list_locations(harness.chroot_dir) != before
        process = run_dnf(repo_file, root, "install", "hello", refresh=False)
        assert process.returncode == 0, process.stderr
    assert resume_after_grace_period(harness)
    assert list_locations(harness.chroot_dir) == locations
    assert_only_the_current_key_is_used(harness)


@pytest.mark.usefixtures("grace_period")
@pytest.mark.parametrize(
    "arguments",
    [Regenerate([PROJECT], None, devel=False, appstream=False), Branch(PROJECT, CHROOT, "fedora-44-x86_64")],
    ids=lambda arguments: arguments.kind,
)
def test_the_old_key_stays_published_if_an_action_lists_the_originals(harness, arguments):
    harness.run(Resign(PROJECT, rotate=True))
    assert harness.run(arguments).state is State.SUCCEEDED
    expected = harness.verify_repositories()
    for is_complete in (False, False, True):
        assert resume_after_grace_period(harness) == is_complete
        assert harness.verify_repositories() == expected
    assert_only_the_current_key_is_used(harness)
    pubkey_file = harness.chroot_dir.with_name("pubkey.gpg")
    assert is_signed(pubkey_file, *pubkey_file.parent.glob(f"*/{NEW}/*.rpm"))


def test_a_key_change_is_retried_with_backoff_and_resumed_after_each_grace_period(
    harness, grace_period, monkeypatch
):
    def run_due_action(now):
        resumer.enqueue_due_actions(now)
        with harness.database.begin_read() as session:
            action_id = session.scalar(select(Action.id).filter_by(state=State.PENDING))
        return action_id and harness.run_row(action_id).state

    harness.run(Resign(PROJECT, rotate=False))  # completes the key change of an earlier test
    resumer, before = key_changes.KeyChangeResumer(harness.database), list_locations(harness.chroot_dir)
    assert run_due_action(0) is None
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
        assert "No space left on device" in harness.run(Resign(PROJECT, rotate=True)).error
        assert [run_due_action(now) for now in (0, 1, 2)] == [None, None, State.FAILED]
    assert list_locations(harness.chroot_dir) == before
    assert harness.verify_repositories()
    assert [run_due_action(now) for now in (2, 5, 6)] == [None, None, State.SUCCEEDED]

    set_age(harness.chroot_dir / SWITCH_TIME_FILE, days=1)
    times = (6, 5 + grace_period, 6 + grace_period)
    assert [run_due_action(now) for now in times] == [None, None, State.SUCCEEDED]
    for path in harness.installation.results.rglob(SWITCH_TIME_FILE):
        set_age(path, days=1)
    resumer = key_changes.KeyChangeResumer(harness.database)  # as after a restart
    assert [run_due_action(now) for now in (0, 0, 10 * grace_period)] == [State.SUCCEEDED, None, None]
    assert_only_the_current_key_is_used(harness)


def test_other_actions_work_after_a_failed_key_change(interrupted):
    fork = interrupted.run(Fork(PROJECT, FORK))
    assert fork.result["copied"] == 4
    assert interrupted.run(Prune(PROJECT, days=14, dry_run=False)).state is State.SUCCEEDED
    assert list_published_directories(interrupted.chroot_dir) == [NEW]
    assert interrupted.run(DeleteBuilds({PROJECT: {CHROOT: [OLD, NEW]}}, [])).state is State.SUCCEEDED
    assert interrupted.verify_repositories()[f"{PROJECT}/{CHROOT}"] == set()
    assert interrupted.run(Resign(PROJECT, rotate=True)).result["signed"] == 2
    assert len(interrupted.verify_repositories()[f"{PROJECT}/{CHROOT}/devel"]) == 2


def test_the_old_key_stays_current_until_an_imported_key_is_activated(harness):
    old_key = harness.tree.get_key(PROJECT)
    new_key = harness.tree.signer.import_key(str(PROJECT), generate_secret_key(), pending=True)
    harness.tree.signer.extend(str(PROJECT))
    assert get_fingerprint(harness) == old_key.fingerprint
    assert harness.run(Resign(PROJECT, rotate=False)).result["fingerprint"] == new_key.fingerprint
    assert harness.tree.list_published_keys(PROJECT) == 2 * [{new_key.fingerprint}]
    assert harness.verify_repositories()


@pytest.mark.usefixtures("grace_period")
def test_a_revoked_subkey_stays_published_until_its_signatures_are_replaced(harness, tmp_path):
    old_secret, _ = generate_key_with_subkeys(["never"], usage="cert")
    new_secret, _ = generate_key_with_subkeys(["never"], base=old_secret)
    pubkey_file = harness.chroot_dir.with_name("pubkey.gpg")
    for secret in (old_secret, new_secret):
        key = harness.tree.signer.import_key(str(PROJECT), secret, pending=True)
        assert harness.run(Resign(PROJECT, rotate=False)).state is State.SUCCEEDED
        assert is_signed(pubkey_file, *harness.chroot_dir.glob(f"{NEW}/**/*.rpm"))
        assert [resume_after_grace_period(harness) for _ in range(2)] == [False, True]
        assert pubkey_file.read_text() == key.armored
    install_packages(find_repo_file(harness.chroot_dir), tmp_path, "hello")


def test_a_key_whose_secret_is_lost_can_be_rotated(harness):
    before = harness.verify_repositories()
    shutil.rmtree(harness.installation.keys / "secrets" / get_fingerprint(harness))
    assert harness.run(Resign(PROJECT, rotate=True)).state is State.SUCCEEDED
    assert harness.verify_repositories() == before


def test_rotation_does_not_replace_a_foreign_key(harness):
    harness.chroot_dir.with_name("pubkey.gpg").write_text(harness.tree.get_key(FORK).armored)
    before = take_snapshot(harness.installation.results)
    assert "not a key that this signer holds" in harness.run(Resign(PROJECT, rotate=True)).error
    assert take_snapshot(harness.installation.results) == before
