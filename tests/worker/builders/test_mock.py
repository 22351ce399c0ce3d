"""The mock recipe on an SSH host, with a fake mock."""

import sys
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import pytest

from tests.support.clients import list_locations
from tests.support.daemon import DaemonHarness
from tests.support.debugging_specs import assert_causes_are_named, assert_launcher_applies, assert_shell_works
from tests.support.polling import find_free_port, wait_until
from tests.support.provenance import select_dependencies, verify_provenance
from tests.support.specs import render_spec
from tests.support.ssh_servers import SshServers

ONE, TWO, SIMPLE, MIRRORLESS, ALIAS, MISSING = CHROOTS = [
    f"{name}-1-x86_64" for name in ("one", "two", "simple", "mirrorless", "alias", "missing")
]


@pytest.fixture(scope="module")
def installation(tmp_path_factory):
    directory, port = tmp_path_factory.mktemp("mock"), find_free_port()
    with ExitStack() as stack:
        ssh_servers = SshServers(directory / "machines", stack)
        host = ssh_servers.add_server("host")
        fake_mock = f"{sys.executable} -IS {Path(__file__).with_name('fake_mock.py')}"
        (host.bin / "mock").write_text(f'#!/bin/sh\nHOME={host.dir} exec {fake_mock} "$@"\n')
        (host.bin / "mock").chmod(0o755)
        for chroot in CHROOTS[:-2]:
            mirror = f"[base]\nbaseurl=file://{directory}/none\nskip_if_unavailable=0\n"
            settings = {
                "root": chroot,
                "dist": f".{chroot[:3]}",
                "isolation": "simple" if chroot == SIMPLE else "nspawn",
                "dnf.conf": "[main]\nreposdir=/dev/null\n" + mirror * (chroot == MIRRORLESS),
            }
            (host.dir / f"{chroot}.cfg").write_text(
                "".join(f"config_opts['{name}'] = '''{value}'''\n" for name, value in settings.items())
            )
        (host.dir / ".config/mock").mkdir(parents=True)
        pool = ssh_servers.configure_pool(
            recipe="mock", chroots=CHROOTS, capacity=2, share_hosts=True, set_aside=0.01
        )
        address = {"listen": f"127.0.0.1:{port}", "results_url": f"http://127.0.0.1:{port}/results"}
        daemon = stack.enter_context(
            DaemonHarness(directory / "daemon", pools=[pool], limits={"attempts": 1}, **address)
        )
        yield SimpleNamespace(
            daemon=daemon.start(), ssh_servers=ssh_servers, port=port, home=host.dir, roots=host.dir / "roots"
        )


def test_a_package_builds_on_the_one_before_it(installation, project):
    user = render_spec("user", tags="BuildRequires: base", build="grep -x '10 it.s' /opt/base/content")
    assert installation.daemon.build(user, project, chroots=[ONE])["reason"]["code"] == "missing_dependency"

    base = render_spec("base", tags="%bcond_with a\n%bcond_without b", content='"%{with a}%{with b} %word"')
    options = {"with_options": ["a"], "without_options": ["b"], "defines": {"word": "it's"}}
    task = installation.daemon.build(base, project, chroots=[ONE], **options)
    assert [Path(path).name for path in list_locations(task["repo_dir"])] == [
        "base-1-1.noarch.rpm",
        "base-1-1.src.rpm",
    ]
    assert {"root.log", "rpmbuild.log"} <= {path.name for path in Path(task["result_dir"]).iterdir()}
    root = select_dependencies(verify_provenance(task["result_dir"]), "build-root")
    assert root.keys() == {"bash-5.3.0-2.fc43.x86_64"}

    srpm = next(Path(installation.daemon.build(user, project, chroots=[ONE])["result_dir"]).glob("*.src.rpm"))
    repo = f"http://127.0.0.1:{installation.port}/results/{project}/{ONE}"
    elsewhere = installation.daemon.run_json("build", "-p", "other/project", "-r", ONE, "--repo", repo, srpm)
    assert elsewhere["state"] == "succeeded"


def test_a_dnf_message_that_the_package_prints_is_not_a_missing_dependency(installation, project):
    text = render_spec(build="echo No match for argument: a, nothing provides b; false")
    assert installation.daemon.build(text, project, chroots=[ONE])["reason"]["code"] == "build_failed"


def test_the_network_is_off_unless_requested(installation, project):
    call = render_spec(build=f"bash -c 'echo >/dev/tcp/127.0.0.1/{installation.port}'")
    reason = installation.daemon.build(call, project, chroots=[ONE])["reason"]
    assert reason["message"].startswith("The build failed in %build:")
    assert reason["message"].endswith("(%build)") and reason["message"].count("Bad exit status") == 1
    assert "Traceback" not in reason["message"]

    reason = installation.daemon.build(call, project, chroots=[SIMPLE])["reason"]
    assert reason["code"] == "unsupported" and "systemd-nspawn" in reason["message"]
    assert installation.daemon.build(call, project, chroots=[SIMPLE], network=True)["state"] == "succeeded"


def test_the_ssh_users_configuration_cannot_enable_the_network(installation, project):
    user_config = installation.home / ".config/mock.cfg"
    user_config.write_text("config_opts['rpmbuild_networking'] = True\n")
    try:
        task = installation.daemon.build(
            render_spec(build=f"bash -c ': </dev/tcp/127.0.0.1/{installation.port}'"), project, chroots=[ONE]
        )
    finally:
        user_config.unlink()
    assert task["state"] == "failed" and "Connection refused" in task["reason"]["message"]


