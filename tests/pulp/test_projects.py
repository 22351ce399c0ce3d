"""A frontend's builds and actions, through the daemon."""

import gzip
import shutil

import pytest

from rpmsmith_backend.errors import Conflict
from tests.backend.copr.frontend import CHROOT, DELETE, RAWHIDE_TO_RELEASE, REMOVE_DIRS
from tests.backend.copr.test_actions import (
    NEXT_CHROOT,
    add_action,
    assert_succeeds,
    assert_succeeds_twice,
    wait_for_failure,
)
from tests.pulp.copr_backend import CoprBackend
from tests.pulp.frontend_requests import (
    REGENERATED,
    TOGGLED,
    add_comps_action,
    add_createrepo_action,
    add_deletion_action,
    add_fork_action,
    publish_build,
    submit_build,
)
from tests.pulp.harness import BUILD_IDS
from tests.pulp.served import fetch_metadata, install_served, list_served
from tests.support.results_trees import COMPS, create_result_dir, publish_builds
from tests.support.specs import render_spec


def list_redirects(copr):
    return (copr.dir / "pulp-redirect.txt").read_text().splitlines()


def list_names(pulp, project):
    return {
        kind: sorted(each["name"] for each in pulp.list_objects(f"{kind}/rpm/rpm/", name__startswith=project))
        for kind in ("repositories", "distributions")
    }


def test_a_build_is_installable_and_only_its_logs_stay_on_disk(copr, pulp, project, tmp_path):
    name, project_dir = f"{project}/{CHROOT}", copr.results / project
    assert_succeeds_twice(add_createrepo_action(copr, project))
    assert list_served(pulp, name) == []
    assert list_redirects(copr).count(project) == 1
    result_dir = project_dir / CHROOT / publish_build(copr, project, "Hello+x", "1.0~rc1^2")
    root = install_served(pulp, name, project_dir / "pubkey.gpg", tmp_path, "Hello+x")
    assert (root / "opt/Hello+x/content").read_text() == "hello\n"
    assert (result_dir / "results.json").exists()
    assert not [*project_dir.rglob("*.rpm"), *project_dir.rglob("repodata")]
    logs = [gzip.decompress(path.read_bytes()).decode() for path in result_dir.glob("*.log.gz")]
    assert len(logs) == 2
    assert pulp.password not in "".join([*logs, copr.read_daemon_log(), *copr.frontend.requests])
    assert "is stored in Pulp" in copr.run_cli("repo", project_dir / CHROOT, status=2).stderr
    with pytest.raises(Conflict, match="is stored in Pulp"):
        list(copr.client.list_packages(project))


def test_a_failed_build_lists_nothing(copr, pulp, project):
    task = copr.wait_for_end(submit_build(copr, project, afterwards="truncate -s -9 *.noarch.rpm").job)
    assert task["reason"]["code"] == "bad_package"
    assert list_served(pulp, f"{project}/{CHROOT}") == []


def test_devel_builds_are_held_back_through_deletions_and_comps(copr, pulp, project):
    def list_both():
        return [list_served(pulp, f"{project}/{CHROOT}{suffix}") for suffix in ("", "-devel")]

    first, second = publish_build(copr, project, "first"), publish_build(copr, project, "second")
    assert_succeeds_twice(add_createrepo_action(copr, project, devel=True, reason=TOGGLED))
    publish_build(copr, project, "held", devel=True)
    assert_succeeds(add_createrepo_action(copr, project, devel=True))
    assert list_both() == [["first-1", "second-1"], ["first-1", "held-1", "second-1"]]
    assert_succeeds_twice(add_deletion_action(copr, project, first))
    assert_succeeds_twice(add_comps_action(copr, project, COMPS))
    assert list_both() == [["second-1"], ["held-1", "second-1"]]
    for suffix in ("", "-devel"):
        assert "Nářadí" in fetch_metadata(pulp, f"{project}/{CHROOT}{suffix}", "group").decode()
    assert_succeeds(add_deletion_action(copr, project, second))
    assert_succeeds_twice(add_comps_action(copr, project, b""))
    assert list_both() == [[], ["held-1"]]
    assert not fetch_metadata(pulp, f"{project}/{CHROOT}", "group")

    assert_succeeds_twice(add_createrepo_action(copr, project, reason=REGENERATED))
    publish_build(copr, project, "later", devel=True)
    assert list_both() == [["held-1"], ["held-1", "later-1"]]
    assert list_names(pulp, project)["repositories"] == [f"{project}/{CHROOT}"]
    assert_succeeds_twice(add_createrepo_action(copr, project, reason=TOGGLED))
    publish_build(copr, project, "stale", devel=True)  # its record predates the end of devel mode
    assert list_both() == [["held-1", "later-1", "stale-1"]] * 2


