"""The frontend's actions, on trees as copr-backend writes them."""

import threading

import pytest

from rpmsmith_backend.copr.action_poller import MAX_QUEUED_ACTIONS
from rpmsmith_backend.errors import Conflict, Forbidden, RpmsmithError
from rpmsmith_cli.client import Client
from tests.backend.copr.builder import POOL
from tests.backend.copr.frontend import (
    CHROOT,
    CREATEREPO,
    DELETE,
    FORK,
    GEN_GPG_KEY,
    RAWHIDE_TO_RELEASE,
    REMOVE_DIRS,
    SOURCE,
    UPDATE_COMPS,
)
from tests.support.clients import install_packages, is_signed, list_locations, run_dnf
from tests.support.polling import wait_until
from tests.support.results_trees import (
    COMPS,
    MARKER,
    create_result_dir,
    find_repo_file,
    list_published_directories,
    list_record_types,
    publish_builds,
    set_age,
    take_snapshot,
    write_repodata,
)
from tests.support.specs import GATED, render_spec

NEXT_CHROOT = "fedora-44-x86_64"


def add_action(copr, kind, object_type, project=None, fields=None, **data):
    """`data` is the payload, and `fields` are other fields of the action."""
    names = dict(zip(("ownername", "projectname"), project.split("/"), strict=True)) if project else {}
    return copr.frontend.add_action(
        kind, object_type, data.get("data", {**names, "storage": 0, **data}), **fields or {}
    )


def add_fork_action(copr, source, destination, builds, **data):
    return add_action(
        copr, FORK, "copr", None, {"old_value": source, "new_value": destination}, builds_map=builds, **data
    )


def add_createrepo_action(copr, project, **data):
    data = {"project_dirnames": [project.partition("/")[2]], "chroots": [CHROOT], **data}
    return add_action(copr, CREATEREPO, "repository", project, **data)


def assert_succeeds(action):
    assert wait_until(lambda: action["result"]) == 1, action["message"]


def assert_succeeds_twice(action):
    """Run the action again, as if the frontend had not received the first result."""
    assert_succeeds(action)
    action["result"] = 0
    assert_succeeds(action)


def wait_for_failure(action):
    assert wait_until(lambda: action["result"]) == 2
    return action["message"]


def test_a_new_project_gets_a_key_and_signed_empty_repositories(copr, project, tmp_path):
    name = project.partition("/")[2]
    assert_succeeds_twice(add_action(copr, GEN_GPG_KEY, "copr", project))
    for devel in (False, True):
        assert_succeeds_twice(
            add_createrepo_action(
                copr,
                project,
                project_dirnames=[name, f"{name}:pr:7"],
                chroots=[CHROOT, NEXT_CHROOT],
                devel=devel,
            )
        )
    key = copr.run_cli("key", "export", "-p", project).stdout
    assert (copr.results / f"{project}:pr:7/pubkey.gpg").read_text() == key
    assert len(list(copr.results.glob(f"{project}*/**/repodata/repomd.xml.asc"))) == 8
    assert (
        run_dnf(find_repo_file(copr.results / project / NEXT_CHROOT), tmp_path, "makecache").returncode == 0
    )
    wait_until(lambda: not copr.execute_sql("SELECT * FROM actions WHERE frontend_id AND NOT is_reported"))


def test_regenerating_publishes_devel_builds_but_no_failed_build(copr, project):
    chroot_dir = publish_builds(copr.results / project / CHROOT, "00000001-hello")
    write_repodata(chroot_dir, create_result_dir(chroot_dir, "00000002-devonly"), devel=True)
    create_result_dir(chroot_dir, "00000003-failed")
    copr.frontend.files["/comps/"] = COMPS
    assert_succeeds_twice(
        add_action(
            copr, UPDATE_COMPS, "copr_chroot", project, chroot=CHROOT, comps_present=True, url_path="/comps/"
        )
    )
    assert "group" in list_record_types(chroot_dir)
    assert list_published_directories(chroot_dir) == ["00000001-hello"]

    assert_succeeds(add_createrepo_action(copr, project))
    assert list_published_directories(chroot_dir) == ["00000001-hello", "00000002-devonly"]
    assert_succeeds_twice(
        add_action(copr, UPDATE_COMPS, "copr_chroot", project, chroot=CHROOT, comps_present=False)
    )
    assert "group" not in list_record_types(chroot_dir)


