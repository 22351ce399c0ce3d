"""A consumer that replays `rpmsmith.repository.changed` knows what each repository lists."""

import dataclasses
import json
import shutil
import subprocess
import sys
from itertools import count

import pytest
from sqlalchemy import update

from rpmsmith_backend.config.settings import Bus, Copr
from rpmsmith_backend.daemon.repository_scanner import RepositoryScanner
from rpmsmith_backend.message_schemas import KeyChangedV1
from rpmsmith_backend.projects import action_types as actions
from rpmsmith_backend.projects import catalog, key_messages, package_lists, repository_messages
from rpmsmith_backend.states import Origin, State
from rpmsmith_backend.store.permissions import LOCAL
from rpmsmith_backend.store.tables import ProjectRow
from rpmsmith_backend.tasks import outbox
from rpmsmith_worker.results.disk_repository import DiskRepository
from tests.support.daemon import CHROOT, DaemonHarness
from tests.support.replay import read_local_repositories, read_repositories, replay_changes, select_bodies
from tests.support.results_trees import write_repodata
from tests.worker.actions.action_harness import DEVEL_ONLY, FORK, NEW, OLD, PROJECT

ACTIONS = {
    "fork": actions.Fork(PROJECT, PROJECT.parse("acme/tools:copy")),
    "branch": actions.Branch(PROJECT, CHROOT, "next-1-x86_64"),
    "regenerate": actions.Regenerate([PROJECT], None, devel=False, appstream=False),
    "prune": actions.Prune(PROJECT, 1, dry_run=False),
    "resign": actions.Resign(PROJECT, rotate=True),
    "delete builds": actions.DeleteBuilds({PROJECT: {CHROOT: [NEW]}}, []),
    "delete chroot": actions.DeleteChroot(PROJECT, CHROOT),
    "delete project": actions.DeleteProject(None),
}


class Crash(BaseException):
    pass


class EventReader:
    """Reads the events that follow the harness's current files."""

    def __init__(self, harness):
        self.harness, self.events = harness, []
        for project in (PROJECT, FORK):
            harness.announcer.reconcile_project(project)
        self.read_bodies()

    def read_bodies(self, topic=outbox.REPOSITORY_CHANGED):
        """Return the bodies of the new events."""
        after = self.events[-1]["sequence"] if self.events else 0
        with self.harness.database.begin_read() as session:
            self.events += (events := outbox.list_events(session, LOCAL, after, 100_000))
        return select_bodies(events, topic)

    def verify_replay(self):
        self.read_bodies()
        expected = read_local_repositories(self.harness.installation.state_dir)
        assert replay_changes(select_bodies(self.events)) == expected


@pytest.fixture
def reader(harness):
    return EventReader(harness)


@pytest.fixture
def configure(harness):
    original = harness.installation.config
    yield lambda **keys: harness.installation.replace_config(dataclasses.replace(original, **keys))
    harness.installation.replace_config(original)


def raise_crash(*_):
    raise Crash


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name == "resign")) for name in ACTIONS]
)
def test_an_action_is_announced_after_a_crash_before_any_announcement(harness, reader, monkeypatch, name):
    files, store_list = harness.save_files(), package_lists.store_list
    for crash_index in count():
        calls, action_id = count(), harness.enqueue(ACTIONS[name])

        def store_until_crash(*arguments, calls=calls, crash_index=crash_index, **options):
            (store_list if next(calls) < crash_index else raise_crash)(*arguments, *options.values())

        with monkeypatch.context() as patch:
            patch.setattr(package_lists, "store_list", store_until_crash)
            try:
                assert harness.run_row(action_id).state is State.SUCCEEDED
                break
            except Crash:
                pass
        assert harness.run_row(action_id).state is State.SUCCEEDED
        reader.verify_replay()
        harness.restore_files(files)
        reader = EventReader(harness)
    assert crash_index
    assert {body["cause"] for body in reader.read_bodies()} == {name.split()[0]}
    reader.verify_replay()


def test_a_publish_reads_only_the_changed_rows(harness, reader, monkeypatch):
    repository = DiskRepository(harness.tree, PROJECT, CHROOT)
    repository.update([], [], devel=False)  # the copied cache may be out of date
    requested_hrefs, load_packages = [], package_lists._load_packages

    def record_hrefs(session, row, hrefs):
        requested_hrefs.append(hrefs)
        return load_packages(session, row, hrefs)

    monkeypatch.setattr(package_lists, "_load_packages", record_hrefs)
    repository.update([DEVEL_ONLY], [], devel=False)
    assert requested_hrefs == [{f"{DEVEL_ONLY}/devonly-1-1.{arch}.rpm" for arch in ("noarch", "src")}]
    reader.verify_replay()