def test_comps_that_pulp_cannot_parse_fail_at_once(copr, project):
    comps = b"<comps><group><id>a</id><display_order>first</display_order></group></comps>"
    assert "refused to parse comps.xml" in wait_for_failure(add_comps_action(copr, project, comps))


def test_a_fork_has_its_own_key_and_the_held_back_builds(copr, pulp, project, tmp_path):
    names = publish_build(copr, project, "Upper"), publish_build(copr, project, "held", devel=True)
    publish_build(copr, project, "unnamed", devel=True)
    shutil.rmtree(copr.results / project / CHROOT / names[0])  # as copr-backend's pruning does
    action, copies = add_fork_action(copr, project, *names, "00000009-absent")
    assert_succeeds_twice(action)
    name, fork_dir = f"{project}-fork/{CHROOT}", copr.results / f"{project}-fork"
    assert list_served(pulp, name) == ["Upper-1", "held-1"]
    assert (fork_dir / "pubkey.gpg").read_text() != (copr.results / project / "pubkey.gpg").read_text()
    install_served(pulp, name, fork_dir / "pubkey.gpg", tmp_path, "Upper", "held")
    assert (fork_dir / CHROOT / copies[1] / "backend.log.gz").exists()
    assert not list(fork_dir.rglob("*.rpm"))
    assert list_names(pulp, f"{project}-fork") == {"repositories": [name], "distributions": [name]}
    assert f"{project}-fork" in list_redirects(copr)
    assert_succeeds(add_deletion_action(copr, f"{project}-fork", copies[0]))
    assert list_served(pulp, name) == ["held-1"]
    assert list_served(pulp, f"{project}/{CHROOT}") == ["Upper-1"]


def test_a_branched_build_can_be_forked_and_deleted_separately(copr, pulp, project):
    name = publish_build(copr, project)
    publish_build(copr, project, "unnamed")
    data = {"rawhide_chroot": CHROOT, "dest_chroot": NEXT_CHROOT, "builds": [name], "storage": 1}
    assert_succeeds_twice(add_action(copr, RAWHIDE_TO_RELEASE, "None", project, **data))
    assert list_served(pulp, f"{project}/{NEXT_CHROOT}") == ["hello-1"]
    assert_succeeds(add_deletion_action(copr, project, name))
    assert list_served(pulp, f"{project}/{CHROOT}") == ["unnamed-1"]
    assert_succeeds(add_fork_action(copr, project, name, chroot=NEXT_CHROOT)[0])
    assert list_served(pulp, f"{project}-fork/{NEXT_CHROOT}") == ["hello-1"]


