"""The client skips an evaluation only where rpm would name the same files."""

import subprocess

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from rpmsmith_backend.names import get_source_file_name
from rpmsmith_cli.sources.spec import read_spec
from tests.support.specs import render_spec

FRAGMENTS = [
    "Source1: %{name}-%version.tar",
    "URL: http://a/b\nSource2: %{url}/get?file=c",
    "  patch7 : fix.patch",
    "Source3: %{?absent}d",
    "%if 0\nSource4: e\n%endif",
    "%if 0\nVersion: 9\n%endif",
    "%ifarch none\nRequires: a\n%else\nRequires: b\n%endif",
    "%global version 7",
    "%global text a \\\nSource5: f",
    "%global more %{expand:\nSource6: g\n}",
    "%{?more}",
    "#%global unused 1\nSource8: h",
    "# 100%% plain",
    '%{lua: print("Source9: i")}',
    "%{?absent:\nSource10: j\n}",
    "%bcond_with a",
]


def list_rpm_sources(path):
    command = ["rpmspec", "-q", "--srpm", "--qf", "[%{SOURCE}\n][%{PATCH}\n]", path]
    result = subprocess.run(command, capture_output=True, text=True)
    assume(result.returncode == 0)
    return sorted(result.stdout.split())


@settings(max_examples=150)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=4, unique=True))
def test_literal_sources_are_those_of_rpm(tmp_path, fragments):
    (path := tmp_path / "a.spec").write_text(render_spec(tags="\n".join(fragments)))
    if (spec := read_spec(path)).lists_all_files:
        assert sorted(map(get_source_file_name, spec.sources + spec.patches)) == list_rpm_sources(path)


@pytest.mark.parametrize(
    ("tags", "extra", "is_literal"),
    [
        (
            "%global debug_package %{nil}\n%if 0%{?rhel}\nRequires: %{a}\n%endif\nSource: %{name}.tar",
            "",
            True,
        ),
        ("", "%package more\nSource1: a", False),
        ("", "%patchlist\na.patch", False),
        ("", "%check\ntest %(cat VERSION)", False),
        ("%include common.inc", "", False),
    ],
)
def test_which_specs_need_no_evaluation(tmp_path, tags, extra, is_literal):
    (tmp_path / "a.spec").write_text(render_spec(tags=tags, extra=extra))
    spec = read_spec(tmp_path / "a.spec")
    assert (spec.name, spec.evr, spec.lists_all_files) == ("hello", "1-1", is_literal)