def test_a_fork_copies_only_what_was_published(copr, project, tmp_path):
    source, destination = copr.results / project, copr.results / f"{project}-fork"
    chroot_dir = source / CHROOT
    hrefs = create_result_dir(chroot_dir, "00000001-hello")
    hrefs += [f"00000001-hello/{href}" for href in create_result_dir(chroot_dir / "00000001-hello", "9-deep")]
    write_repodata(chroot_dir, hrefs + create_result_dir(chroot_dir, "00000004-unnamed"))
    write_repodata(chroot_dir, create_result_dir(chroot_dir, "00000002-devonly"), devel=True)
    create_result_dir(chroot_dir, "00000003-failed")
    (tmp_path / "secret").write_text("not for the fork")
    (chroot_dir / "00000001-hello/link.log").symlink_to(tmp_path / "secret")
    create_result_dir(source / SOURCE, "1-hello")
    (source / SOURCE / "1-hello").rename(source / SOURCE / "00000001")
    rpms = {rpm: rpm.read_bytes() for rpm in source.rglob("*.rpm")}
    names = {
        f"0000000{n}-{name}": f"0000001{n}-{name}"
        for n, name in enumerate(("deleted", "hello", "devonly", "failed"))
    }

    assert_succeeds_twice(
        add_fork_action(
            copr,
            project,
            f"{project}-fork",
            {CHROOT: names, NEXT_CHROOT: {}, SOURCE: {"00000001": "00000011", "": ""}},
        )
    )
    copy = destination / CHROOT
    assert (
        list_published_directories(copy)
        == sorted(path.name for path in copy.glob("0*"))
        == ["00000011-hello", "00000012-devonly"]
    )
    assert sorted(path.name for path in (copy / "00000011-hello").iterdir() if not path.is_dir()) == [
        MARKER,
        "backend.log.gz",
        "build.info",
        "hello-1-1.noarch.rpm",
        "hello-1-1.src.rpm",
    ]
    assert len(copies := list(destination.rglob("*.rpm"))) == 6
    assert is_signed(destination / "pubkey.gpg", *copies)
    assert (destination / NEXT_CHROOT / "repodata/repomd.xml").exists()
    assert {rpm: rpm.read_bytes() for rpm in source.rglob("*.rpm")} == rpms
    assert_succeeds(add_createrepo_action(copr, f"{project}-fork"))
    install_packages(find_repo_file(copy), tmp_path / "root", "hello", "devonly")
    assert not list(copr.state.glob("staging/action-*"))


def test_a_fork_with_a_corrupt_rpm_publishes_nothing(copr, project):
    chroot_dir = publish_builds(copr.results / project / CHROOT, "00000001-hello", "00000002-devonly")
    damaged = chroot_dir / "00000002-devonly/devonly-1-1.noarch.rpm"
    damaged.write_bytes(damaged.read_bytes()[:-1] + b"?")
    names = {"00000001-hello": "00000011-hello", "00000002-devonly": "00000012-devonly"}
    assert damaged.name in wait_for_failure(
        add_fork_action(copr, project, f"{project}-fork", {CHROOT: names})
    )
    assert not list((copr.results / f"{project}-fork").rglob("*.rpm"))
    assert "no project" in wait_for_failure(add_fork_action(copr, f"{project}-absent", f"{project}-2", {}))


def test_branching_links_published_builds_and_keeps_existing_directories(copr, project):
    old = publish_builds(
        copr.results / project / CHROOT, "00000001-hello", "00000002-devonly", "00000004-unnamed"
    )
    new = old.with_name(NEXT_CHROOT)
    create_result_dir(old, "00000003-failed")
    create_result_dir(new, "00000002-devonly")  # failed in the new chroot
    failed_before = take_snapshot(new / "00000002-devonly")
    builds = ["00000001-hello", "00000002-devonly", "00000003-failed", "00000009-deleted", ""]
    data = {"rawhide_chroot": CHROOT, "dest_chroot": NEXT_CHROOT, "builds": builds}
    assert_succeeds_twice(
        add_action(copr, RAWHIDE_TO_RELEASE, "None", project, copr_dir=old.parent.name, **data)
    )
    assert_succeeds(add_createrepo_action(copr, project, chroots=[NEXT_CHROOT]))
    assert list_locations(new) == list_locations(old)[:2]
    assert all((new / href).samefile(old / href) for href in list_locations(new))
    assert (new / "00000001-hello/build.info").read_text() == f"build_id=1\nfrom_chroot={CHROOT}"
    assert (old / "00000001-hello/build.info").read_text() == "build_id=1"
    assert take_snapshot(new / "00000002-devonly") == failed_before


