"""How `rpmsmith build` validates its arguments and collects the sources."""

import functools
import http.server
import re
import threading
from pathlib import Path

import pytest

from tests.support.clients import install_packages
from tests.support.daemon import CHROOT
from tests.support.specs import render_spec


def read_installed_content(task, tmp_path):
    return (install_packages(task["repo_file"], tmp_path / "root", "hello") / "opt/hello/content").read_text()


def render_spec_with_source(source, tags=""):
    return render_spec(tags=f"{tags}\nSource0: {source}", content="$(cat %{SOURCE0})")


@pytest.mark.parametrize(
    ("files", "arguments", "message"),
    [
        ({}, ["missing.spec"], "missing.spec: no such file"),
        ({"a.txt": "text"}, ["a.txt"], "a.txt is not a spec"),
        ({"a.spec": "Dear reader"}, ["a.spec"], "a.spec is not a spec"),
        ({"a.spec": ""}, ["a.spec"], "a.spec is not a spec"),
        ({"a.spec": render_spec().encode("utf-16")}, ["a.spec"], "UTF-16"),
        ({"a.src.rpm": "text"}, ["a.src.rpm"], "a.src.rpm: not an RPM"),
        ({"a.spec": render_spec_with_source("%{name}-%{version}.tar")}, ["a.spec"], "needs hello-1.tar"),
        ({"a.spec": render_spec_with_source("%(touch ran; echo b).tar")}, ["a.spec"], "needs b.tar"),
        ({"a.spec": render_spec()}, ["a.spec", "--sources", "nowhere"], "nowhere is not a directory"),
        (
            {"a.spec": render_spec()},
            ["a.spec", "-r", "plan9-1-mips"],
            f"'plan9-1-mips'; the choices are: {CHROOT}",
        ),
        ({"a.spec": render_spec()}, ["a.spec", "-p", "../x"], "'../x' is not a project name"),
        ({"a.spec": render_spec()}, ["a.spec", "-p", "a/.."], "is not a project name"),
        ({"a.spec": render_spec()}, ["a.spec", "--define", "alone"], "NAME VALUE"),
        ({"a.spec": render_spec()}, ["a.spec", "--define", "a-b c"], "should be a macro's name"),
        ({"a.spec": render_spec()}, ["a.spec", "--timeout", "0"], "timeout"),
        ({"a.spec": render_spec()}, ["a.spec", "--timeout", "999999"], "limits.max_timeout"),
        ({"a.spec": render_spec()}, ["a.spec", "--after", "987654"], "there is no build 987654"),
        ({"a.spec": render_spec()}, ["a.spec", "--tag", "gpu"], "has the tags gpu"),
        ({"a.spec": render_spec()}, ["a.spec", "--input", "/a/../b=."], "not a plain absolute path"),
        ({"a.toml": "[[variants]]\nspecs = 'a'"}, ["a.toml"], "did you mean variants.spec?"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_rejected_with_its_cause(daemon, tmp_path, files, arguments, message):
    for name, content in files.items():
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    result = daemon.run_cli("build", "-p", "tester/refused", "--json", *arguments, cwd=tmp_path, status=2)
    assert message in result.stderr
    assert result.stdout == ""
    assert sorted(path.name for path in tmp_path.iterdir()) == sorted(files)
    assert daemon.client.builds("tester/refused")["builds"] == []


def test_a_binary_rpm_is_rejected(daemon, project):
    (binary,) = Path(daemon.build(render_spec(), project)["result_dir"]).glob("*.noarch.rpm")
    assert "is a binary RPM" in daemon.run_cli("build", "-p", project, binary, status=2).stderr


def test_a_spec_with_a_bom_and_crlf_builds(daemon, project, tmp_path):
    text = "\ufeff\n\n" + render_spec_with_source("café.txt").replace("Name:", "NAME :")
    (tmp_path / "Héllo World.SPEC").write_bytes(text.replace("\n", "\r\n").encode())
    (tmp_path / "café.txt").write_text("crème")
    task = daemon.run_json("build", "-p", project, tmp_path / "Héllo World.SPEC")["tasks"][0]
    assert task["result_dir"].endswith("-hello")
    assert read_installed_content(task, tmp_path) == "crème\n"


def test_only_the_files_that_a_spec_names_are_sent(daemon, project, tmp_path):
    conditional = (
        "%bcond_with extra\n%if %{with extra}\nSource1: extra\n%endif\n%if %(echo 1)\nSource2: shell\n%endif"
    )
    text = render_spec(tags=f"Source0: %{{flavour}}\n{conditional}", content="$(ls %{_sourcedir})")
    for name in ("a.spec", "sweet", "extra", "shell", "secret"):
        (tmp_path / name).write_text(text)
    build = daemon.run_json(
        "build", "-p", project, "--define", "flavour sweet", "--with", "extra", tmp_path / "a.spec"
    )
    assert read_installed_content(build["tasks"][0], tmp_path) == "extra shell sweet\n"


def test_a_sources_directory_excludes_the_state_and_the_configuration(daemon, project, tmp_path):
    (daemon.dir / "a.spec").write_text(render_spec(content="$(ls %{_sourcedir})"))
    task = daemon.run_json("build", "-p", project, "--sources", daemon.dir, daemon.dir / "a.spec")["tasks"][0]
    assert read_installed_content(task, tmp_path) == "a.spec daemon.out\n"


def test_a_define_is_not_evaluated_by_a_shell(daemon, project, tmp_path):
    value = '\'; touch /tmp/x; "$(id)" `id`'
    (tmp_path / "a.spec").write_text(render_spec(description="%{text}"))
    task = daemon.run_json("build", "-p", project, "--define", f"text {value}", tmp_path / "a.spec")["tasks"][
        0
    ]
    assert value.encode() in next(Path(task["result_dir"]).glob("*.noarch.rpm")).read_bytes()


def test_the_client_downloads_a_missing_source(daemon, project, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/v1").write_text("fetched")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "site")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"URL: http://127.0.0.1:{server.server_port}"
        (tmp_path / "a.spec").write_text(render_spec_with_source("%{url}/v%{version}#/%{name}.txt", url))
        (tmp_path / "b.spec").write_text(render_spec_with_source("%{url}/v2", url))
        task = daemon.run_json("build", "-p", project, tmp_path / "a.spec")["tasks"][0]
        stderr = daemon.run_cli("build", "-p", project, tmp_path / "b.spec", status=2).stderr
        server.shutdown()
    assert read_installed_content(task, tmp_path) == "fetched\n"
    assert "/v2: HTTP Error 404" in stderr


def test_all_configuration_errors_are_reported_at_once(create_daemon):
    daemon = create_daemon(
        limits={"log_sise": 1, "timeout": "soon"}, per_owner=3, pools=[{"name": "a", "driver": "cloud"}]
    )
    for command in ("serve", "status"):
        lines = daemon.run_cli(command, status=2).stderr.splitlines()
        assert all("rpmsmith.toml: " in line for line in lines)
        assert [line.split("rpmsmith.toml: ")[1][:60] for line in lines] == [
            "pools[0]: unknown driver 'cloud'; choose from sandbox, ssh, ",
            "limits.timeout: Input should be a valid integer, unable to p",
            "limits.log_sise: unknown key; did you mean limits.log_size?",
            "per_owner: unknown key; did you mean scheduling.per_owner?",
        ]


@pytest.mark.parametrize(
    "macro", ["_rpmdir ../", "_rpmdir %{_topdir}/out", "_topdir %(echo $HOME)/rpmbuild", "_srcrpmdir /tmp"]
)
def test_a_spec_may_set_its_output_directories(daemon, project, macro):
    build_id = daemon.submit(render_spec(tags=f"%define {macro}"), project)
    assert len(daemon.assert_published_once(build_id)["packages"]) == 2


def test_the_dist_macro_is_defined(daemon, project):
    text = render_spec().replace("Release: 1", "Release: 1%{dist}")
    assert re.fullmatch(r"1(\.\w+)?", daemon.build(text, project)["packages"][0]["release"])


def test_a_nosrc_rpm_builds_with_its_sources(daemon, project, tmp_path):
    (tmp_path / "a.spec").write_text(render_spec_with_source("secret\nNoSource: 0"))
    (tmp_path / "secret").write_text("kept apart")
    first = daemon.run_json("build", "-p", project, tmp_path / "a.spec")["tasks"][0]
    (nosrc,) = Path(first["result_dir"]).glob("*.nosrc.rpm")
    assert (
        read_installed_content(
            daemon.run_json("build", "-p", project, "--sources", tmp_path, nosrc)["tasks"][0], tmp_path
        )
        == "kept apart\n"
    )


def test_an_on_demand_daemon_restarts_when_the_configuration_changes(create_daemon, tmp_path):
    daemon = create_daemon()
    assert daemon.run_json("status")["draining"] is False
    daemon.configure(limits={"max_timeout": 5})
    (tmp_path / "a.spec").write_text(render_spec())
    assert (
        "at most 5 "
        in daemon.run_cli("build", "-p", "a/b", "--timeout=6", tmp_path / "a.spec", status=2).stderr
    )
    assert "No such file" in daemon.run_cli("status", "--config=missing.toml", status=2).stderr
    daemon.start().configure(limits={})
    assert "restart it" in daemon.run_cli("status").stderr


def test_an_on_demand_daemon_exits_successfully_if_another_holds_the_lock(daemon):
    assert daemon.run_cli("serve", "--on-demand").stderr == ""


def test_a_local_command_rejects_a_daemon_url(daemon):
    assert (
        "own host"
        in daemon.run_cli("sign", "--url=http://localhost:1", "-p", "a/b", "a.rpm", status=2).stderr
    )
