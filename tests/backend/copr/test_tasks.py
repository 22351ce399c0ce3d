"""A frontend's tasks, from its queue through copr-rpmbuild to the repository."""

import json
import time
from pathlib import Path
from urllib.request import urlopen

import pytest

from tests.backend.copr.frontend import CHROOT, FAILED, IMPORTING, RUNNING, SKIPPED, STARTING, SUCCEEDED
from tests.support.clients import install_packages, is_signed, list_locations, read_log
from tests.support.fault_injection import inject_fault
from tests.support.polling import wait_until
from tests.support.specs import GATED, render_spec

KEYS = "ssh-ed25519 AAAAC3Nza one@example.org\nssh-rsa AAAAB3 it's $(two)"


def test_a_build_goes_from_its_source_to_dnf(copr, tmp_path):
    frontend, others = copr.frontend, ("fedora-43-s390x", "centos-stream-9-x86_64")
    text = render_spec(tags="Epoch: 0\nExcludeArch: s390x")
    build = frontend.submit(text, "@acme/tools", (CHROOT, *others), imported=False)

    source = copr.wait_for_end(build.source)
    assert build.source.statuses == [STARTING, RUNNING, SUCCEEDED]
    assert (build.source.status, build.source.result_dir) == (IMPORTING, f"{build.id:08}")
    assert (build.reported_fields["pkg_name"], build.reported_fields["pkg_version"]) == ("hello", "0:1-1")
    directory = f"@acme/tools/srpm-builds/{build.id:08}"
    assert build.reported_fields["srpm_url"] == f"{copr.results_url}/{directory}/hello-1-1.src.rpm"
    with urlopen(build.reported_fields["srpm_url"]) as response:
        assert response.read() == Path(source["result_dir"], "hello-1-1.src.rpm").read_bytes()
    assert not Path(source["result_dir"]).with_name("repodata").exists()

    frontend.finish_import(build)
    task, _ = copr.wait_for_end(build.job), copr.wait_for_end(build.chroots[others[1]])
    assert [job.status for job in build.chroots.values()] == [SUCCEEDED, SKIPPED, SUCCEEDED]
    assert build.job.statuses == [STARTING, RUNNING, SUCCEEDED]
    assert {update["result_dir"] for update in build.job.updates} == {f"{build.id:08}-hello"}
    assert build.reported_fields["built_packages"] == "hello 1"
    package = {"name": "hello", "epoch": 0, "version": "1", "release": "1"}
    assert build.job.packages == [{**package, "arch": "noarch"}, {**package, "arch": "src"}]
    result_dir = Path(task["result_dir"])
    assert json.loads((result_dir / "results.json").read_text()) == {"packages": build.job.packages}
    assert (result_dir / "build.info").read_text() == f"build_id={build.id}\nbuilder_ip=192.0.2.17"
    assert {"hello.spec", "root.log", "configs.tar.gz"} < {path.name for path in result_dir.iterdir()}
    assert not (result_dir / "provenance.json").exists()
    assert "an earlier build" not in read_log(task, "builder-live.log")
    (repo_file,) = result_dir.parent.glob("rpmsmith:*.repo")
    assert (install_packages(repo_file, tmp_path, "hello") / "opt/hello/content").read_text() == "hello\n"

    assert all(event["topic"].startswith("copr.") for event in copr.client.events())
    reported = [event["body"] for event in copr.client.events(build_id=build.id) if "end" in event["topic"]]
    names = ("owner", "copr", "user", "pkg", "version", "status")
    assert {body["chroot"]: [body[name] for name in names] for body in reported} == {
        "srpm-builds": ["@acme", "tools", "user1", None, None, 1],
        CHROOT: ["@acme", "tools", "user1", "hello", "1-1", 1],
        others[1]: ["@acme", "tools", "user1", "hello", "1-1", 1],
    }