def test_deleted_builds_are_removed_from_both_repositories_the_disk_and_sql(copr, project):
    chroot_dir = publish_builds(copr.results / project / CHROOT, "00007001-hello", "00007001-hello-big")
    write_repodata(chroot_dir, list_locations(chroot_dir), devel=True)
    (chroot_dir / "build-7001.rsync.log").touch()
    (chroot_dir.with_name(SOURCE) / "00007001").mkdir(parents=True)
    directories = {
        CHROOT: ["00007001-hello", "", None],
        SOURCE: ["00007001"],
        NEXT_CHROOT: ["00007001-hello"],
    }
    name = chroot_dir.parent.name
    assert_succeeds_twice(
        add_action(
            copr, DELETE, "build", project, project_dirname=name, chroot_builddirs=directories, devel=True
        )
    )
    assert (
        list_published_directories(chroot_dir)
        == list_published_directories(chroot_dir / "devel")
        == ["00007001-hello-big"]
    )
    assert [path.name for path in chroot_dir.parent.glob("*/*7001*")] == ["00007001-hello-big"]

    done, running = (
        copr.frontend.submit(render_spec("done"), project),
        copr.frontend.submit(render_spec(build=GATED), project),
    )
    copr.wait_for_end(done.job)
    copr.wait_for_job_gate(running.job)
    directories = {name: {CHROOT: [build.job.result_dir for build in (done, running)]}}
    assert_succeeds(
        add_action(
            copr, DELETE, "builds", project, project_dirnames=directories, build_ids=[done.id, running.id]
        )
    )
    assert (
        list_published_directories(chroot_dir)
        == [path.name for path in chroot_dir.glob("0*")]
        == ["00007001-hello-big"]
    )
    assert copr.client.builds(project)["builds"] == []


@pytest.mark.slow
def test_directories_and_chroots_are_deleted_while_a_build_runs_in_another(copr):
    names = ["snap", "snap:pr:1", "snap:pr:10", "snap:custom:x", "snap-big", "snap-big:pr:1"]
    for name in names:
        publish_builds(copr.results / "o" / name / NEXT_CHROOT, "00000001-hello")
    copr.wait_for_job_gate((running := copr.frontend.submit(render_spec(build=GATED), "o/snap")).job)
    before = take_snapshot(copr.results / "o/snap-big")

    assert_succeeds_twice(
        add_action(copr, REMOVE_DIRS, "copr", data=["o/snap:pr:1", "o/snap-big:pr:1", "absent/x:pr:1"])
    )
    assert_succeeds(add_action(copr, REMOVE_DIRS, "copr", data=[]))
    assert_succeeds_twice(add_action(copr, DELETE, "chroot", "o/snap", chrootname=NEXT_CHROOT))
    remaining = sorted(path.parent.name for path in copr.results.glob(f"o/*/{NEXT_CHROOT}"))
    assert remaining == ["snap-big", "snap:custom:x", "snap:pr:10"]

    deletion = add_action(copr, DELETE, "copr", ownername="o", project_dirnames=[*names[:4], ""])
    wait_until(lambda: copr.execute_sql("SELECT * FROM actions WHERE scope = 'o/snap' AND exclusive"))
    copr.wait_for_polls()
    assert not deletion["result"]
    copr.open_gate()
    assert_succeeds_twice(deletion)
    assert [path.name for path in (copr.results / "o").iterdir()] == ["snap-big"]
    assert take_snapshot(copr.results / "o/snap-big") == before
    assert copr.find_task(running.job) is None