@pytest.mark.parametrize("directory", [".config/mock", "."])
def test_a_chroot_may_be_an_include_of_another(installation, project, directory):
    """As epel-9 is, for which mock's manual has the user choose a distribution."""
    config = installation.home / directory / f"{ALIAS}.cfg"
    config.write_text(f"include('{TWO}.cfg')\nconfig_opts['dnf.conf'] += '\\nbest=1\\n'")
    try:
        task = installation.daemon.build(render_spec(build="[ %dist = .two ]"), project, chroots=[ALIAS])
    finally:
        config.unlink()
    assert task["state"] == "succeeded", task["reason"]


def test_variants_find_their_inputs_in_several_chroots(installation, project, tmp_path):
    (tmp_path / "třee").mkdir()
    (tmp_path / "třee/.hidden").write_text("prebuilt\n")
    for name, mount_point in {"a": "%{tree}", "b": "/srv/it's here"}.items():
        text = render_spec(name, build=f'grep prebuilt "{mount_point}/.hidden"').replace(
            "Release: 1", "Release: 1%dist"
        )
        (tmp_path / f"{name}.spec").write_text(text)
    (tmp_path / "build.toml").write_text(
        'binary_only = true\ninputs = [{path = "třee", macro = "tree", at = "/srv/it\'s here"}]\n'
        'variants = [{spec = "a.spec"}, {spec = "b.spec"}]\n'
    )
    build = installation.daemon.run_json(
        "build", "-p", project, "-r", ONE, "-r", TWO, tmp_path / "build.toml"
    )
    assert [[Path(path).name for path in list_locations(task["repo_dir"])] for task in build["tasks"]] == [
        [f"a-1-1.{dist}.noarch.rpm", f"b-1-1.{dist}.noarch.rpm"] for dist in ("one", "two")
    ]


def test_a_cancel_keeps_a_failed_chroot_failed_and_scrubs_the_other(installation, project):
    text = render_spec(build="[ %dist = .two ]; echo at the gate; sleep 600")
    build_id = installation.daemon.submit(text, project, chroots=[TWO, ONE])

    def get_states():
        return {task["chroot"]: task["state"] for task in installation.daemon.client.build(build_id)["tasks"]}

    wait_until(lambda: get_states() == {ONE: "failed", TWO: "running"} and any(installation.roots.iterdir()))
    installation.daemon.run_cli("cancel", build_id)
    installation.daemon.wait(build_id)
    assert get_states() == {ONE: "failed", TWO: "canceled"}
    wait_until(installation.ssh_servers.is_clean)
    assert not any(installation.roots.iterdir())


@pytest.mark.parametrize(
    ("chroot", "words"), [(MISSING, "Could not find required config"), (MIRRORLESS, "repository base")]
)
def test_a_builder_that_lacks_something_is_blamed(installation, project, chroot, words):
    reason = installation.daemon.build(render_spec(tags="BuildRequires: any"), project, chroots=[chroot])[
        "reason"
    ]
    assert reason["blame"] == "infrastructure" and words in reason["message"]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('defines = {x = "{{ 1 }}"}', "the {{ in the macro x"),
        ('inputs = [{path = "tree", at = "/srv/{#"}]', "the {# in the input"),
        ('inputs = [{path = "tree", at = "/usr/bin/"}]', "which mock itself uses"),
    ],
)
def test_what_mock_would_misread_is_rejected(installation, project, tmp_path, line, words):
    (tmp_path / "tree").mkdir()
    (tmp_path / "a.spec").write_text(render_spec())
    (tmp_path / "build.toml").write_text(f'{line}\nvariants = [{{spec = "a.spec"}}]\n')
    task = installation.daemon.run_json("build", "-p", project, "-r", ONE, tmp_path / "build.toml", status=1)[
        "tasks"
    ][0]
    assert task["reason"]["code"] == "unsupported" and words in task["reason"]["message"]


def test_a_builder_reads_a_private_project_only_while_its_task_runs(installation, project):
    daemon = installation.daemon
    daemon.client.set_visibility(project, private=True)
    base = daemon.build(render_spec("base"), project, chroots=[ONE])
    user = render_spec("user", tags="BuildRequires: base", build="test -e /opt/base/content")
    assert daemon.build(user, project, chroots=[ONE])["state"] == "succeeded"
    query = "SELECT 'task-' || id || '-' || json_extract(record, '$.secret') FROM tasks ORDER BY id DESC"
    request = Request(
        base["repo_file_url"], headers={"Authorization": f"Bearer {daemon.execute_sql(query)[0][0]}"}
    )
    with pytest.raises(HTTPError, match="401") as error:
        urlopen(request)
    error.value.close()


@pytest.mark.slow
def test_rpm_runs_through_the_launcher(installation, project, tmp_path):
    assert_launcher_applies(installation.daemon, project, tmp_path, "-r", ONE)


@pytest.mark.slow
def test_specs_are_evaluated_and_chained_in_mock_roots(installation, project, tmp_path):
    tags = "BuildRequires: virtual(base)\nSource0: data%{dist}"
    (tmp_path / "user.spec").write_text(
        render_spec("user", tags=tags, build="cmp %{SOURCE0} /opt/base/content")
    )
    (tmp_path / "base.spec").write_text(render_spec("base", tags="Provides: virtual(base)"))
    (tmp_path / "data.x").write_text("hello\n")
    arguments = ["-p", project, "-r", ONE, "-D", "dist .x", "--chain", "user.spec", "base.spec"]
    installation.daemon.run_cli("build", *arguments, cwd=tmp_path)
    assert not any(installation.roots.iterdir())


@pytest.mark.slow
def test_a_shell_enters_the_kept_chroot(installation, project):
    assert_causes_are_named(installation.daemon, project, chroots=[ONE])
    installation.daemon.run_cli("release", assert_shell_works(installation.daemon, project, chroots=[ONE]))
    wait_until(lambda: installation.ssh_servers.is_clean() and not any(installation.roots.iterdir()))
