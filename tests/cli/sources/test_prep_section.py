import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rpmsmith_cli.sources.prep_section import find_archive_prefix
from tests.support.specs import render_spec

CANDIDATES = ["hello-1", "v1"]
SETUP_CASES = [
    ("%setup -q", "hello-1"),
    ("%setup -qn upstream", "upstream"),
    ('%setup -n "my tool"', "my tool"),
    ("%setup -q -n upstream/python -a 1", "upstream"),
    ("%setup -q -c", ""),
    ("%setup -qc -n top\ncd hello-1", "hello-1"),
    ("%setup -q -T -b 1 -n data\n%setup -q -D -n code", "code"),
    ("%setup -c -T\ntar xf /sources/v1.tar.gz --strip-components=1", "hello-1"),
    ("%setup -c -T\ntar xf /sources/v1.tar.gz", ""),
    ("# cd old\ngpgv /sources/v1.tar.gz.asc /sources/v1.tar.gz\ntar xf /sources/v1.tar.gz && cd own", "own"),
    ("gzip -dc '/sources/v1.tar.gz' | tar -xof -\ncd tool-*", "tool-0"),
    ("", "hello-1"),
]


@pytest.mark.parametrize(("prep", "prefix"), [*SETUP_CASES, ("%autosetup -p1 -n %{name}_x", "hello_x")])
def test_the_prefix_follows_from_the_section_that_rpm_expands(tmp_path, prep, prefix):
    (tmp_path / "a.spec").write_text(
        render_spec(tags="Source0: v1.tar.gz\nSource1: b.tar", extra=f"%prep\n{prep}")
    )
    output = subprocess.run(
        ["rpmspec", "-P", tmp_path / "a.spec"], check=True, capture_output=True, text=True
    )
    assert find_archive_prefix(output.stdout.partition("%prep")[2], "v1.tar.gz", CANDIDATES) == prefix


@pytest.mark.parametrize(("prep", "prefix"), SETUP_CASES)
def test_setup_may_be_unexpanded_as_before_rpm_4_18(prep, prefix):
    assert find_archive_prefix(prep, "v1.tar.gz", CANDIDATES) == prefix


WORDS = [
    "%setup",
    "-n",
    "-c",
    "-a",
    "tar",
    "x/v1.tar.gz",
    "cd",
    "..",
    "/",
    "a/b",
    ";",
    "\n",
    "'",
    "\\",
    "''",
    ".",
]


@given(st.lists(st.sampled_from(WORDS), max_size=12).map(" ".join))
def test_a_prefix_is_always_one_plain_name(prep):
    prefix = find_archive_prefix(prep, "v1.tar.gz", CANDIDATES)
    assert "/" not in prefix and prefix not in (".", "..")