def test_a_projects_actions_keep_their_order_whatever_their_priority(copr, project):
    owner, name = project.split("/")
    with copr.frontend.lock:
        publish_builds(copr.results / project / CHROOT, "00000001-hello")
        forking = add_fork_action(
            copr, project, f"{project}-fork", {CHROOT: {"00000001-hello": "00000002-hello"}}, user=owner
        )
        add_action(copr, DELETE, "copr", None, {"priority": 60}, ownername=owner, project_dirnames=[name])
        recreating = add_createrepo_action(copr, project, fields={"priority": -99})
        copr.frontend.fail(f"action/{forking['id']}/", times=2)
    assert_succeeds(recreating)
    assert list_published_directories(copr.results / f"{project}-fork" / CHROOT) == ["00000002-hello"]
    assert [path.name for path in (copr.results / project / CHROOT).iterdir() if path.is_dir()] == [
        "repodata"
    ]


def test_path_traversal_in_any_name_is_rejected(copr):
    root = copr.results / "names"
    publish_builds(root / "victim" / CHROOT, "00000001-hello")
    publish_builds(root / "own" / CHROOT, "00000001-hello")
    before, rejected = take_snapshot(root), []
    for bad in ("..", ".", "../victim", f"../../victim/{CHROOT}", "/", "a\0b", "x" * 300, "\ud800"):
        deletion = {"project_dirname": "own", "chroot_builddirs": {CHROOT: ["00000001-hello"]}}
        branching = {"rawhide_chroot": CHROOT, "dest_chroot": NEXT_CHROOT, "builds": []}
        rejected += [
            add_action(copr, DELETE, "copr", ownername=bad, project_dirnames=["names"]),
            add_action(copr, DELETE, "copr", ownername="names", project_dirnames=["own", bad]),
            add_action(copr, DELETE, "chroot", "names/own", chrootname=bad),
            add_action(
                copr, DELETE, "build", "names/own", **deletion | {"chroot_builddirs": {CHROOT: [bad]}}
            ),
            add_action(
                copr, DELETE, "build", "names/own", **deletion | {"chroot_builddirs": {bad: [CHROOT]}}
            ),
            add_action(copr, RAWHIDE_TO_RELEASE, "None", "names/own", **branching | {"builds": [bad]}),
            add_action(copr, RAWHIDE_TO_RELEASE, "None", "names/own", **branching | {"dest_chroot": bad}),
            add_action(copr, UPDATE_COMPS, "copr_chroot", "names/own", chroot=bad, comps_present=False),
            add_action(copr, REMOVE_DIRS, "copr", data=[f"names/own:pr:1/{bad}"]),
            add_createrepo_action(copr, "names/own", project_dirnames=[bad]),
            add_fork_action(copr, "names/own", f"names/{bad}", {}),
            add_fork_action(copr, "names/own", "names/new", {CHROOT: {"00000001-hello": bad}}),
        ]
    rejected += [
        add_action(copr, DELETE, "copr", ownername="", project_dirnames=["names"]),
        add_action(copr, DELETE, "chroot", "names/own", chrootname=""),
        add_action(copr, DELETE, "build", "names/own", **deletion | {"project_dirname": "victim"}),
        add_action(
            copr, DELETE, "build", "names/own", **deletion | {"chroot_builddirs": {CHROOT: ["repodata"]}}
        ),
        add_action(copr, REMOVE_DIRS, "copr", data=["names/victim"]),
        add_action(
            copr, UPDATE_COMPS, "copr_chroot", "names/own", chroot=CHROOT, comps_present=True, url_path="x"
        ),
    ]
    assert all(map(wait_for_failure, rejected))
    assert take_snapshot(root) == before


