import re
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from rpmsmith_backend.errors import BadRequest
from rpmsmith_backend.names import Project, format_result_directory_name

VALID_PROJECT = "@group/name:pr:7"


@given(
    st.lists(
        st.sampled_from(["a", "@", "/", ".", "..", ":", "pr", "7", "\n", " ", "é", "-"]), max_size=8
    ).map("".join)
)
@example("a/b\n")
@example("a/..")
@example(VALID_PROJECT)
def test_a_project_is_rejected_or_names_one_directory_below_one_owner(text):
    try:
        project = Project.parse(text)
    except BadRequest:
        assert text != VALID_PROJECT
        return
    assert str(project) == text
    assert Path("/results", text).resolve().parts == ("/", "results", project.owner, project.dirname)
    assert project.repo_id.isascii()
    assert text.split() == [text]
    assert not text.startswith(".")


def test_different_repositories_have_different_ids():
    names = ["a-b/c", "a/b-c", "a/b:c", "@a/b", "group_a/b", "a/b+", "a/b_2b"]
    names += [f"{'a' * 100}/{'b' * 99}{letter}" for letter in "xy"]
    repo_ids = [
        Project.parse(name).get_unique_repo_id(chroot, devel=devel)
        for name in names
        for chroot in ("debian-12-x86_64", "debian-12-i686")
        for devel in (False, True)
    ]
    assert len(set(repo_ids)) == len(repo_ids)
    assert all(re.fullmatch(r"[A-Za-z0-9_.:-]{1,200}", repo_id) for repo_id in repo_ids)


@pytest.mark.parametrize("suffix", [":custom:a:b", ":custom:" + "x" * 150])
def test_any_copr_side_directory_belongs_to_its_project(suffix):
    assert str(Project.parse(f"acme/tools{suffix}").main) == "acme/tools"


@given(st.integers(0, 2**62), st.text(max_size=300))
def test_a_result_directory_is_one_short_path_component(build, package):
    name = format_result_directory_name(build, package)
    assert Path(name).parts == (name,)
    assert len(name.encode()) < 200
    assert int(name.partition("-")[0]) == build
