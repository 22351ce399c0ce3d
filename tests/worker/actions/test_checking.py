"""`project check`, and the same result for a build's own packages."""

import pytest

from rpmsmith_backend.errors import NotFound
from tests.support.chroots import TEST_CHROOT, configure_chroot
from tests.support.clients import read_log, run_dnf
from tests.support.daemon import CHROOT
from tests.support.distribution import create_repository
from tests.support.distribution_repository import PackageSpec
from tests.support.http_daemon import HttpDaemonHarness
from tests.support.ready_rpms import add_rpms, create_rpm, list_problems
from tests.support.specs import render_spec


def check_project(client, project, **options):
    (check,) = client.check_project(project, **options)["chroots"]
    assert check["current"] and not check["error"]
    return list_problems(check["uninstallable"])


def test_on_the_host_only_the_names_that_the_project_has_provided_are_missing(daemon, project, tmp_path):
    library = create_rpm(tmp_path, "lib", provides=["libc.so.6()(64bit)"], files=["/bin/sh"])
    library_id = add_rpms(daemon, project, library)["id"]
    requires = ["/bin/sh", "libc.so.6()(64bit)", "python3 >= 3"]
    add_rpms(
        daemon,
        project,
        create_rpm(tmp_path, "app", requires=[*requires, "lib"]),
        create_rpm(tmp_path, "data", requires=["/opt/lib/content"]),
        create_rpm(tmp_path, "tool", requires=requires),
    )
    assert check_project(daemon.client, project) == {}
    (task,) = add_rpms(daemon, project, create_rpm(tmp_path, "next", requires=["lib >= 2"]))["tasks"]
    problem = "nothing provides lib >= 2 needed by next-1-1.noarch"
    assert list_problems(task["uninstallable"]) == {"next": problem} and problem in read_log(task)
    daemon.client.delete(library_id)
    output = daemon.run_cli("project", "check", project, status=1).stdout
    assert f"{CHROOT}: 3 of 4 packages cannot be installed" in output and problem in output
    assert "provides lib needed by app" in output and "provides /opt/lib/content needed by data" in output
    assert "/bin/sh" not in output and "libc" not in output
    with pytest.raises(NotFound, match="has no chroot"):
        daemon.client.check_project(project, "other-1-x86_64")


@pytest.mark.slow
def test_devel_and_side_repositories_are_checked_with_the_main_one(daemon, project, tmp_path):
    add_rpms(daemon, project, create_rpm(tmp_path, "lib"))
    rpms = [
        create_rpm(tmp_path, name, requires=[f"lib = {n}-1"]) for n, name in enumerate(("good", "bad"), 1)
    ]
    for directory, devel in ((project, True), (f"{project}:pr:1", False)):
        (task,) = add_rpms(daemon, directory, *rpms, devel=devel)["tasks"]
        assert list(check_project(daemon.client, directory, devel=devel)) == ["bad"]
        assert list(list_problems(task["uninstallable"])) == ["bad"]
    assert daemon.run_json("project", "check", project)["chroots"][0]["packages"] == 1


@pytest.mark.slow
def test_a_defined_chroot_is_checked_as_dnf_resolves(tmp_path):
    extra, project = tmp_path / "extra", "acme/tools"
    create_repository(extra, [PackageSpec("assets", files={"/usr/share/assets/logo": ""})])
    chroot = configure_chroot()
    chroot["repos"].append(extra.as_uri())
    requirements = {
        "shell": ["/bin/sh", "zlib-devel"],
        "path": ["/usr/share/assets/logo"],
        "no-path": ["/usr/share/assets/icon"],
        "rich": ["(absent or make)"],
        "late": ["plugin"],
        "indirect": ["late"],
    }
    rpms = [create_rpm(tmp_path, name, requires=requires) for name, requires in requirements.items()]
    rpms.append(create_rpm(tmp_path, "conflict", requires=["gcc"], conflicts=["gcc"]))
    with HttpDaemonHarness(tmp_path / "daemon", chroots=[chroot]) as daemon:
        (task,) = add_rpms(daemon.start(), project, *rpms, chroots=[TEST_CHROOT])["tasks"]
        problems = check_project(daemon.client, project)
        assert problems == list_problems(task["uninstallable"])
        assert set(problems) == {"no-path", "late", "indirect", "conflict"}
        urls = (task["repo_url"], *chroot["repos"])
        (repo_file := tmp_path / "all.repo").write_text(
            "".join(f"[r{n}]\nbaseurl={url}\ngpgcheck=0\n" for n, url in enumerate(urls))
        )
        filelists_option = "--setopt=optional_metadata_types=filelists"  # not dnf5's default
        for name in (*requirements, "conflict"):
            result = run_dnf(repo_file, tmp_path / "root", filelists_option, "--assumeno", "install", name)
            assert ("Transaction Summary" not in result.stdout) == (name in problems), result

        built = daemon.build(render_spec(tags="Requires: absent"), project, chroots=[TEST_CHROOT])
        assert list_problems(built["uninstallable"]) == {
            "hello": "nothing provides absent needed by hello-1-1.noarch"
        }
        assert "nothing provides absent" in daemon.run_cli("status", 2).stdout
        assert b"nothing provides absent" in daemon.get("/builds/2").body

        # A reader causes a check only if the stored one is outdated, and its owner at any time.
        reader = daemon.create_client(None)
        assert set(check_project(reader, project)) == {*problems, "hello"}
        create_repository(extra, [PackageSpec("plugin")])
        stored = reader.check_project(project)
        assert (
            stored == reader.call("GET", f"/projects/{project}/check")
            and len(stored["chroots"][0]["uninstallable"]) == 5
        )
        assert set(check_project(daemon.client, project)) == {"no-path", "conflict", "hello"}

        # Without the chroot's metadata a build succeeds unchecked, and a check or a promotion fails.
        (extra / "repodata/repomd.xml").unlink()
        build = add_rpms(
            daemon, project, create_rpm(tmp_path, "other", requires=["make"]), chroots=[TEST_CHROOT]
        )
        assert build["tasks"][0]["uninstallable"] is None
        assert "cannot be checked: repository" in daemon.run_cli("project", "check", project, status=1).stdout
        assert "cannot check" in daemon.run_cli("promote", build["id"], "--to", "acme/b", status=1).stderr
        assert daemon.client.promote([build["id"]], "acme/b", force=True)["copied"] == 1