def test_no_link_in_an_old_tree_is_followed(copr):
    root = copr.results / "links"
    victim = publish_builds(root / "victim" / CHROOT, "00000001-hello")
    assert_succeeds(add_createrepo_action(copr, "links/victim"))
    own = publish_builds(root / "own" / CHROOT, "00000002-devonly")
    (own / "00000001-hello").symlink_to(victim / "00000001-hello")
    write_repodata(own, list_locations(own) + list_locations(victim))
    own.with_name(NEXT_CHROOT).symlink_to(victim)
    (root / "alias").symlink_to("victim")
    (copr.results / "links-alias").symlink_to("links")
    before = take_snapshot(victim.parent)

    directories = ["00000001-hello"]
    for rejected in (
        add_createrepo_action(copr, "links/own", chroots=[NEXT_CHROOT], devel=True),
        add_fork_action(copr, "links/own", "links/alias", {}),
        add_action(
            copr,
            DELETE,
            "build",
            "links/own",
            project_dirname="own",
            chroot_builddirs={NEXT_CHROOT: directories},
        ),
        add_action(copr, DELETE, "chroot", "links/alias", chrootname=CHROOT),
        add_action(copr, DELETE, "copr", ownername="links-alias", project_dirnames=["victim"]),
    ):
        assert "symbolic link" in wait_for_failure(rejected)
    assert_succeeds(
        add_fork_action(copr, "links/own", "links/fork", {CHROOT: {"00000001-hello": "00000003-hello"}})
    )
    assert list_locations(root / "fork" / CHROOT) == []
    assert_succeeds(
        add_action(
            copr, DELETE, "build", "links/own", project_dirname="own", chroot_builddirs={CHROOT: directories}
        )
    )
    assert_succeeds(add_action(copr, DELETE, "chroot", "links/own", chrootname=NEXT_CHROOT))
    assert_succeeds(add_action(copr, DELETE, "copr", ownername="links", project_dirnames=["alias"]))
    assert not [path for path in root.rglob("*") if path.is_symlink() and "repodata" not in path.parts]
    assert take_snapshot(victim.parent) == before


def test_an_invalid_action_fails_with_a_reason_and_blocks_no_other(copr, project):
    with copr.frontend.lock:
        unreadable = add_createrepo_action(copr, project)
        copr.frontend.fail(f"GET /backend/action/{unreadable['id']}/")
    comps = {"chroot": CHROOT, "comps_present": True, "url_path": "/absent/"}
    assert "unknown storage 2" in wait_for_failure(add_createrepo_action(copr, project, storage=2))
    assert "no [pulp] table" in wait_for_failure(add_createrepo_action(copr, project, storage=1))
    assert "500" in wait_for_failure(unreadable)
    assert "unknown action: type 9" in wait_for_failure(add_action(copr, 9, "module", project))
    assert "chrootname" in wait_for_failure(add_action(copr, DELETE, "chroot", project))
    assert "404" in wait_for_failure(add_action(copr, UPDATE_COMPS, "copr_chroot", project, **comps))
    assert not (copr.results / project).exists()


def test_a_result_is_sent_after_an_outage_without_a_second_run(copr, project):
    outage = copr.frontend.fail('"actions"', times=3)
    assert_succeeds(action := add_createrepo_action(copr, project))
    assert outage.triggered == 3
    assert copr.frontend.count(f"action/{action['id']}/") == 1


def test_a_result_that_the_frontend_rejects_blocks_no_other(copr, project):
    with copr.frontend.lock:
        rejected_result, other = (add_action(copr, 9, "module", project) for _ in range(2))
        copr.frontend.fail(f'"id": {rejected_result["id"]},')
    assert wait_for_failure(other)
    assert not rejected_result["result"]


@pytest.mark.slow
def test_native_and_frontend_projects_reject_each_others_actions(create_copr_daemon):
    copr = create_copr_daemon(
        pools=[POOL, {"name": "local"}], scheduling={"blocked_owners": ["spam"]}
    ).start()
    for _ in range(MAX_QUEUED_ACTIONS):
        add_createrepo_action(copr, "spam/more")
    assert copr.build(render_spec(), "ann/native")["state"] == "succeeded"
    publish_builds(copr.results / "ann/remote" / CHROOT, "00000001-hello")
    before = take_snapshot(copr.results)
    for action in (
        add_createrepo_action(copr, "ann/native"),
        add_fork_action(copr, "ann/remote", "ann/native", {}),
        add_fork_action(copr, "ann/native", "ann/remote", {}),
        add_action(copr, DELETE, "copr", ownername="ann", project_dirnames=["native"]),
    ):
        assert "ann/native is a native project" in wait_for_failure(action)
    for method, path, body in (
        ("DELETE", "remote", None),
        ("DELETE", f"remote/chroots/{CHROOT}/comps", None),
        ("POST", "remote/regenerate", {}),
        ("POST", "remote/branch", {"source": CHROOT, "destination": NEXT_CHROOT}),
        ("POST", "native/fork", {"destination": "ann/remote"}),
    ):
        with pytest.raises(Conflict, match="frontend"):
            copr.client.call(method, f"/projects/ann/{path}", body)
    ann = Client(
        copr.results_url.removesuffix("/results"), copr.client.create_token("ann", ["ann"])["secret"]
    )
    for path, body in (("prune", {"days": 0}), ("resign", None)):
        with pytest.raises(Forbidden, match="frontend"):
            ann.call("POST", f"/projects/ann/remote/{path}", body)
    assert take_snapshot(copr.results) == before
    assert [each["origin"] for each in copr.run_json("project", "list")] == ["native", "copr"]

    copr.run_cli("project", "fork", "ann/remote", "ann/copy")
    assert list_published_directories(copr.results / "ann/copy" / CHROOT) == ["1000000001-hello"]
    copr.run_cli("project", "delete", "ann/native")
    assert_succeeds(add_createrepo_action(copr, "ann/native"))


