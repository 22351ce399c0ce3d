"""Native projects, through the command line and the API."""

import shutil
from pathlib import Path

import pytest

from rpmsmith_backend.errors import BadRequest, Forbidden, NotFound, Unauthorized
from rpmsmith_cli.client import Client
from tests.support.clients import install_packages, is_signed, list_locations
from tests.support.daemon import CHROOT
from tests.support.polling import find_free_port
from tests.support.results_trees import (
    COMPS,
    MARKER,
    find_repo_file,
    list_published_directories,
    list_record_types,
    publish_builds,
    take_snapshot,
    write_repodata,
)
from tests.support.services import PostgreSQL
from tests.support.specs import GATED, render_spec

NEXT_CHROOT = "fedora-44-x86_64"


def list_builds(daemon, project):
    return daemon.client.builds(project)["builds"][::-1]


def repeat_last_action(daemon, project):
    """Run the project's last action again, as after a crash of its worker."""
    ((action,),) = daemon.execute_sql(f"SELECT max(id) FROM actions WHERE scope = '{project}'")
    daemon.execute_sql(f"UPDATE actions SET state = 'pending' WHERE id = {action}")
    daemon.client.act("GET", f"/actions/{action}")


def test_a_fork_copies_the_public_builds_with_a_new_key_and_new_ids(daemon, project, tmp_path):
    for content in "AB":
        source = Path(daemon.build(render_spec("dup", content=content), project)["repo_dir"])
    daemon.build(render_spec("devonly"), project, devel=True)
    daemon.build(render_spec("broken", build="exit 1"), project)
    before, name = take_snapshot(source.parent), f"{project}-fork"

    assert "Copied 4 RPMs" in daemon.run_cli("project", "fork", project, name).stdout
    shutil.rmtree(daemon.state / "results" / name / CHROOT / "repodata")
    repeat_last_action(daemon, name)
    assert take_snapshot(source.parent) == before
    older, newer = list_builds(daemon, name)
    assert (newer["package"], newer["version"], newer["state"]) == ("dup", "1-1", "succeeded")
    (task,) = newer["tasks"]
    copy = Path(task["repo_dir"])
    assert len(task["packages"]) == 2
    assert sorted(path.parent.name for path in copy.glob(f"*/{MARKER}")) == [
        f"{build['id']:08}-dup" for build in (older, newer)
    ]
    assert not is_signed(source.parent / "pubkey.gpg", *copy.glob("*/*.rpm"))
    assert (install_packages(task["repo_file"], tmp_path, "dup") / "opt/dup/content").read_text() == "B\n"
    assert "Marking build as starting" in daemon.run_cli("logs", newer["id"]).stdout

    assert daemon.wait(later := daemon.submit(render_spec("later"), name))["state"] == "succeeded"
    assert later > newer["id"]
    daemon.client.delete(newer["id"])
    assert list_published_directories(copy) == [f"{older['id']:08}-dup", f"{later:08}-later"]


def test_a_fork_into_an_existing_project_reserves_its_build_ids(daemon, project):
    existing_id = daemon.submit(render_spec(), project)
    repo_dir = Path(daemon.wait(existing_id)["repo_dir"])
    publish_builds(
        daemon.state / "results" / f"{project}-old" / CHROOT,
        f"{existing_id:08}-hello",
        f"{existing_id + 2:08}-other",
    )
    daemon.run_cli("project", "fork", f"{project}-old", project)
    daemon.assert_published_once(daemon.submit(render_spec("other", version="2"), project))
    assert len({build["id"] for build in list_builds(daemon, project)}) == len(list(repo_dir.glob("0*"))) == 4


