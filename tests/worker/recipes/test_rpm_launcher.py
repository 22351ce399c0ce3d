"""The environment in which rpm runs."""

import subprocess

from hypothesis import given, settings
from hypothesis import strategies as st

from rpmsmith_worker.recipes.rpm_launcher import render_redactions
from tests.support.debugging_specs import assert_launcher_applies


def test_rpm_runs_through_the_launcher(daemon, project, tmp_path):
    assert_launcher_applies(daemon, project, tmp_path)


@settings(max_examples=40)
@given(st.text("ab[]\\/.*^$&+?(){}|é'", min_size=8, max_size=12))
def test_any_long_value_is_redacted(value):
    script = render_redactions({"KEY": f"{value}\nshort"})
    text = f"<{value}> short\nWrote: /{value}.rpm\n"
    output = subprocess.check_output(["sed", script], input=text, text=True, env={"LC_ALL": "C"})
    assert output == f"<${{KEY}}> short\nWrote: /{value}.rpm\n"
