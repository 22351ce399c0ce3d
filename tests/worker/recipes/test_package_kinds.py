"""Specs and source RPMs that rpmbuild accepts, although they are not conventional."""

import subprocess
from pathlib import Path

import pytest

from rpmsmith_backend.request import BuildRequest, Variant
from tests.support.clients import install_packages
from tests.support.specs import render_spec


def build_file(daemon, project, name, content):
    upload = daemon.client.upload([content], filename=name)["id"]
    return daemon.assert_published_once(
        daemon.client.submit(BuildRequest(project, upload, [Variant(name)]))["id"]
    )


def test_autorelease_without_git_history_rises_with_each_build(daemon, project):
    text = render_spec(extra="%changelog\n%autochangelog").replace("Release: 1", "Release: %autorelease")
    for spec, template in (
        (text, "1.{}"),
        (text.replace("%autorelease", "%autorelease -p -b 3 -e beta -s git1"), "0.3.{}.beta.git1"),
    ):
        build_id = daemon.submit(spec, project)
        task = daemon.assert_published_once(build_id)
        assert task["packages"][0]["release"] == template.format(build_id)
    (rpm,) = Path(task["result_dir"]).glob("*.noarch.rpm")
    assert f"rpmsmith\n- Build {build_id}\n" in subprocess.getoutput(f"rpm -qp --changelog {rpm}")


@pytest.mark.slow
def test_a_source_rpm_builds_whatever_its_spec_is_named_and_its_lead_says(daemon, project, tmp_path):
    (tmp_path / "specfile").write_text(render_spec(build="true"))
    subprocess.run(["rpmbuild", "-bs", f"-D_topdir {tmp_path}", "specfile"], cwd=tmp_path, check=True)
    content = bytearray((tmp_path / "SRPMS/hello-1-1.src.rpm").read_bytes())
    content[6:8] = bytes(2)
    task = build_file(daemon, project, "hello-1-1.src.rpm", bytes(content))
    assert (Path(task["result_dir"]) / "specfile.spec").is_file()


@pytest.mark.slow
def test_the_source_rpm_of_cpack_builds(daemon, project, tmp_path):
    (tmp_path / "data.txt").write_text("data")
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.20)\nproject(tool VERSION 1.0 LANGUAGES NONE)\n"
        "install(FILES data.txt DESTINATION share/tool)\nset(CPACK_SOURCE_GENERATOR RPM)\ninclude(CPack)\n"
    )
    subprocess.run(["cmake", "-B", "b", "."], cwd=tmp_path, check=True)
    subprocess.run(["cpack", "--config", "CPackSourceConfig.cmake"], cwd=tmp_path / "b", check=True)
    task = build_file(daemon, project, "tool-1.0-1.src.rpm", (tmp_path / "b/tool-1.0-1.src.rpm").read_bytes())
    root = install_packages(task["repo_file"], tmp_path / "root", "tool")
    assert [path.read_text() for path in root.rglob("share/tool/data.txt")] == ["data"]