def test_deleting_a_project_keeps_projects_with_the_same_prefix(daemon, tmp_path):
    results = daemon.state / "results/o"
    for similar_name in ("snap-big", "snap-big:pr:1", "snap.1", "Snap"):
        publish_builds(results / similar_name / CHROOT, "00000001-hello")
    kept = daemon.submit(render_spec(), "o/snap-big")
    daemon.build(render_spec(), "o/snap:pr:1")
    daemon.wait(kept)
    key, running = (
        daemon.run_cli("key", "export", "-p", "o/snap").stdout,
        daemon.submit(render_spec(build=GATED), "o/snap"),
    )
    daemon.wait_for_gate(running)
    before = {
        name: content
        for name, content in take_snapshot(results).items()
        if name.split("/")[0] not in ("snap", "snap:pr:1")
    }

    daemon.run_cli("project", "delete", "o/snap")
    assert take_snapshot(results) == before
    assert list_builds(daemon, "o/snap") == list_builds(daemon, "o/snap:pr:1") == []
    assert "no project o/snap" in daemon.run_cli("project", "delete", "o/snap", status=2).stderr
    assert [each["name"] for each in daemon.run_json("project", "list") if each["name"].startswith("o/")] == [
        "o/Snap",
        "o/snap-big",
        "o/snap.1",
    ]
    assert daemon.get_task(kept)["state"] == "succeeded"
    again = daemon.build(render_spec("again"), "o/snap")
    assert len(list_locations(again["repo_dir"])) == 2
    assert (results / "snap/pubkey.gpg").read_text() == key


def test_a_branch_shares_the_rpms_and_belongs_to_the_same_builds(daemon, project, tmp_path):
    first, second = (daemon.submit(render_spec(name), project) for name in ("first", "second"))
    daemon.wait(first)
    original = Path(daemon.wait(second)["result_dir"])
    new = original.parents[1] / NEXT_CHROOT
    daemon.run_cli("project", "branch", project, CHROOT, NEXT_CHROOT)
    write_repodata(new, [])  # as after a crash between the rename and the listing
    repeat_last_action(daemon, project)
    assert list_locations(new) == list_locations(original.parent)
    assert all(rpm.samefile(new / original.name / rpm.name) for rpm in original.glob("*.rpm"))
    info = (original / "build.info").read_text()
    assert (new / original.name / "build.info").read_text() == f"{info}\nfrom_chroot={CHROOT}"
    assert [task["chroot"] for task in daemon.client.build(second)["tasks"]] == [CHROOT, NEXT_CHROOT]

    daemon.client.delete(second)
    assert (
        list_published_directories(new)
        == list_published_directories(original.parent)
        == [f"{first:08}-first"]
    )
    daemon.run_cli("project", "delete", project, "-r", CHROOT)
    assert not original.parent.exists()
    assert [task["chroot"] for task in daemon.client.build(first)["tasks"]] == [NEXT_CHROOT]
    install_packages(find_repo_file(new), tmp_path, "first")


def test_package_groups_are_published_immediately_and_malformed_ones_change_nothing(
    daemon, project, tmp_path
):
    repo_dir = Path(daemon.build(render_spec(), project)["repo_dir"])
    daemon.build(render_spec("devonly"), project, devel=True)
    before, comps = list_locations(repo_dir), tmp_path / "comps.xml"
    command = ["project", "comps", project, "-r", CHROOT]
    comps.write_bytes(COMPS)
    daemon.run_cli(*command, "--file", comps)
    assert "group" in list_record_types(repo_dir) & list_record_types(repo_dir / "devel")
    assert list_locations(repo_dir) == before

    comps.write_bytes(COMPS[:-3])
    assert (
        "rpmsmith: comps.xml is not well-formed" in daemon.run_cli(*command, "--file", comps, status=1).stderr
    )
    comps.write_bytes(b" " * 9 * 2**20)
    daemon.run_cli(*command, "--file", comps, status=2)
    assert (repo_dir / "comps.xml").read_bytes() == COMPS
    daemon.run_cli(*command, "--remove")
    assert "group" not in list_record_types(repo_dir)


