"""Whatever the frontend lists, a task's names stay inside the tree and its id below the native ones."""

from hypothesis import given
from hypothesis import strategies as st

from rpmsmith_backend.copr.task_poller import _create_task_row
from rpmsmith_backend.names import Project
from rpmsmith_backend.projects.ownership import FIRST_NATIVE_ID

texts = st.lists(st.sampled_from(["a", "7", "-", "--", "/", "..", "@", ":", "é", "\0", "\ud800"])).map(
    "".join
)
values = texts | st.none() | st.integers() | st.lists(texts, max_size=2)
keys = st.builds("{}{}".format, st.integers(0, 2 * FIRST_NATIVE_ID), st.just("-fedora-43-x86_64") | texts)
jobs = st.fixed_dictionaries(
    {"project_owner": values, "sandbox": texts}, optional={"chroot": values, "tags": values}
)


@given(keys, jobs)
def test_a_job_is_ignored_or_sanitized(key, job):
    if row := _create_task_row(key, job):
        assert 0 < row["build_id"] < FIRST_NATIVE_ID
        assert key in (str(row["build_id"]), f"{row['build_id']}-{row['chroot']}")
        assert "/" not in row["chroot"]
        assert Project.parse(row["scope"]).owner == row["owner"]
        assert (row["sandbox"] + (row["arch"] or "")).isprintable()


@given(texts, texts)
def test_a_job_with_a_good_id_is_taken_whatever_its_names(owner, sandbox):
    assert (
        _create_task_row("7-fedora-43-x86_64", {"project_owner": owner, "sandbox": sandbox})["arch"]
        == "x86_64"
    )


def test_a_custom_source_task_needs_the_architecture_of_its_chroot():
    row = _create_task_row(
        "7", {"project_owner": "@a", "sandbox": "@a/b--c--https://d/e", "chroot": "epel-9-aarch64"}
    )
    assert (row["chroot"], row["arch"], row["scope"]) == ("srpm-builds", "aarch64", "@a/b--c")