def test_the_files_exist_before_the_frontend_is_updated(copr, project):
    seen = {}

    def inspect_files(request):
        if request.startswith("POST /backend/update/") and build.job.key in request:
            status = json.loads(request.split(" ", 2)[2])["builds"][0]["status"]
            seen[status] = {path.name for path in Path(copr.find_task(build.job)["result_dir"]).iterdir()}
            seen[status] |= {
                Path(href).name + " listed" for href in list_locations(copr.results / project / CHROOT)
            }

    build = copr.frontend.submit(render_spec(build=GATED), project)
    copr.frontend.before = inspect_files
    copr.wait_for_job_gate(build.job)
    wait_until(lambda: build.job.status == RUNNING)
    assert (copr.results / project / CHROOT / "repodata/repomd.xml").exists()  # which the builder reads
    copr.open_gate()
    copr.wait_for_end(build.job)
    assert seen[RUNNING] == {"backend.log", "builder-live.log", "build.info"}
    assert seen[SUCCEEDED] >= {"backend.log.gz", "builder-live.log.gz", "hello-1-1.noarch.rpm listed"}


@pytest.mark.parametrize(
    ("text", "fields", "code", "words"),
    [
        (render_spec(build="echo error: no luck; exit 1"), {}, "build_failed", "no luck"),
        (render_spec(build="sleep 100"), {"timeout": 1}, "timeout", "its timeout of 1 seconds"),
        (render_spec(), {"afterwards": "rm success"}, "build_failed", "No success file"),
        (render_spec(), {"afterwards": "rm *.rpm"}, "no_packages", "no RPM"),
        (render_spec(), {"afterwards": "truncate -s -9 *.noarch.rpm"}, "bad_package", "noarch.rpm"),
        (render_spec(), {"storage": 1}, "unsupported", "Pulp"),
        (render_spec(), {"tags": ["unready"]}, "builder_lost", f"{CHROOT}.cfg not found"),
    ],
    ids=["error", "timeout", "no-success", "no-rpm", "damaged", "pulp", "unready"],
)
@pytest.mark.slow
def test_a_failure_has_a_reason_and_publishes_nothing(copr, project, text, fields, code, words):
    build = copr.frontend.submit(text, project, **fields)
    task = copr.wait_for_end(build.job)
    assert (build.job.status, build.job.packages) == (FAILED, [])
    copr.assert_nothing_published(build.id, code)
    assert words in task["reason"]["message"]
    assert words in read_log(task)


@pytest.mark.parametrize(
    ("afterwards", "words"),
    [
        ("rm results.json", "results.json is unusable: No such file"),
        ("echo [ >results.json", "Invalid JSON"),
        (f"sed -i s/hello/{'x' * 101}/ results.json", "at most 100 characters"),
        ("rm *.src.rpm", "no source RPM"),
    ],
    ids=["missing", "broken", "long-name", "no-srpm"],
)
def test_a_source_build_with_unusable_results_fails(copr, project, afterwards, words):
    with copr.frontend.lock:
        build = copr.frontend.submit(render_spec(), project, imported=False)
        build.source.record["afterwards"] = afterwards
    assert words in copr.wait_for_end(build.source)["reason"]["message"]
    assert (build.source.status, build.job.status, build.reported_fields) == (FAILED, FAILED, {})


def test_a_source_build_whose_results_cannot_be_stored_fails(copr, project):
    inject_fault(copr, "enospc before move")
    build = copr.frontend.submit(render_spec(), project, imported=False)
    task = copr.wait_for_end(build.source)
    assert (task["reason"]["code"], build.source.status) == ("disk_full", FAILED)
    assert not [*Path(task["result_dir"]).glob("*.rpm")]


def test_an_old_builders_source_results_are_completed(copr, project):
    with copr.frontend.lock:
        build = copr.frontend.submit(render_spec(), project, imported=False)
        build.source.record["afterwards"] = "sed -i 's/, \"architecture_specific_tags.*/}/' results.json"
    copr.wait_for_end(build.source)
    assert build.source.updates[-1]["results"]["architecture_specific_tags"] == {"fedora-43": {}}


def test_the_packages_are_read_from_the_rpms_and_no_unsigned_one_is_served(copr, project):
    afterwards = "rm results.json; mkdir fedora-review; cp *.rpm fedora-review; echo forged >backend.log"
    build = copr.frontend.submit(render_spec(), project, afterwards=afterwards)
    task = copr.wait_for_end(build.job)
    copr.assert_published_once(build.id)
    assert [package["arch"] for package in build.job.packages] == ["noarch", "src"]
    assert not list(Path(task["result_dir"]).glob("*/*.rpm"))
    assert "forged" not in read_log(task)


