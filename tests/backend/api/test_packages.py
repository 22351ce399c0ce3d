"""The packages of a project, through the API, the client and the command line."""

import hashlib
import os

import pytest
from hypothesis import given, strategies
from norpm.versions import rpmvercmp

from rpmsmith_backend.errors import BadRequest, Conflict, NotFound
from rpmsmith_backend.projects.package_lists import compute_version_key
from tests.support.daemon import CHROOT
from tests.support.replay import select_bodies
from tests.support.results_trees import create_result_dir, publish_builds, write_repodata
from tests.support.specs import render_spec

LAST_CHROOT = "zzz-44-x86_64"
VERSIONS = strategies.text("019ab.~^", min_size=1, max_size=5)


@given(VERSIONS, VERSIONS)
def test_version_keys_sort_as_rpm_does(left, right):
    left_key, right_key = (compute_version_key(0, version, "1") for version in (left, right))
    assert (left_key > right_key) - (left_key < right_key) == rpmvercmp(left, right)


def test_a_build_is_listed_and_announced_with_its_labels(http_daemon, project):
    build_id = http_daemon.submit(render_spec(tags="Epoch: 3"), project, devel=True, labels={"commit": "abc"})
    task, client = http_daemon.wait(build_id), http_daemon.create_client()
    assert not list(client.list_packages(project))
    binary, source = packages = http_daemon.run_json("project", "packages", project, "--devel")
    assert (binary["arch"], source["arch"], binary["epoch"], binary["devel"]) == ("noarch", "src", 3, True)
    content = http_daemon.get(binary["url"].removeprefix(http_daemon.url)).body
    assert hashlib.sha256(content).hexdigest() == binary["sha256"]
    events = list(client.events(build_id=build_id))
    (changed,), (finished,) = select_bodies(events), select_bodies(events, "rpmsmith.build.finished")
    assert [{"chroot": CHROOT, "devel": True, **rpm} for rpm in changed["added"]] == packages
    assert (changed["cause"], changed["repository_url"].rstrip("/")) == (
        "build",
        task["repo_url"].rstrip("/"),
    )
    for body in (changed, finished):
        assert (body["project"], body["devel"], body["labels"]) == (project, True, {"commit": "abc"})
    assert finished["tasks"] == [{"chroot": CHROOT, "state": "succeeded", "reason": None}]
    assert f"build {build_id} succeeded in" in http_daemon.run_cli("events", "--build", build_id).stdout


def test_another_programs_repositories_are_filtered_and_paged(http_daemon, project):
    client, chroot_dir = http_daemon.create_client(), http_daemon.state / "results" / project / CHROOT
    hrefs = create_result_dir(chroot_dir, "00000001-hello", "10") + create_result_dir(
        chroot_dir, "00000002-hello", "2"
    )
    write_repodata(chroot_dir, hrefs)
    publish_builds(chroot_dir.with_name(LAST_CHROOT), "00000003-devonly")

    def list_versions(*arguments, **filters):
        return [
            f"{rpm['version']}.{rpm['arch']}" for rpm in client.list_packages(project, *arguments, **filters)
        ]

    assert list_versions() == ["2.noarch", "10.noarch", "2.src", "10.src", "1.noarch", "1.src"]
    assert list_versions(CHROOT, latest=True) == ["10.noarch", "10.src"]
    assert list_versions(name="devonly") == list_versions(LAST_CHROOT) == ["1.noarch", "1.src"]
    table = http_daemon.run_cli("project", "packages", project, "-r", CHROOT, "--latest").stdout
    assert table.split()[4:] == [CHROOT, "hello", "10-1", "noarch", CHROOT, "hello", "10-1", "src"]
    path = f"/projects/{project}/packages"
    for limit in (2, 3):
        pages = [client.call("GET", path, limit=limit)]
        while after := pages[-1]["next_after"]:
            pages.append(client.call("GET", path, limit=limit, after=after))
        assert len(pages) == 6 / limit
        assert [rpm for page in pages for rpm in page["packages"]] == list(client.list_packages(project))
    with pytest.raises(BadRequest, match="next_after"):
        client.call("GET", path, after="hello")
    with pytest.raises(NotFound, match="no chroot"):
        list_versions("other-1-x86_64")

    write_repodata(chroot_dir, hrefs[2:])
    assert list_versions(CHROOT, latest=True) == ["2.noarch", "2.src"]
    write_repodata(chroot_dir, hrefs)
    os.truncate(next(chroot_dir.glob("repodata/*primary.xml*")), 100)
    with pytest.raises(Conflict, match="cannot read the repodata"):
        list_versions()
    write_repodata(chroot_dir, hrefs)