@pytest.mark.parametrize(
    ("method", "path", "body", "query"),
    [
        ("DELETE", "", None, {"chroot": ""}),
        ("DELETE", "", None, {"chroot": ".."}),
        ("DELETE", "", None, {"chroot": "pubkey.gpg"}),
        ("DELETE", ":pr:1", None, {}),
        ("POST", "/fork", {"destination": "a/.."}, {}),
        ("POST", "/fork", {"destination": "refusals/all"}, {}),
        ("POST", "/branch", {"source": CHROOT, "destination": "../x-1-y"}, {}),
        ("POST", "/branch", {"source": CHROOT, "destination": CHROOT}, {}),
        ("POST", "/branch", {"source": NEXT_CHROOT, "destination": CHROOT}, {}),
        ("POST", "/regenerate", {"chroot": NEXT_CHROOT}, {}),
        ("POST", "/prune", {}, {}),
        ("POST", "/prune", {"days": -1}, {}),
    ],
)
def test_bad_requests_are_rejected_before_an_action_is_enqueued(daemon, method, path, body, query):
    (daemon.state / "results/refusals/all" / CHROOT).mkdir(parents=True, exist_ok=True)
    with pytest.raises(BadRequest):
        daemon.client.call(method, f"/projects/refusals/all{path}", body, **query)
    assert not daemon.execute_sql("SELECT * FROM actions WHERE scope = 'refusals/all'")


def test_tokens_and_paging_on_postgresql(create_daemon):
    address = f"127.0.0.1:{find_free_port()}"
    with PostgreSQL() as database:
        daemon = create_daemon(listen=address, database_url=database.url).start()
        results = daemon.state / "results"
        publish_builds(results / "ann/tools" / CHROOT, "00000001-hello")
        for directory in (
            "ann/tools:pr:1",
            "ann/tools-2",
            "ann-b/a",
            "@group/a:pr:1",
            ".hidden/a",
            "ann/not a name",
            f"ann/{'語' * 80}",  # too many bytes
        ):
            (results / directory).mkdir(parents=True)
        (results / "ann/link").symlink_to("tools")
        bob = Client(f"http://{address}", daemon.client.create_token("bob", ["bob"])["secret"])

        writes = [
            ("DELETE", "", None),
            ("DELETE", f"/chroots/{CHROOT}/comps", None),
            ("POST", "/resign", None),
        ]
        writes += [("POST", "/regenerate", {}), ("POST", "/prune", {"days": 0})]
        writes += [("POST", "/fork", {"destination": "ann/copy"}), ("PUT", f"/chroots/{CHROOT}/comps", {})]
        writes += [("POST", "/branch", {"source": CHROOT, "destination": NEXT_CHROOT})]
        for method, path, body in writes:
            for client, error_type in ((bob, Forbidden), (Client(f"http://{address}"), Unauthorized)):
                with pytest.raises(error_type):
                    client.call(method, f"/projects/ann/tools{path}", body)
        bob.act("POST", "/projects/ann/tools/fork", {"destination": "bob/tools"})
        bob.act("POST", "/projects/bob/tools/branch", {"source": CHROOT, "destination": NEXT_CHROOT})

        first = bob.call("GET", "/projects", limit=2)
        rest = bob.call("GET", "/projects", limit=3, after=first["next_after"])
        projects = {each["name"]: each for each in first["projects"] + rest["projects"]}
        assert list(projects) == ["@group/a", "ann/tools", "ann/tools-2", "ann-b/a", "bob/tools"]
        assert rest["next_after"] is None
        assert projects["ann/tools"]["side_folders"] == ["tools:pr:1"]
        assert (projects["bob/tools"]["builds"], projects["bob/tools"]["chroots"]) == (
            1,
            sorted([CHROOT, NEXT_CHROOT]),
        )

        (build,) = list_builds(daemon, "bob/tools")
        bob.act("DELETE", "/projects/bob/tools")
        with pytest.raises(NotFound):
            bob.build(build["id"])
        daemon.stop()