def test_deletions_leave_nothing_and_spare_similar_names(copr, pulp, project):
    dirname, side = project.partition("/")[2], f"{project}:pr:7"
    in_side = publish_build(copr, side)
    publish_build(copr, f"{project}2")
    held = publish_build(copr, project)
    assert_succeeds(add_createrepo_action(copr, project, devel=True, chroots=[CHROOT, NEXT_CHROOT]))
    assert_succeeds(add_deletion_action(copr, project, held))  # creates the second repository
    assert_succeeds_twice(add_deletion_action(copr, side, in_side))
    assert list_served(pulp, f"{side}/{CHROOT}") == []
    assert not (copr.results / side / CHROOT / in_side).exists()

    copr.frontend.projects[project] = {"storage": "pulp"}  # the action names no storage
    copr.execute_sql(f"UPDATE projects SET storage = 'disk' WHERE name = '{dirname}'")
    assert_succeeds_twice(add_action(copr, REMOVE_DIRS, "copr", data=[side]))
    assert_succeeds_twice(add_action(copr, DELETE, "chroot", project, chrootname=CHROOT, storage=1))
    remaining = [f"{project}/{NEXT_CHROOT}", f"{project}2/{CHROOT}"]
    assert list_names(pulp, project)["repositories"] == remaining
    assert project in list_redirects(copr)
    assert_succeeds_twice(add_action(copr, DELETE, "copr", project, project_dirnames=[dirname], storage=1))
    assert list_names(pulp, project) == {"repositories": remaining[1:], "distributions": remaining[1:]}
    assert not (copr.results / project).exists()
    assert {"other/project", f"{project}2", project} - set(list_redirects(copr)) == {project}
    rows = copr.execute_sql(
        f"SELECT DISTINCT repository FROM pulp_packages WHERE repository LIKE '{project}%'"
    )
    assert rows == [(remaining[1],)]


def test_a_key_rotation_signs_both_distributions_and_releases_nothing(copr, pulp, project, tmp_path):
    copr.frontend.projects[project] = {"storage": "pulp"}
    publish_build(copr, project, "public")
    publish_build(copr, project, "held", devel=True)
    rebuilt = publish_build(copr, project, spec=render_spec("public", content="rebuilt"), devel=True)
    pubkey, name = copr.results / project / "pubkey.gpg", f"{project}/{CHROOT}"
    old_key = pubkey.read_text()
    copr.run_cli("key", "rotate", "-p", project)
    assert old_key not in pubkey.read_text()
    assert list_served(pulp, name) == ["public-1"]
    public = install_served(pulp, name, pubkey, tmp_path / "public", "public")
    devel = install_served(pulp, f"{name}-devel", pubkey, tmp_path / "devel", "public", "held")
    assert [(root / "opt/public/content").read_text() for root in (public, devel)] == ["hello\n", "rebuilt\n"]
    assert_succeeds(add_deletion_action(copr, project, rebuilt))
    install_served(pulp, f"{name}-devel", pubkey, tmp_path / "restored", "public")


def test_repositories_pass_from_copr_backend_and_back(copr, pulp, project):
    def add_copr_build(package):
        directory = f"{(build_id := next(BUILD_IDS)):08}-{package}"
        backend.add_build(
            name, build_id, [chroot_dir / href for href in create_result_dir(chroot_dir, directory)]
        )
        return directory

    backend, name = CoprBackend(pulp), f"{project}/{CHROOT}"
    # copr-change-storage leaves the files and the repodata on disk.
    chroot_dir = publish_builds(copr.results / name, f"{next(BUILD_IDS):08}-migrated")
    backend.create_repository(name)
    deleted, forked = add_copr_build("deleted"), add_copr_build("forked")
    own = publish_build(copr, project, "own")
    assert not (chroot_dir / "repodata").exists()
    backend.enable_devel_mode(name)
    add_copr_build("held")
    assert_succeeds(add_deletion_action(copr, project, deleted))
    assert_succeeds(add_fork_action(copr, project, forked)[0])
    assert list_served(pulp, name) == ["forked-1", "own-1"]
    assert list_served(pulp, f"{project}-fork/{CHROOT}") == ["forked-1"]

    backend.delete_build(name, int(own.partition("-")[0]))
    add_copr_build("back")
    backend.release(name)
    assert list_served(pulp, name) == ["back-1", "forked-1", "held-1"]
    backend.add_build(f"{project}-fork/{CHROOT}", next(BUILD_IDS), chroot_dir.glob("*-back/*.rpm"))
    assert list_served(pulp, f"{project}-fork/{CHROOT}") == ["back-1", "forked-1"]
