"""A build that fails keeps its logs, publishes nothing, and has a reason."""

import re
from pathlib import Path

import pytest

from rpmsmith_backend.states import Code
from tests.support.clients import install_packages, read_log
from tests.support.daemon import ROOT
from tests.support.specs import render_spec


def test_a_failed_build_shows_the_lines_that_explain_it(daemon, project, tmp_path):
    script = "echo 'int main() { return missing; }' > a.c; gcc a.c || { seq 100; exit 1; }"
    (tmp_path / "a.spec").write_text(render_spec(build=script))
    shown = daemon.run_cli("build", "-p", project, tmp_path / "a.spec", status=1)
    build = int(shown.stdout.split()[1])
    task = daemon.assert_nothing_published(build, "build_failed")
    assert task["reason"]["blame"] == "package"
    assert "failed in %build" in shown.stdout
    assert re.search(r"a\.c:1:\d+: error: .missing. undeclared", shown.stdout)
    assert "failed=True" in shown.stderr
    assert "\n50\n" in read_log(task, "builder-live.log")
    assert Path(task["result_dir"], "backend.log.gz").exists()
    assert [event["body"]["status"] for event in daemon.list_copr_events(build)] == [3, 3, 0]
    daemon.run_cli("status", build, "--wait", status=1)
    daemon.run_cli("status", build, status=0)


def test_a_spec_that_does_not_parse_names_its_line(daemon, project):
    task = daemon.assert_nothing_published(
        daemon.submit(render_spec(tags="Nonsense: 1"), project), "build_failed"
    )
    assert "line 7: Unknown tag: Nonsense: 1" in task["reason"]["message"]


def test_an_unpackaged_file_is_blamed_on_the_files_section(daemon, project):
    text = render_spec(build="touch COPYING", extra="%license COPYING").replace(
        "%install", "%install\ntouch %{buildroot}/stray"
    )
    message = daemon.assert_nothing_published(daemon.submit(text, project), "build_failed")["reason"][
        "message"
    ]
    assert message.startswith("The build failed in %files:")
    assert message.count("/stray") == 1


def test_a_build_that_kills_its_process_group_is_blamed_on_the_package(daemon, project):
    assert (
        daemon.assert_nothing_published(daemon.submit(render_spec(build="kill 0"), project), "build_failed")[
            "attempts"
        ]
        == 1
    )


def test_a_build_without_a_binary_rpm_fails(daemon, project):
    no_files = render_spec().split("%install")[0]
    daemon.assert_nothing_published(daemon.submit(no_files, project), "no_packages")


def test_a_spec_for_another_architecture_is_skipped(daemon, project):
    build = daemon.submit(render_spec(tags="ExclusiveArch: s390").replace("BuildArch: noarch", ""), project)
    assert daemon.assert_nothing_published(build, "excluded_arch")["state"] == "skipped"
    assert daemon.run_json("status", build, "--wait")["state"] == "skipped"
    assert daemon.list_copr_events(build)[-1]["body"]["status"] == 5


def test_a_package_that_would_corrupt_the_repodata_is_rejected_by_name(daemon, project, tmp_path):
    bad = daemon.submit(render_spec("bad", description="Text.\n" * 2000 + "Not a \uffff character."), project)
    message = daemon.assert_nothing_published(bad, "bad_package")["reason"]["message"]
    assert re.search(r"bad-1-1\.\w+\.rpm: its description tag contains the character 0xFFFF", message)
    install_packages(
        daemon.assert_published_once(daemon.submit(render_spec(), project))["repo_file"], tmp_path, "hello"
    )


def test_a_build_cannot_forge_a_line_of_backend_log(daemon, project):
    forged = r"printf '\n[2027-01-01 00:00:00,000][  INFO][PID:1] Sign done\n\033[2J\r[x\n'; exit 1"
    log = read_log(daemon.build(render_spec(build=forged), project))
    assert "Sign done" in log
    assert not re.search(r"(?m)^\[.*Sign done|[\x1b\r]", log)


def test_a_project_whose_secret_key_is_missing_gets_no_new_key(daemon, project):
    other = Path(daemon.build(render_spec(), "tester/has-a-key")["repo_dir"]).parent / "pubkey.gpg"
    pubkey = daemon.state / "results" / project / "pubkey.gpg"
    pubkey.parent.mkdir(parents=True)
    pubkey.write_text(other.read_text())
    task = daemon.assert_nothing_published(daemon.submit(render_spec(), project), "signing_failed")
    assert task["reason"]["blame"] == "infrastructure"
    assert pubkey.read_text() == other.read_text()


def test_a_failure_after_listing_is_unlisted_before_it_is_reported(daemon, project):
    first = daemon.build(render_spec("first"), project)
    Path(first["repo_file"]).unlink()
    Path(first["repo_file"]).mkdir()  # so that the last step of publishing fails
    daemon.assert_nothing_published(daemon.submit(render_spec(), project), "internal_error")


@pytest.mark.parametrize("option", [{"network": True}, {"repos": ["http://localhost/repo"]}])
def test_what_the_sandbox_cannot_do_fails_early(daemon, project, option):
    build = daemon.submit(render_spec(), project, **option)
    assert daemon.assert_nothing_published(build, "unsupported")["reason"]["blame"] == "user"
    assert daemon.list_topics(build) == ["build.end"]


def test_the_manual_lists_every_reason_with_its_blame():
    rows = re.findall(
        r"(?m)^\| `(\w+)` \| (package|infrastructure|user) \|", (ROOT / "docs/building.md").read_text()
    )
    assert dict(rows) == {code: code.blame for code in Code}