@pytest.mark.slow
def test_pruning_follows_the_frontends_settings(create_copr_daemon):
    copr = create_copr_daemon(prune={"days": 14}, signing={"grace_period": 0})
    frontend, retired, finished = copr.frontend, "fedora-40-x86_64", "fedora-30-x86_64"
    frontend.chroots[retired] = {"active": False, "final_prunerepo_done": False}
    frontend.chroots[finished] = {"active": False, "final_prunerepo_done": True}
    frontend.projects = {
        "@a/plain": {"storage": "backend"},
        "a/devel": {"devel_mode": True},
        "a/persistent": {"persistent": True},
        "a/manual": {"auto_prune": False},
        "a/pulp": {"storage": "pulp"},
    }
    directories = [f"{project}/{CHROOT}" for project in (*frontend.projects, "a/unknown", "@a/plain:pr:1")]
    for directory in (*directories, *(f"@a/plain/{chroot}" for chroot in (retired, finished, NEXT_CHROOT))):
        chroot_dir = copr.results / directory
        old = create_result_dir(chroot_dir, "00000001-hello", days_old=20)
        write_repodata(chroot_dir, old + create_result_dir(chroot_dir, "00000002-hello", "2", days_old=20))
    sources = copr.results / "a/persistent" / SOURCE
    for name, days in (("00000001", 20), ("00000002", 1)):
        (sources / name).mkdir(parents=True)
        set_age(sources / name, days)

    result = copr.start().run_cli("prune", "--dry-run")
    pruned = [f"@a/plain/{retired}", f"@a/plain/{CHROOT}", f"@a/plain:pr:1/{CHROOT}"]
    paths = [f"{directory}/{href}" for directory in pruned for href in old] + [
        f"a/persistent/{SOURCE}/00000001"
    ]
    assert result.stdout == "".join(f"Would remove {path}\n" for path in paths)
    assert "a/persistent keeps its packages: it is persistent" in result.stderr

    removed = copr.run_json("prune", "-p", "@a/plain", "--finalized", "--dry-run")["removed"]
    assert set(removed) - set(paths) == {f"@a/plain/{finished}/{href}" for href in old}

    before = {*copr.results.glob("*/*/*/0*/*.rpm"), *sources.iterdir()}
    copr.stop()
    copr.execute_sql("UPDATE facts SET value = '1' WHERE name = 'daily actions'")
    copr.start()
    wait_until(lambda: frontend.chroots[retired]["final_prunerepo_done"])
    assert {path for path in before if not path.exists()} == {copr.results / path for path in paths}
    assert all(
        list_published_directories(copr.results / directory) == ["00000002-hello"] for directory in pruned
    )


@pytest.mark.slow
def test_a_project_in_pulp_is_neither_pruned_nor_copied_from_the_results_tree(create_copr_daemon):
    copr = create_copr_daemon()
    copr.frontend.projects = {"a/pulp": {}}  # its settings name no storage
    (copr.results / "a/pulp" / CHROOT).mkdir(parents=True)
    copr.start()
    wait_until(lambda: copr.execute_sql("SELECT * FROM projects"))
    copr.execute_sql("UPDATE projects SET storage = 'pulp'")
    assert "is stored in Pulp" in copr.run_cli("project", "fork", "a/pulp", "a/copy", status=2).stderr
    assert "it is stored in Pulp" in copr.run_cli("prune", "-p", "a/pulp", "--days", "0").stderr


