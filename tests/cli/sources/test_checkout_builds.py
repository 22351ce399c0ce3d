"""Directories and URLs, from the command to dnf."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.support.clients import install_packages, run_dnf
from tests.support.daemon import CHROOT, ROOT, RPMSMITH
from tests.support.git_repository import GitRepository, write_files
from tests.support.http_daemon import HttpDaemonHarness
from tests.support.specs import render_spec

SPEC = render_spec(
    tags="Source0: http://127.0.0.1:1/v%{version}.tar.xz\nSource1: http://127.0.0.1:1/v%{version}.tar.xz.asc",
    content="$(cat text)",
    extra="%prep\n%autosetup -n upstream-%{version}",
)


def query_rpm(build, template):
    (rpm,) = Path(build["tasks"][0]["result_dir"]).glob("*.noarch.rpm")
    return subprocess.run(["rpm", "-qp", "--qf", template, rpm], capture_output=True, text=True).stdout


def test_a_later_commit_upgrades_the_earlier_one(daemon, project, tmp_path):
    repository = GitRepository(tmp_path / "tool", {"packaging/hello.spec": SPEC, "text": "first"})
    build = json.loads(daemon.run_cli("build", "-p", project, "--json", ".", cwd=repository.path).stdout)
    root = install_packages(build["tasks"][0]["repo_file"], tmp_path / "root", "hello")
    assert (root / "opt/hello/content").read_text() == "first\n"
    commit = repository.commit({"text": "second"})
    url = repository.path.as_uri()
    build = daemon.run_json("build", "-p", project, f"{url}#main")
    assert run_dnf(build["tasks"][0]["repo_file"], root, "upgrade").returncode == 0
    assert (root / "opt/hello/content").read_text() == "second\n"

    revision = {"commit": commit, "url": url, "ref": "main", "spec": "packaging/hello.spec", "dirty": False}
    assert (build["labels"], build["tasks"][0]["summary"][0]["revision"]) == ({"commit": commit}, revision)
    assert build["version"] == query_rpm(build, "%{evr}")
    assert f"hello: {commit} of {url}\n" in daemon.run_cli("status", build["id"]).stdout


@pytest.mark.slow
def test_a_builder_evaluates_the_versions_that_rpmautospec_needs(daemon, project, tmp_path):
    text = render_spec(
        version=f"%(touch {tmp_path}/ran 2>/dev/null; echo %{{number}})", extra="%changelog\n%autochangelog"
    )
    text = "%include %{_sourcedir}/number.inc\n" + text.replace("Release: 1", "Release: %autorelease -b 10")
    repository = GitRepository(tmp_path / "tool", {"hello.spec": text, "number.inc": "%global number 1\n"})
    repository.commit({"number.inc": "%global number 2\n"}, "Update")
    repository.commit(message="Rebuild")
    build = daemon.run_json("build", "-p", project, repository.path)
    assert build["version"] == query_rpm(build, "%{evr}") == "2-11"
    names = query_rpm(build, "[%{changelogname}\n]").splitlines()
    assert [name.split()[-1] for name in names] == ["2-11", "2-10", "1-10"]
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_arguments_of_every_kind_make_one_build(daemon, project, site, tmp_path):
    def render(name):
        return render_spec(name, tags="Source0: data", content="$(cat %{SOURCE0})")

    for name, directory in (
        ("plain", "plain"),
        ("remote", "site"),
        ("packed", "packed"),
        ("listed", "site/x"),
    ):
        write_files(tmp_path / directory, {f"{name}.spec": render(name), "data": name})
    write_files(tmp_path, {"SPECS/specfile": render("tree"), "SOURCES/data": "tree"})
    write_files(tmp_path, {"a.toml": f"variants = [{{ spec = '{site.url}/x/listed.spec' }}]"})
    macros = [f"-D_topdir {tmp_path}/top", f"-D_sourcedir {tmp_path}/packed"]
    subprocess.run(["rpmbuild", "-bs", *macros, tmp_path / "packed/packed.spec"], check=True)
    (tmp_path / "top/SRPMS/packed-1-1.src.rpm").rename(site.directory / "packed.srpm")
    arguments = ["plain", "SPECS/specfile", f"{site.url}/remote.spec", f"{site.url}/packed.srpm", "a.toml"]
    build = json.loads(daemon.run_cli("build", "-p", project, "--json", *arguments, cwd=tmp_path).stdout)
    names = ["plain", "tree", "remote", "packed", "listed"]
    root = install_packages(build["tasks"][0]["repo_file"], tmp_path / "root", *names)
    assert [(root / f"opt/{name}/content").read_text().strip() for name in names] == names


def read_github_scripts():
    steps = yaml.safe_load((ROOT / "examples/ci/github-actions.yml").read_text())["jobs"]["build"]["steps"]
    return [step["run"] for step in steps if "rpmsmith " in step.get("run", "")]


def read_gitlab_scripts():
    job = yaml.safe_load((ROOT / "examples/ci/gitlab-ci.yml").read_text())["rpm"]
    return ["\n".join(job[key]) for key in ("script", "after_script")]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("read_scripts", "run_variable", "request_variable"),
    [
        (read_github_scripts, "GITHUB_RUN_ID", "PULL_REQUEST"),
        (read_gitlab_scripts, "CI_JOB_ID", "CI_MERGE_REQUEST_IID"),
    ],
)
def test_the_example_jobs_build_and_download(tmp_path, read_scripts, run_variable, request_variable):
    repository = GitRepository(tmp_path / "tool", {"hello.spec": SPEC, "text": "first"})
    with HttpDaemonHarness(tmp_path / "daemon") as daemon:
        token = daemon.start().run_cli("token", "create", "ci", "--owner", "acme").stdout.strip()
        env = {"RPMSMITH_URL": daemon.url, "RPMSMITH_TOKEN": token, "PROJECT": "acme/tools", "CHROOT": CHROOT}
        env |= {
            "PATH": f"{Path(RPMSMITH).parent}:{os.environ['PATH']}",
            "HOME": str(tmp_path),
            "RUNNER_TEMP": ".",
        }

        def run_job(run_id, pull_request):
            directory = tmp_path / run_id
            repository.run_git("clone", "-q", ".", directory)
            variables = env | {run_variable: run_id, request_variable: pull_request}
            scripts = (["bash", "-ec", script] for script in read_scripts())
            statuses = [subprocess.run(script, cwd=directory, env=variables).returncode for script in scripts]
            return statuses, {path.suffix for path in (directory / "rpms").iterdir()}

        assert run_job("1", "") == run_job("2", "7") == ([0, 0], {".rpm"})
        repository.commit({"hello.spec": SPEC.replace("%build", "%build\nfalse")})
        assert run_job("3", "8") == ([1, 0], {".log"})
        projects = [build["project"] for build in daemon.client.builds()["builds"]]
        assert projects == ["acme/tools:pr:8", "acme/tools:pr:7", "acme/tools"]
