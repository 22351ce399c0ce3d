"""Kills and outages."""

import pytest

from tests.backend.copr.frontend import CHROOT
from tests.backend.copr.test_actions import assert_succeeds
from tests.pulp.frontend_requests import (
    add_createrepo_action,
    add_deletion_action,
    add_fork_action,
    publish_build,
    submit_build,
)
from tests.pulp.served import fetch_checksums, install_served, list_served
from tests.support.fault_injection import inject_fault
from tests.support.polling import wait_until
from tests.support.specs import GATED, render_spec


def count_versions(pulp, name):
    (repository,) = pulp.list_objects("repositories/rpm/rpm/", name=name)
    return int(repository["latest_version_href"].split("/")[-2])


def start_gated_build(copr, project, **options):
    """Return the job once it is building. Its repository exists by then."""
    job = submit_build(copr, project, spec=render_spec(**options, build=GATED)).job
    copr.wait_for_job_gate(job)
    return job


@pytest.mark.parametrize(
    "step", ["after upload", "after store", "before task", "after modify", "after serve", "after discard"]
)
def test_a_build_is_published_once_after_a_kill(copr, pulp, project, step):
    job, name = start_gated_build(copr, project), f"{project}/{CHROOT}"
    fault = inject_fault(copr, f"kill {step}")
    copr.open_gate()
    task = copr.wait_for_end(job)
    assert (task["state"], fault.exists(), copr.count_starts(job)) == ("succeeded", False, 1)
    assert (len(fetch_checksums(pulp, name)), count_versions(pulp, name)) == (2, 1)
    assert not list((copr.results / project).rglob("*.rpm"))


def test_a_build_that_fails_once_it_is_listed_restores_the_build_that_it_replaced(copr, pulp, project):
    publish_build(copr, project)
    expected = fetch_checksums(pulp, name := f"{project}/{CHROOT}")
    inject_fault(copr, "bug before details")
    task = copr.wait_for_end(submit_build(copr, project, spec=render_spec(content="other")).job)
    assert task["reason"]["code"] == "internal_error"
    assert (fetch_checksums(pulp, name), count_versions(pulp, name)) == (expected, 3)


@pytest.mark.parametrize("step", ["after modify", "before pin", "after pin"])
def test_a_deletion_in_devel_mode_completes_after_a_kill_and_releases_nothing(copr, pulp, project, step):
    deleted = publish_build(copr, project, "deleted")
    publish_build(copr, project, "held", devel=True)
    fault = inject_fault(copr, f"kill {step}")
    assert_succeeds(add_deletion_action(copr, project, deleted))
    assert not fault.exists()
    assert [list_served(pulp, f"{project}/{CHROOT}{suffix}") for suffix in ("", "-devel")] == [[], ["held-1"]]


@pytest.mark.parametrize("step", ["after upload", "before task", "after modify"])
def test_a_fork_completes_after_a_kill(copr, pulp, project, tmp_path, step):
    directory_name, fork = publish_build(copr, project), f"{project}-fork"
    fault = inject_fault(copr, f"kill {step}")
    assert_succeeds(add_fork_action(copr, project, directory_name)[0])
    assert (fault.exists(), count_versions(pulp, f"{fork}/{CHROOT}")) == (False, 1)
    install_served(pulp, f"{fork}/{CHROOT}", copr.results / fork / "pubkey.gpg", tmp_path, "hello")


@pytest.mark.parametrize(
    ("component", "cause"),
    [
        ("api", "cannot reach its API"),
        ("worker", "it has no worker"),
        ("content", "cannot reach its content"),
    ],
)
def test_an_outage_delays_a_build_and_an_action(copr, pulp, project, component, cause):
    job = start_gated_build(copr, project)
    pulp.stop(component)
    try:
        copr.open_gate()
        action = add_createrepo_action(copr, f"{project}2")
        wait_until(lambda: cause in (copr.find_task(job)["waiting"] or ""), timeout=90)
        wait_until(lambda: copr.execute_sql(f"SELECT 1 FROM actions WHERE outage LIKE '%{cause}%'"))
        assert not copr.execute_sql("SELECT 1 FROM leases WHERE task_id IS NOT NULL")
    finally:
        pulp.start()
    assert copr.wait_for_end(job)["state"] == "succeeded"
    assert_succeeds(action)
    assert list_served(pulp, f"{project}/{CHROOT}") == ["hello-1"]
    assert count_versions(pulp, f"{project}/{CHROOT}") == 1
