"""A failure's reason names its cause."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rpmsmith_backend.states import Code, Reason
from rpmsmith_worker.recipes.diagnosis import add_cause
from tests.support.debugging_specs import assert_causes_are_named
from tests.support.specs import render_spec

FAILURE = Reason(Code.BUILD_FAILED, "The build failed in %build:\n    details")
EXIT = "error: Bad exit status from /tmp/rpm-tmp.1 (%build)"


def test_undefined_macros_and_variables_are_named(daemon, project):
    assert_causes_are_named(daemon, project)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "state", "text"),
    [
        ({"version": "%{getenv:SNAPSHOT}"}, "failed", "--env SNAPSHOT=VALUE"),
        ({"version": "1.%(echo ${SNAPSHOT})"}, "failed", "--env SNAPSHOT=VALUE"),
        ({"version": '1.%{lua: print(os.getenv("SNAPSHOT") or "")}'}, "failed", "--env SNAPSHOT=VALUE"),
        ({"version": '1.%{lua: print(os.getenv("SNAPSHOT") or "0")}'}, "succeeded", "the variable SNAPSHOT"),
        ({"version": "1.%(echo ${SNAPSHOT:-0})", "tags": "# %%{getenv:OTHER}"}, "succeeded", ""),
        ({"content": "a%{getenv:FLAGS}"}, "succeeded", "the variable FLAGS"),
        ({"version": "1%(frobnicate)"}, "succeeded", "frobnicate: command not found"),
        ({"tags": "ExclusiveArch: %{ix86} sparc"}, "skipped", "not meant for this architecture"),
        ({"tags": "ExclusiveArch: %{ix86} %rare_arches"}, "failed", "does not define %rare_arches"),
        ({"tags": "BuildArch: %{rare_arch}"}, "failed", "does not define %{rare_arch}"),
        ({"tags": "%frobnicate_meta"}, "failed", "does not define %frobnicate_meta"),
        ({"tags": "%if %{flavor} > 1\n%endif"}, "failed", "does not define %{flavor}"),
        ({"build": "cd %{_frobdir}"}, "failed", "does not define %{_frobdir}"),
        ({"build": "frobnicate"}, "failed", "has no program frobnicate"),
        ({"extra": "/opt/%{flavor}"}, "failed", "does not define %{flavor}"),
        ({"extra": "%doc ABSENT"}, "failed", "ABSENT"),
    ],
)
def test_each_kind_of_fault_is_reported(daemon, options, state, text):
    task = daemon.build(
        render_spec(**options).replace("BuildArch: noarch\n", ""), "tester/diagnosis", scratch=True
    )
    report = task["reason"]["message"] if task["reason"] else "".join(task["summary"][0]["warnings"])
    assert task["state"] == state and (text in report if text else not report), report


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        (["rpm-tmp.1: line 3: fg: no job control", EXIT], "A command starts with a macro"),
        (["+ pip install a", "Temporary failure in name resolution", EXIT], "The build has no network"),
        (["+ curl -w '%{http_code}' a", "curl: (3) bad URL", EXIT], None),
        (["+ make check", "FAIL: expected %lld of 100%passed", EXIT], None),
        (["+ ./query", "bad tag %{NAME}", EXIT], None),
        (["cc: not found", "+ false", EXIT], None),
        (["error: line 9: second %prep"], None),
    ],
)
def test_only_a_certain_cause_is_named(tmp_path, lines, cause):
    (tmp_path / "a.spec").write_text("curl -w '%{http_code}'\n./query %%{NAME}")
    reason = add_cause(FAILURE, lines, tmp_path, has_network=False)
    assert reason.message.splitlines()[1].startswith(cause or "    details")


@given(st.lists(st.text("%{}+ :\tabcerror", max_size=20) | st.just("\tunexpanded ExclusiveArch: %{abc}")))
def test_any_log_keeps_the_reasons_own_lines(tmp_path, lines):
    heading, *causes, details = add_cause(FAILURE, lines, tmp_path, has_network=True).message.split("\n")
    assert f"{heading}\n{details}" == FAILURE.message and len(causes) <= 1