@pytest.mark.parametrize(("fault", "words"), [("old", "older than 1.6.1"), ("mute", "copr-rpmbuild-log")])
def test_an_unusable_builder_is_replaced(copr, project, fault, words):
    build = copr.frontend.submit(render_spec(), project, tags=[f"{fault}-once"])
    assert words in read_log(copr.wait_for_end(build.job))
    copr.assert_published_once(build.id)
    assert build.job.statuses == [STARTING, RUNNING, SUCCEEDED]


def test_devel_mode_in_a_side_directory(copr, project):
    build = copr.frontend.submit(render_spec(), f"{project}:pr:7", uses_devel_repo=True)
    directory = Path(copr.wait_for_end(build.job)["result_dir"])
    assert directory == copr.results / f"{project}:pr:7" / CHROOT / f"{build.id:08}-hello"
    assert len(list_locations(directory.parent / "devel")) == 2
    for public in (directory.parent, copr.results / project / CHROOT):
        assert (public / "repodata/repomd.xml").exists()
        assert list_locations(public) == []
    assert is_signed(copr.results / project / "pubkey.gpg", *directory.glob("*.rpm"))


@pytest.mark.parametrize("expected", [True, False])
def test_appstream_data_is_made_only_when_requested(copr, project, expected):
    text = render_spec().replace("/opt/%{name}", "/usr/share/metainfo")
    task = copr.wait_for_end(copr.frontend.submit(text, project, appstream=expected).job)
    assert ('type="appstream"' in Path(task["repo_dir"], "repodata/repomd.xml").read_text()) == expected


def test_a_broken_comps_file_does_not_stop_builds(copr, project):
    copr.wait_for_end(copr.frontend.submit(render_spec("first"), project).job)
    (copr.results / project / CHROOT / "comps.xml").write_text("<comps>")
    build = copr.frontend.submit(render_spec(), project)
    assert copr.wait_for_end(build.job)["state"] == "succeeded"


def start_user_ssh_build(copr, project, text):
    build = copr.frontend.submit(text, project, allow_user_ssh=True, ssh_public_keys=KEYS)
    copr.wait_for_log(build.job, "The builder is kept")
    return build, copr.get_builder_directory() / "run/copr-builder-expiration"


def test_user_ssh_lasts_until_the_expiry_that_the_user_sets(copr, project):
    build, expiration = start_user_ssh_build(copr, project, render_spec())
    assert KEYS in (copr.get_builder_directory() / "root/.ssh/authorized_keys").read_text()
    assert "ssh root@192.0.2.17" in read_log(copr.find_task(build.job))
    assert float(expiration.read_text()) == pytest.approx(time.time() + 3600, abs=120)
    (copr.get_builder_directory() / "results/planted.rpm").touch()
    expiration.write_text(str(expiry := time.time() + 2.5))  # as `copr-builder prolong` does

    task = copr.wait_for_end(build.job)
    assert build.job.updates[-1]["ended_on"] >= int(expiry)
    assert build.job.statuses == [STARTING, RUNNING, SUCCEEDED]
    assert (build.job.packages, build.reported_fields, list_locations(task["repo_dir"])) == ([], {}, [])
    names = {path.name for path in Path(task["result_dir"]).iterdir()}
    assert names == {"success", "hello.spec", "build.info", "backend.log.gz", "builder-live.log.gz"}


def test_user_ssh_ends_on_release_with_the_builds_result(copr, project):
    build, expiration = start_user_ssh_build(copr, project, render_spec(build="exit 1"))
    assert build.job.status in (STARTING, RUNNING)
    expiration.write_text("0")
    assert copr.wait_for_end(build.job)["reason"]["code"] == "build_failed"
    assert not copr.list_sandboxes()


def test_user_ssh_ends_on_cancel(copr, project):
    build, _ = start_user_ssh_build(copr, project, render_spec())
    copr.frontend.cancel(build)
    assert copr.wait_for_end(build.job)["state"] == "canceled"
    assert not copr.list_sandboxes()
