"""Packages that rpmbuild accepts and that cannot be installed."""

import subprocess

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from rpmsmith_signer.errors import BadRpm
from rpmsmith_worker.results.file_conflicts import check_file_conflicts
from rpmsmith_worker.results.rpm_checks import inspect_rpm
from rpmsmith_worker.results.shell_scripts import find_macro_command
from tests.support.clients import install_packages
from tests.support.specs import render_spec


@pytest.fixture
def build_rpm(tmp_path):
    def run_rpmbuild(spec):
        directory = tmp_path / spec.split()[1]
        directory.mkdir()
        (directory / "a.spec").write_text(spec)
        command = ["rpmbuild", "-bb", "--quiet", "--define", f"_topdir {directory}", directory / "a.spec"]
        subprocess.run(command, check=True, capture_output=True)
        return next(directory.glob("RPMS/*/*.rpm"))

    return run_rpmbuild


def render_owner(name, tags="", create="echo same >", attributes=""):
    """Return the spec of a package that has /opt/shared, which the shell words `create` make."""
    spec = render_spec(name, tags=tags, extra=f"{attributes} /opt/shared")
    return spec.replace("\n\n%files", f"\n{create} %{{buildroot}}/opt/shared\n\n%files")


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("%systemd_post a.service", "%systemd_post"),
        ("if [ $1 = 1 ]; then\n\t%{_unknown}/bin/tool\nfi", "%{_unknown}"),
        ("true && %first || :\n%second", "%first"),
        ("x=$(%inner)", "%inner"),
        ("LANG=C %tool", "%tool"),
        ('"%{_unknown}/run"', "%{_unknown}"),
        ("LANG=C exec %{_unknown}/x", "%{_unknown}"),
        ("exec 3<>/dev/null\n%first x", "%first"),
        ("cat <<EOF; echo\n%wheel\nEOF\n%second y", "%second"),
        ("exec 3<>/dev/null\necho a \\\n  %b '\n%c'\ncase $1 in\n%d) ;;\nesac", None),
        ("stamp=$(date +%s); printf '%s\\n' \"${stamp%000}\"", None),
        ("cat >/etc/sudoers.d/a <<EOF\n%wheel ALL=ALL\nEOF", None),
        ("echo 'a\n%b'", None),
        ("rpm -q --qf \\\n  %{VERSION} a", None),
        ("# %systemd_post a.service\n:", None),
        ("case $1 in\n%a) : ;;\nesac", None),
        ("echo $((7\n%b))", None),
    ],
)
def test_only_a_macro_in_command_position_is_found(script, expected):
    assert find_macro_command(script.encode()) == expected


@given(st.lists(st.sampled_from([b"%a", b"%{", b"\xff", b"'", b"\n", b" ", b"<<E", b"$(", b")", b";", b"x"])))
@example([b"%a"])
def test_quoting_any_text_hides_its_macros(words):
    text = b"".join(words)
    assert find_macro_command(b"echo '" + text.replace(b"'", b"") + b"'") is None
    assert find_macro_command(text) == "%a" or text != b"%a"


@pytest.mark.parametrize(
    ("section", "kind"),
    [
        ("%preun", "%preun"),
        ("%posttrans -p /bin/bash", "%posttrans"),
        ("%triggerin -- a\n:\n%triggerun -- b", "trigger"),
        ("%transfiletriggerin -- /opt", "transaction file trigger"),
        ("%post -e", None),
        ("%post -p /usr/bin/perl", None),
    ],
)
def test_every_shell_scriptlet_is_checked(build_rpm, section, kind):
    rpm = build_rpm(render_spec(extra=f"{section}\n%undefined_macro a"))
    if kind:
        with pytest.raises(BadRpm, match=f"its {kind} scriptlet would run %undefined_macro as a command"):
            inspect_rpm(rpm)
    else:
        assert inspect_rpm(rpm).has_files