def test_the_repo_command_announces_shadowing_without_a_daemon(harness, reader):
    run_cli, copy = DaemonHarness(harness.directory).run_cli, "00000009-hello"
    shutil.copytree(harness.chroot_dir / OLD, harness.chroot_dir / copy)
    for option, added, removed in (("--add", copy, OLD), ("--delete", OLD, copy)):
        run_cli("repo", harness.chroot_dir, option, copy)
        (body,) = reader.read_bodies()
        directories = [[rpm["url"].split("/")[-2] for rpm in body[key]] for key in ("added", "removed")]
        assert (body["cause"], directories) == ("repo", [[added] * 2, [removed] * 2])
    reader.verify_replay()


def test_a_move_between_the_trees_replaces_every_url(harness, reader):
    for is_private, tree_name in ((True, "private"), (False, "results")):
        with harness.database.begin_write() as session:
            catalog.ensure_row(session, PROJECT).is_private = is_private
        assert harness.run(actions.MoveProject(PROJECT)).state is State.SUCCEEDED
        bodies = reader.read_bodies()
        assert {body["cause"] for body in bodies} == {"move"}
        assert f"/state/{tree_name}/" in bodies[-1]["repository_url"]
        reader.verify_replay()


def test_the_scan_finds_a_new_url_and_other_programs_changes(harness, reader, configure, monkeypatch):
    monkeypatch.setattr(repository_messages, "MAX_PACKAGE_BYTES", 700)
    scan_repositories = RepositoryScanner(harness.database).scan_repositories
    scan_repositories()
    assert not reader.read_bodies()
    write_repodata(harness.chroot_dir, [f"{OLD}/hello-1-1.src.rpm"])
    scan_repositories()
    assert {body["cause"] for body in reader.read_bodies()} == {"scan"}
    reader.verify_replay()

    configure(results_url="https://rpms.test/results")
    scan_repositories()
    parts = [body for body in reader.read_bodies() if body["devel"] and body["added"]]
    assert [(body["part"], body["parts"], body["reset"]) for body in parts] == [(1, 2, True), (2, 2, False)]
    assert all(len(json.dumps(body["added"])) <= 700 for body in parts)
    expected = read_repositories({harness.installation.results: "https://rpms.test/results"})
    assert replay_changes(select_bodies(reader.events)) == expected

    shutil.rmtree(harness.installation.results / PROJECT.owner)
    scan_repositories()
    reader.read_bodies()
    assert replay_changes(select_bodies(reader.events)) == {}


def test_a_frontends_project_is_announced_in_full_once_configured(harness, reader, configure):
    frontend = {
        "copr": Copr("http://frontend.test", ""),
        "results_url": f"file://{harness.installation.results}",
    }
    harness.database.write_with_retry(
        lambda session: session.execute(update(ProjectRow).values(origin=Origin.COPR))
    )
    configure(**frontend)
    assert harness.run(ACTIONS["resign"]).state is State.SUCCEEDED
    event_count = len(reader.events)
    assert not reader.read_bodies() and len(reader.events) == event_count
    configure(**frontend, bus=Bus(frontend_projects=True))
    RepositoryScanner(harness.database).scan_repositories()
    assert replay_changes(reader.read_bodies()) == read_local_repositories(harness.installation.state_dir)


def test_a_key_change_is_announced_once_even_after_a_crash(harness, reader, monkeypatch):
    previous, action_id = harness.tree.get_key(PROJECT).fingerprint, harness.enqueue(ACTIONS["resign"])
    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(key_messages, "announce_key", raise_crash)
        harness.run_row(action_id)
    harness.run_row(action_id)
    harness.run(actions.Resign(PROJECT, rotate=False))
    (body,) = reader.read_bodies(outbox.KEY_CHANGED)
    KeyChangedV1(body=body).validate()
    current = harness.tree.get_key(PROJECT).fingerprint
    assert (body["project"], body["previous_fingerprint"], body["fingerprint"]) == (
        str(PROJECT),
        previous,
        current,
    )


def test_the_schemas_are_registered_and_import_nothing_else_of_rpmsmith():
    script = (
        "import sys; from fedora_messaging.message import get_class;"
        "print(*(get_class(f'{topic}.v1').topic for topic in sys.argv[1:]));"
        "print(*sorted(name for name in sys.modules if name.startswith(('rpmsmith', 'sqlalchemy'))))"
    )
    topics = [outbox.BUILD_FINISHED, outbox.REPOSITORY_CHANGED, outbox.KEY_CHANGED]
    output = subprocess.check_output([sys.executable, "-c", script, *topics], text=True)
    assert output.split() == [*topics, "rpmsmith_backend", "rpmsmith_backend.message_schemas"]
