"""Labels, filters, project details, and input that the API does not know."""

from pathlib import Path

import pytest

from tests.support.daemon import CHROOT
from tests.support.specs import render_spec


def test_builds_are_filtered_by_owner_package_and_label(workerless_daemon, tmp_path):
    client = workerless_daemon.client
    (tmp_path / "a.spec").write_text(render_spec("filtered"))
    labels = ("--label", "pr=7", "--label", "ci/url=https://a.test/?a=b&c=é")
    first = workerless_daemon.run_json(
        "build", "-p", "filter/a:pr:7", "--nowait", *labels, tmp_path / "a.spec"
    )
    assert first["labels"] == {"pr": "7", "ci/url": "https://a.test/?a=b&c=é"}
    second = workerless_daemon.submit(render_spec("other"), "filter/b", labels={"pr": "7"}, devel=True)
    client.cancel(second)
    retry = client.retry(second)
    assert (retry["retry_of"], retry["labels"], retry["devel"]) == (second, {"pr": "7"}, True)
    assert retry["tasks"][0]["repo_url"] == f"{workerless_daemon.url}/results/filter/b/{CHROOT}/devel/"
    for filters, expected in (
        ({"owner": "filter"}, [retry["id"], second, first["id"]]),
        ({"owner": "filte"}, []),
        ({"package": "filtered"}, [first["id"]]),
        ({"labels": {"pr": "7"}, "state": "canceled", "owner": "filter"}, [second]),
        ({"labels": first["labels"]}, [first["id"]]),
        ({"labels": {"pr": "70"}}, []),
    ):
        assert [build["id"] for build in client.all_builds(**filters)] == expected, filters
    builds = workerless_daemon.run_json("status", "--label", "pr=7", "--package", "other")["builds"]
    assert [build["id"] for build in builds] == [retry["id"], second]
    for build_id in (first["id"], retry["id"]):
        client.cancel(build_id)


def test_a_project_lists_the_urls_of_its_repositories(http_daemon, finished_build):
    project = http_daemon.run_json("project", "show", "@api/built")
    (repository,) = project["repositories"]
    assert (repository["url"], project["private"]) == (finished_build["tasks"][0]["repo_url"], False)
    for url in (project["key_url"], repository["repo_file_url"], repository["url"] + "repodata/repomd.xml"):
        assert http_daemon.get(url.removeprefix(http_daemon.url)).status == 200
    assert "there is no project" in http_daemon.run_cli("project", "show", "@api/none", status=2).stderr


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "message"),
    [
        ("GET", "/builds?pakage=x", None, 400, "pakage: unknown query parameter; this request takes: "),
        ("GET", "/builds?label=pr", None, 400, "label"),
        ("POST", "/drain?wait=1", None, 400, "wait: unknown query parameter"),
        ("POST", "/builds/1/retry", {"failed": True}, 400, "takes no body"),
        ("POST", "/builds", {"labels": {"a b": ""}}, 400, "letters, digits"),
        ("POST", "/builds", dict.fromkeys(map(str, range(500_000)), 0), 413, "at most 50000 values"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unknown_input_is_rejected(workerless_daemon, method, path, body, status, message):
    response = workerless_daemon.call_api(method, path, body)
    assert response.status == status and message in response.json()["error"]


def test_a_partly_failed_build_names_its_published_chroots_and_keeps_its_reason(create_daemon):
    chroots = [CHROOT, f"other-1-{CHROOT.rpartition('-')[2]}"]
    daemon = create_daemon(pools=[{"name": "local", "chroots": chroots}]).start()
    daemon.client.call("POST", "/drain")
    build_id = daemon.submit(render_spec(), chroots=chroots)
    (daemon.state / "results/acme/tools" / chroots[1] / "repodata").mkdir(parents=True)
    (daemon.state / "results/acme/tools" / chroots[1] / "devel").symlink_to("/nonexistent")
    daemon.client.call("POST", "/resume")
    build = daemon.client.wait(build_id)
    assert (build["state"], build["published"]) == ("failed", [CHROOT])
    assert f"Its packages are published in: {CHROOT}\n" in daemon.run_cli("status", build_id).stdout
    (daemon.state / "results/acme/tools" / chroots[1] / "devel").unlink()
    (failed_dir := Path(build["tasks"][1]["result_dir"])).mkdir(exist_ok=True)
    daemon.run_cli("prune", "--days", 0)
    assert not failed_dir.exists() and daemon.client.build(build_id) == build