@pytest.mark.slow
@pytest.mark.parametrize("is_daily", [True, False])
def test_projects_are_pruned_in_parallel_after_an_outage(create_copr_daemon, is_daily):
    copr = create_copr_daemon(prune={"days": 14, "workers": 3}, workers={"action_slots": 4})
    frontend, retired, barrier = copr.frontend, "fedora-40-x86_64", threading.Barrier(3)
    frontend.chroots[retired] = {"active": False, "final_prunerepo_done": False}
    frontend.projects = {f"a/p{index}": {} for index in range(6)}
    sources = [copr.results / project / SOURCE / "00000001" for project in frontend.projects]
    for directory in sources:
        directory.mkdir(parents=True)
        set_age(directory, 20)
    frontend.before = lambda request: "api_3/project" in request and barrier.wait(60)
    copr.start()
    if is_daily:
        copr.stop()
        copr.execute_sql("UPDATE facts SET value = '1' WHERE name = 'daily actions'")
        outage = frontend.fail("", 503)
        copr.start()
        wait_until(lambda: any(action["waiting"] for action in copr.client.list_actions()))
        frontend.faults.remove(outage)
        wait_until(lambda: frontend.chroots[retired]["final_prunerepo_done"])
    else:
        assert len(copr.run_json("prune", "--jobs", 3)["removed"]) == 6
    assert not barrier.broken and not any(directory.exists() for directory in sources)


@pytest.mark.slow
def test_an_action_that_another_backend_ran_meanwhile_is_not_repeated(create_copr_daemon):
    copr = create_copr_daemon(workers={"slots": 0}).start()
    done, pending = (
        add_action(copr, DELETE, "copr", ownername="ann", project_dirnames=[name]) for name in "ab"
    )
    wait_until(lambda: len(copr.execute_sql("SELECT id FROM actions")) == 2)
    copr.stop()
    done["result"] = 1
    for name in "ab":
        publish_builds(copr.results / "ann" / name / CHROOT, "00000001-hello")
    (leftover := copr.state / "staging/action-0123/deleted").mkdir(parents=True)  # its run was killed
    copr.configure(workers={})
    copr.start()
    assert_succeeds(pending)
    assert [path.name for path in (copr.results / "ann").iterdir()] == ["a"]
    assert not leftover.parent.exists()


def test_a_fork_names_the_builds_that_it_skips(copr, project):
    publish_builds(copr.results / project / CHROOT, "00000001-hello")
    builds = {CHROOT: {"00000001-hello": "00000011-hello", "00000002-of-a-pull-request": "00000012-hello"}}
    assert_succeeds(action := add_fork_action(copr, project, f"{project}-fork", builds))
    assert action["message"].endswith(f"does not list: {CHROOT}/00000002-of-a-pull-request")
    assert action["message"].removeprefix("Skipped") in copr.read_daemon_log()


def test_an_operator_runs_a_failed_action_again(copr, project):
    chroot_dir = publish_builds(copr.results / project / CHROOT, "00000001-hello")
    copr.frontend.files["/broken-comps/"] = b"<comps"
    options = {"chroot": CHROOT, "comps_present": True, "url_path": "/broken-comps/"}
    wait_for_failure(action := add_action(copr, UPDATE_COMPS, "copr_chroot", project, **options))
    (row,) = (each for each in copr.client.list_actions() if each["frontend_id"] == action["id"])
    assert (row["state"], row["project"], row["error"]) == ("failed", project, action["message"])
    assert " set_comps " in copr.run_cli("action", "list").stdout

    copr.frontend.files["/broken-comps/"] = COMPS
    outage = copr.frontend.fail("", 503)
    refetch = copr.client.call("POST", f"/actions/{row['id']}/retry")
    wait_until(lambda: copr.client.call("GET", f"/actions/{refetch['id']}")["waiting"])
    copr.frontend.faults.remove(outage)
    wait_until(lambda: action["result"] == 1)
    assert "group" in list_record_types(chroot_dir)

    (rerun,) = copr.run_json("action", "retry", "--frontend", action["id"])
    wait_until(lambda: action["reports"] == 3)
    assert (rerun["kind"], rerun["state"]) == ("set_comps", "succeeded")
    with pytest.raises(Conflict, match="has not failed"):
        copr.client.retry_action(rerun["id"])
    with pytest.raises(RpmsmithError, match="has no action 999"):
        copr.client.retry_action(999, frontend=True)
