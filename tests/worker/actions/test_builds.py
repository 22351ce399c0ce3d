"""Adding and deleting builds, verified with dnf."""

from pathlib import Path

import pytest

from tests.support.clients import install_packages, list_locations, run_dnf
from tests.support.daemon import CHROOT
from tests.support.results_trees import take_snapshot
from tests.support.specs import GATED, render_spec


def test_the_newer_of_two_equal_builds_is_installed_until_it_is_deleted(daemon, project, tmp_path):
    first = daemon.build(render_spec("dup", content="A"), project)
    second = daemon.submit(render_spec("dup", content="B"), project)
    directory = Path(daemon.wait(second)["result_dir"])
    assert [href for href in list_locations(first["repo_dir"]) if "noarch" in href] == [
        f"{directory.name}/dup-1-1.noarch.rpm"
    ]
    assert (
        install_packages(first["repo_file"], tmp_path / "B", "dup") / "opt/dup/content"
    ).read_text() == "B\n"

    assert daemon.run_cli("delete", second).stdout == f"Build {second} is deleted\n"
    assert not directory.exists()
    assert (
        install_packages(first["repo_file"], tmp_path / "A", "dup") / "opt/dup/content"
    ).read_text() == "A\n"
    assert f"no build {second}" in daemon.run_cli("status", second, status=2).stderr
    assert f"no build {second}" in daemon.run_cli("delete", second, status=2).stderr


def test_every_listed_location_exists_after_a_deletion_and_after_a_manual_one(daemon, project, tmp_path):
    deleted = daemon.submit(render_spec("lib+extra-devel"), project)
    kept, devel_only = (
        daemon.build(render_spec("kept"), project),
        daemon.build(render_spec("devonly"), project, devel=True),
    )
    repo_dir = Path(daemon.wait(deleted)["repo_dir"])
    daemon.run_cli("delete", deleted)
    assert len(list_locations(repo_dir)) == 2

    Path(kept["result_dir"], "kept-1-1.src.rpm").unlink()
    Path(devel_only["result_dir"], "devonly-1-1.src.rpm").unlink()
    daemon.run_cli("project", "regenerate", project)
    assert [Path(href).name for href in list_locations(repo_dir)] == [
        "kept-1-1.noarch.rpm",
        "devonly-1-1.noarch.rpm",
    ]
    assert [Path(href).name for href in list_locations(repo_dir / "devel")] == ["devonly-1-1.noarch.rpm"]
    install_packages(kept["repo_file"], tmp_path, "kept", "devonly")


def test_dnf_accepts_a_repository_whose_last_build_was_deleted(daemon, project, tmp_path):
    task = daemon.wait(build := daemon.submit(render_spec(), project))
    daemon.run_cli("delete", build)
    assert list_locations(task["repo_dir"]) == []
    assert run_dnf(task["repo_file"], tmp_path, "makecache").returncode == 0


def test_a_running_build_is_canceled_first(daemon, project):
    build = daemon.submit(render_spec(build=GATED), project)
    daemon.wait_for_gate(build)
    directory = Path(daemon.get_task(build)["result_dir"])
    daemon.run_cli("delete", build)
    assert not directory.exists()
    assert daemon.list_topics(build)[-1] == "build.end"
    assert not daemon.execute_sql(f"SELECT * FROM tasks WHERE build_id = {build}")


def test_repo_accepts_the_options_of_copr_repo(daemon, project, tmp_path):
    one, two, three = (
        Path(daemon.build(render_spec(name), project)["result_dir"]) for name in ("one", "one-big", "three")
    )
    repo_dir, source = one.parent, f"{three.name}/three-1-1.src.rpm"
    common_options = ["--batched", "--do-stat", "--log-to-stdout", "--no-appstream-metadata"]
    daemon.run_cli("repo", *common_options, "--devel", repo_dir)
    daemon.run_cli(
        "repo", *common_options, repo_dir, "--delete", one.name, "--rpms-to-remove", source, "--add", "absent"
    )
    remaining = [
        f"{two.name}/one-big-1-1.noarch.rpm",
        f"{two.name}/one-big-1-1.src.rpm",
        source.replace("src", "noarch"),
    ]
    assert list_locations(repo_dir) == list_locations(repo_dir / "devel") == remaining
    assert sorted(str(path.relative_to(repo_dir)) for path in repo_dir.glob("*/*.rpm")) == remaining
    builds = daemon.client.builds(project)["builds"]
    package_counts = {each["package"]: len(daemon.get_task(each["id"])["packages"]) for each in builds}
    assert package_counts == {"one-big": 2, "three": 1}
    assert (three / "prune.log").read_text().startswith(f"{source} pruned on 20")
    install_packages(next(repo_dir.glob("*.repo")), tmp_path, "one-big", "three")

    (repo_dir / "link").symlink_to(tmp_path)
    rejected = [("--delete", name) for name in ("", ".", "..", "../x", "/tmp", "repodata", "link/repos")]
    for flag, name in [*rejected, ("--rpms-to-remove", two.name)]:
        assert repr(name) in daemon.run_cli("repo", repo_dir, flag, name, status=2).stderr
    assert list_locations(repo_dir) == remaining
    assert (tmp_path / "repos").is_dir()


@pytest.mark.parametrize("link", [CHROOT, f"{CHROOT}/repodata", f"{CHROOT}/devel", ""])
def test_a_build_fails_before_it_writes_through_a_symbolic_link(daemon, project, link):
    target_dir = Path(daemon.build(render_spec("target"), f"{project}-target", devel=True)["repo_dir"]).parent
    daemon.run_cli("project", "regenerate", f"{project}-target")
    link_path = daemon.state / "results" / project / link
    link_path.parent.mkdir(parents=True, exist_ok=True)
    link_path.symlink_to(target_dir / link)
    before = take_snapshot(target_dir)

    task = daemon.assert_nothing_published(daemon.submit(render_spec(), project), "publish_failed")
    assert task["reason"]["message"].startswith(f"{Path(project, link)} is a symbolic link")
    assert not Path(task["result_dir"]).exists()
    assert take_snapshot(target_dir) == before