@pytest.mark.parametrize(
    ("first", "second", "difference"),
    [
        ({}, {}, None),
        ({}, {"create": "echo other >"}, "contents"),
        ({}, {"create": "echo other >", "attributes": "%ghost"}, None),
        ({}, {"attributes": "%attr(600, -, -)"}, "modes or owners"),
        ({"create": "mkdir"}, {"create": "mkdir"}, None),
        ({"create": "mkdir"}, {"create": "mkdir", "attributes": "%attr(700, -, -)"}, "modes or owners"),
        ({"create": "ln -s a"}, {"create": "ln -s b"}, "contents"),
    ],
)
def test_a_shared_file_conflicts_if_it_does_for_rpm(build_rpm, tmp_path, first, second, difference):
    rpms = build_rpm(render_owner("a", **first)), build_rpm(render_owner("b", "Requires: a = 1-1", **second))
    command = ["rpm", "--dbpath", tmp_path / "db", "--install", "--test", "--nodeps", "--nosignature", *rpms]
    assert ("conflicts" in subprocess.run(command, capture_output=True, text=True).stderr) == bool(difference)
    if difference:
        with pytest.raises(BadRpm, match=f"both have /opt/shared, with different {difference}"):
            check_file_conflicts(*rpms)
    else:
        check_file_conflicts(*rpms)


@pytest.mark.parametrize(
    ("requires", "is_installable"),
    [
        ("a", True),
        ("a, backend", True),
        ("a, b = 2", True),  # only another repository has that version
        ("a, (b or other)", True),
        ("a, b, /bin/sh", False),
        ("a, (b >= 1 with b < 2)", False),
        ("a, /opt/b/content", False),
        ("a, indirect", False),
    ],
)
def test_only_a_conflict_between_required_packages_is_rejected(build_rpm, requires, is_installable):
    rpms = [
        build_rpm(render_spec("app", tags=f"Requires: {requires}")),
        build_rpm(render_spec("indirect", tags="Requires: b")),
        *(build_rpm(render_owner(name, "Provides: backend", f"echo {name} >")) for name in "ab"),
    ]
    if is_installable:
        check_file_conflicts(*rpms)
    else:
        with pytest.raises(BadRpm, match=r"^app-1-1\.noarch\.rpm cannot .* a-1-1\.noarch\.rpm and b-1-1\."):
            check_file_conflicts(*rpms)


def test_an_uninstallable_build_fails_with_its_cause(daemon, project, tmp_path):
    for spec, cause in (
        (render_spec(tags=f"Epoch: {2**31}"), "its epoch 2147483648 is above 2147483647"),
        (render_spec(extra="%post\n%undefined_macro"), "hello-1-1.noarch.rpm: its %post scriptlet would run"),
    ):
        task = daemon.assert_nothing_published(daemon.submit(spec, project), "bad_package")
        assert cause in task["reason"]["message"]

    (tmp_path / "a.spec").write_text(render_owner("a"))
    (tmp_path / "b.spec").write_text(render_owner("b", "Requires: a", "echo other >"))
    build = daemon.run_json("build", "-p", project, tmp_path / "a.spec", tmp_path / "b.spec", status=1)
    assert (
        "both have /opt/shared"
        in daemon.assert_nothing_published(build["id"], "bad_package")["reason"]["message"]
    )

    task = daemon.build(render_spec(tags=f"Epoch: {2**31 - 1}"), project)
    install_packages(task["repo_file"], tmp_path / "root", "hello")


def test_a_scriptlet_that_an_empty_macro_leaves_invalid_is_rejected(build_rpm):
    rpm = build_rpm(render_spec(extra="%pre\nif [ $1 = 1 ]; then\n%{?unknown}\nfi"))
    with pytest.raises(BadRpm, match=r"%pre scriptlet is not a valid shell script.*line 3: syntax error"):
        inspect_rpm(rpm)
