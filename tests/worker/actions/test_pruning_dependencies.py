"""Pruning never breaks what stays listed, and counts age from publishing."""

from pathlib import Path

import pytest

from tests.support.chroots import TEST_CHROOT, configure_chroot
from tests.support.clients import install_packages
from tests.support.daemon import CHROOT
from tests.support.ready_rpms import add_rpms, create_rpm
from tests.support.results_trees import MARKER, build_rpms, set_age
from tests.support.specs import render_spec


def prune_project(daemon, project, days=0, dry_run=False):
    """Return the names of the removed RPMs."""
    action = daemon.client.act("POST", f"/projects/{project}/prune", {"days": days, "dry_run": dry_run})
    return sorted(Path(path).name for path in action["result"]["removed"])


def test_age_counts_from_publishing_and_a_needed_version_stays_with_its_source(daemon, project, tmp_path):
    tasks = []
    for version in "12":  # their headers have the time of a reproducible build
        (directory := tmp_path / version).mkdir()
        for name, content in build_rpms("hello", version, days_old=30).items():
            (directory / name).write_bytes(content)
            set_age(directory / name, 30)
        tasks += add_rpms(daemon, project, directory)["tasks"]
    assert prune_project(daemon, project, days=14) == []
    for task in tasks:
        set_age(Path(task["result_dir"], MARKER), 15)
    assert prune_project(daemon, project, 14, dry_run=True) == ["hello-1-1.noarch.rpm", "hello-1-1.src.rpm"]
    add_rpms(daemon, project, create_rpm(tmp_path, "app", requires=["hello = 1-1"]))
    assert prune_project(daemon, project, days=14) == []


@pytest.mark.slow
def test_a_dropped_subpackage_keeps_its_version_installable(daemon, project, tmp_path):
    extra = "%package extra\nSummary: Extra\nRequires: tool = 1-1\n%description extra\nExtra.\n%files extra\n"
    for version in "123":
        task = daemon.build(render_spec("tool", version=version, extra=extra * (version == "1")), project)
    assert prune_project(daemon, project) == ["tool-2-1.noarch.rpm", "tool-2-1.src.rpm"]
    assert (install_packages(task["repo_file"], tmp_path, "tool-extra") / "opt/tool").exists()


@pytest.mark.slow
def test_devel_and_side_repositories_keep_what_they_need_also_during_a_key_change(daemon, project, tmp_path):
    add_rpms(daemon, project, *(create_rpm(tmp_path, "lib", version) for version in "12345"))
    add_rpms(daemon, project, create_rpm(tmp_path, "next", requires=["lib = 1-1"]), devel=True)
    side_rpms = [create_rpm(tmp_path, "lib", version) for version in ("3.5", "6")]
    side_rpms.append(create_rpm(tmp_path, "app", requires=["lib >= 3", "lib < 4"]))
    add_rpms(daemon, f"{project}:pr:1", *side_rpms)
    daemon.run_cli("key", "rotate", "-p", project)
    assert list((daemon.state / "results" / project / CHROOT).glob("*/rpmsmith-resigned-*"))
    assert prune_project(daemon, project) == [f"lib-{version}-1.noarch.rpm" for version in "234"]
    for directory, devel in ((project, False), (project, True), (f"{project}:pr:1", False)):
        assert daemon.client.check_project(directory, devel=devel)["chroots"][0]["uninstallable"] == []


@pytest.mark.slow
def test_the_chroots_packages_decide_whether_a_new_version_can_replace_an_old_one(create_daemon, tmp_path):
    daemon = create_daemon(chroots=[configure_chroot()]).start()
    rpms = [create_rpm(tmp_path, "app", requires=["good", "bad"])]
    for name, requirement in (("good", "make"), ("bad", "absent")):
        rpms += [create_rpm(tmp_path, name), create_rpm(tmp_path, name, "2", requires=[requirement])]
    add_rpms(daemon, "acme/tools", *rpms, chroots=[TEST_CHROOT])
    assert prune_project(daemon, "acme/tools") == ["good-1-1.noarch.rpm"]


@pytest.mark.slow
def test_a_source_that_was_added_alone_stays_as_long_as_its_binary(daemon, project, tmp_path):
    for name, content in build_rpms("hello", "1", days_old=30).items():
        (tmp_path / name).write_bytes(content)
        add_rpms(daemon, project, tmp_path / name)
    assert prune_project(daemon, project) == []
    add_rpms(daemon, project, create_rpm(tmp_path, "hello", "2"))
    assert prune_project(daemon, project) == ["hello-1-1.noarch.rpm"]
    assert "hello-1-1.src.rpm" in prune_project(daemon, project)
