"""The repository interface on Pulp: equal file names, equal files, batches and errors."""

import re
import subprocess
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import pytest
import requests

from rpmsmith_backend.names import Project
from rpmsmith_cli.doctor.pulp import check_pulp
from rpmsmith_osutil.errors import DependencyUnavailable
from rpmsmith_osutil.files import remove_tree
from rpmsmith_worker.builders.health import CheckError
from rpmsmith_worker.errors import ClaimLost
from rpmsmith_worker.results.pulp import distributions, packages
from rpmsmith_worker.results.pulp.errors import PulpError, RequestFailed
from tests.backend.copr.frontend import CHROOT
from tests.pulp.copr_backend import CoprBackend
from tests.pulp.harness import StorageHarness
from tests.pulp.served import fetch_checksums, list_served
from tests.support.polling import wait_until
from tests.support.results_trees import build_rpms
from tests.support.specs import render_spec


@pytest.fixture
def repository(harness, project):
    return harness.open_repository(Project.parse(project))


@pytest.fixture
def name(project):
    return f"{project}/{CHROOT}"


def list_checksums(pulp, name):
    return sorted(fetch_checksums(pulp, name).values())


def get_checksums(build):
    return sorted(package.checksum for package in build[1])


def build_with_epoch(directory, epoch):
    (spec := directory / "hello.spec").write_text(render_spec(tags=f"Epoch: {epoch}"))
    subprocess.run(["rpmbuild", "-bb", f"-D_topdir {directory}", spec], check=True, capture_output=True)
    return {path.name: path.read_bytes() for path in directory.glob("RPMS/*/*.rpm")}


def test_the_newest_build_of_a_file_name_is_listed_and_its_deletion_restores_the_next(
    harness, repository, pulp, name
):
    oldest, by_copr, deleted_by_copr, newest = (
        harness.write_build(repository, build_rpms("hello", days_old=days)) for days in range(4)
    )
    (backend := CoprBackend(pulp)).create_repository(name)
    backend.add_build(name, int(by_copr[0][:8]), (repository.path / by_copr[0]).iterdir())
    for build in (deleted_by_copr, newest, oldest, deleted_by_copr):  # the last call is a replay
        repository.add_packages(*build, devel=False)
    assert list_checksums(pulp, name) == get_checksums(newest)
    remove_tree(repository.path / deleted_by_copr[0])
    for removed, expected in ((newest, by_copr), (by_copr, oldest)):
        repository.remove([removed[0]])
        assert list_checksums(pulp, name) == get_checksums(expected)


def test_a_shadowed_build_that_pulp_has_cleaned_up_is_not_restored(harness, repository, pulp, name):
    older, newer = (harness.write_build(repository, build_rpms("orphan", days_old=days)) for days in range(2))
    for build in (newer, older):
        repository.add_packages(*build, devel=False)
    pulp.call("POST", "orphans/cleanup/", json={"orphan_protection_time": 0})
    repository.remove([newer[0]])
    assert list_served(pulp, name) == []


def test_a_newer_build_replaces_a_higher_epoch(harness, repository, pulp, name, tmp_path):
    for epoch in (2, 1):
        build = harness.write_build(repository, build_with_epoch(tmp_path, epoch))
        repository.add_packages(*build, devel=False)
        assert list_checksums(pulp, name) == get_checksums(build)


@pytest.mark.parametrize("order", [1, -1])
def test_builds_with_equal_files_stay_listed_until_both_are_deleted(harness, repository, pulp, name, order):
    files = build_rpms(package := f"equal{order + 1}")
    builds = [harness.write_build(repository, files, is_signed=False) for _ in range(2)]
    for build in builds:
        repository.add_packages(*build, devel=False)
    assert repository.list_builds(include_devel=False).keys() == {build[0] for build in builds}
    for build, expected in zip(builds[::order], ([f"{package}-1"], []), strict=True):
        repository.remove([build[0]])
        assert list_served(pulp, name) == expected


def test_concurrent_builds_share_a_version_and_a_lost_claim_adds_nothing(harness, repository, pulp, name):
    def raise_claim_lost():
        raise ClaimLost

    repository.create()
    connection = harness.storage._connection
    builds = [harness.write_build(repository, build_rpms("hello", str(index))) for index in range(1, 6)]
    fenced = harness.open_repository(repository.project, verify_claim=raise_claim_lost)
    with ThreadPoolExecutor(len(builds)) as executor:
        with connection.lock_chroot(name, repository.path):
            futures = [executor.submit(repository.add_packages, *build, devel=False) for build in builds[:4]]
            lost = executor.submit(fenced.add_packages, *builds[4], devel=False)
            wait_until(lambda: len(connection._batcher._queues.get(name, ())) == len(builds))
        assert [future.exception() for future in futures] == [None] * 4
        assert isinstance(lost.exception(), ClaimLost)
    assert list_served(pulp, name) == ["hello-1", "hello-2", "hello-3", "hello-4"]
    (stored,) = pulp.list_objects("repositories/rpm/rpm/", name=name)
    assert stored["latest_version_href"].endswith("/versions/1/")
    repository.remove([build[0] for build in builds[1:]])  # so many that the whole version is listed
    assert list_served(pulp, name) == ["hello-1"]


def test_a_rejected_update_fails_no_other_in_its_batch(harness, repository, pulp, name, monkeypatch):
    good, bad = (harness.write_build(repository, build_rpms(package)) for package in ("good", "bad"))
    connection, upload_rpm = harness.storage._connection, packages.upload_rpm

    def upload_with_unknown_prn(client, rpm, *arguments):
        unit = upload_rpm(client, rpm, *arguments)
        return replace(unit, prn=f"prn:rpm.package:{uuid.uuid4()}") if unit.name == "bad" else unit

    monkeypatch.setattr(packages, "upload_rpm", upload_with_unknown_prn)
    with ThreadPoolExecutor(2) as executor, connection.lock_chroot(name, repository.path):
        futures = [executor.submit(repository.add_packages, *build, devel=False) for build in (good, bad)]
        wait_until(lambda: len(connection._batcher._queues.get(name, ())) == 2)
    assert [type(future.exception()) for future in futures] == [type(None), PulpError]
    repository.unlist([bad[0]])
    assert not repository.may_list(bad[0])
    assert list_served(pulp, name) == ["good-1"]


def test_a_public_addition_in_devel_mode_releases_no_other_build(harness, repository, pulp, name):
    for package, devel in (("held", True), ("public", False)):
        repository.add_packages(*harness.write_build(repository, build_rpms(package)), devel=devel)
    assert list_served(pulp, name) == ["public-1"]
    assert list_served(pulp, f"{name}-devel") == ["held-1", "public-1"]


@pytest.mark.parametrize("devel", [False, True])
def test_the_distribution_that_copr_backend_leaves_of_a_deleted_chroot_is_reused(
    harness, repository, pulp, name, devel
):
    (backend := CoprBackend(pulp)).create_repository(name)
    backend.enable_devel_mode(name)
    for kind in ("distributions", "repositories"):
        backend.send("DELETE", backend.find_href(kind, name))
    repository.add_packages(*harness.write_build(repository, build_rpms("hello")), devel=devel)
    assert list_served(pulp, name) == ([] if devel else ["hello-1"])
    assert list_served(pulp, f"{name}-devel") == ["hello-1"]


def test_a_deleted_rpm_is_unlisted_but_pulp_still_serves_it(harness, repository, pulp, name):
    repository.add_packages(*(build := harness.write_build(repository, build_rpms("hello"))), devel=False)
    repository.remove([build[0]])
    assert list_served(pulp, name) == []
    assert requests.get(f"{pulp.content_url}/{name}/Packages/h/hello-1-1.noarch.rpm").ok


def test_earlier_metadata_stays_usable_after_a_change(harness, repository, pulp, name):
    repository.add_packages(*harness.write_build(repository, build_rpms("hello")), devel=False)
    repomd = requests.get(f"{pulp.content_url}/{name}/repodata/repomd.xml").text
    repository.add_packages(*harness.write_build(repository, build_rpms("other")), devel=False)
    statuses = [
        requests.get(f"{pulp.content_url}/{name}/{href}").status_code
        for href in re.findall('href="(.*?)"', repomd)
    ]
    assert statuses == [200] * 3


def test_success_waits_for_a_cache_to_serve_the_new_metadata(harness, repository, monkeypatch):
    repository.create()
    build = harness.write_build(repository, build_rpms("hello"))
    with monkeypatch.context() as patch:
        patch.setattr(distributions, "SERVING_TIMEOUT", 0)
        for stale_revision in (0, 1_700_000_000):
            patch.setattr(distributions, "fetch_revision", lambda *_, revision=stale_revision: revision)
            with pytest.raises(DependencyUnavailable, match="does not serve the new metadata"):
                repository.add_packages(*build, devel=False)
    monkeypatch.setattr(packages, "upload_rpm", lambda *_: pytest.fail("a second upload"))
    repository.add_packages(*build, devel=False)


def test_a_file_that_pulp_cannot_parse_fails_after_the_error_timeout(pulp, tmp_path):
    (rpm := tmp_path / "text.rpm").write_text("not an RPM")
    with closing(StorageHarness(tmp_path / "state", pulp.render_config(error_timeout=1e-6))) as harness:
        client = harness.storage._connection.client
        for error_class in (RequestFailed, PulpError):
            with pytest.raises(error_class, match=r"failed to store text\.rpm"):
                packages.upload_rpm(client, rpm, 1, CHROOT)


def test_an_expired_login_session_is_replaced(harness, repository, pulp, name):
    repository.create()
    assert harness.storage._connection.client.transport.send("DELETE", "login/").status_code == 204
    repository.add_packages(*harness.write_build(repository, build_rpms("hello")), devel=False)
    assert list_served(pulp, name) == ["hello-1"]


def test_a_wrong_password_is_an_outage_whose_message_omits_it(harness, pulp, tmp_path, project):
    assert "pulp-rpm" in check_pulp(harness.installation.config.pulp)
    with closing(StorageHarness(tmp_path / "wrong", pulp.render_config(password="mistypěd"))) as wrong:
        with pytest.raises(DependencyUnavailable, match="denies the configured credentials") as raised:
            wrong.open_repository(Project.parse(project)).create()
        with pytest.raises(CheckError, match="denies the configured credentials"):
            check_pulp(wrong.installation.config.pulp)
    assert "mistyp" not in str(raised.value)


def test_new_distributions_get_the_content_guard(pulp, tmp_path, project, name):
    body = {"name": project, "header_name": "X-Cdn", "header_value": "secret"}
    guard = pulp.call("POST", "contentguards/core/header/", json=body)["pulp_href"]
    with closing(StorageHarness(tmp_path / "state", pulp.render_config(content_guard=guard))) as harness:
        with pytest.raises(DependencyUnavailable, match="content URL responded with status 403"):
            harness.open_repository(Project.parse(project)).create(devel=True)
        created = pulp.list_objects("distributions/rpm/rpm/", name__startswith=name)
        harness.storage.delete_external_data(Project.parse(project), None, lambda: None)
    assert [distribution["content_guard"] for distribution in created] == [guard] * 2
