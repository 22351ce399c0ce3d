"""From a spec to a signed package that dnf installs."""

import json
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.clients import install_packages, is_signed, list_locations, read_log, run_dnf
from tests.support.daemon import CHROOT, ROOT
from tests.support.polling import wait_until
from tests.support.specs import GATED, render_spec

EXAMPLE = ROOT / "examples/greeting/greeting.spec"
LOG_LINE = re.compile(r"\[\d{4}-\d\d-\d\d \d\d:\d\d:\d\d,\d{3}\]\[(  INFO|WARNING| ERROR)\]\[PID:\d+\] (.*)")
STAGES = [
    "Marking build as starting",
    "Trying to allocate VM",
    "Allocated host ",
    "Allocating ssh connection to builder",
    "Checking that builder machine is OK",
    "Filling build.info file with builder info",
    "Marking build as running",
    "Recording fedora-messaging bus message in build.start (no broker is configured)",
    "Recording fedora-messaging bus message in chroot.start",
    "Starting remote build: rpmbuild",
    "Downloading the builder-live.log file, attempt 1",
    "Downloading results from builder",
    "Releasing VM back to pool",
    "Searching for 'success' file in resultdir",
    "Going to sign pkgs from source: ",
    "signed rpm: /",
    "Sign done",
    "Incremental createrepo run, adding ",
    "Getting build details",
    "Listing built binary packages in /",
    "Built packages:",
    "build details: {'built_packages': 'greeting 1.0\\ngreeting-doc 1.0\\ngreeting-translations 1.0'}",
    "Retrieving pubkey",
    "Added pubkey for user @acme project tools into: /",
    "Finished build: id=",
    "Worker succeeded build, took ",
    "Recording fedora-messaging bus message in build.end",
    "Compressing /",
]


@pytest.fixture(scope="module")
def example(daemon):
    return daemon.run_json("build", "-p", "@acme/tools", EXAMPLE)


def test_dnf_installs_the_example_with_every_signature_checked(example, tmp_path):
    (task,) = example["tasks"]
    assert {"gpgcheck=1", "repo_gpgcheck=1"} <= set(Path(task["repo_file"]).read_text().split())
    root = install_packages(task["repo_file"], tmp_path, "greeting-translations", "greeting-doc")
    assert (root / "usr/share/greeting/cs.txt").read_text() == "Ahoj, světe!\n"
    assert (root / "usr/share/greeting/en.txt").read_text() == "Hello, world!\n"


def test_the_response_describes_the_build(daemon, example):
    (task,) = example["tasks"]
    repo_dir = daemon.state / "results/@acme/tools" / CHROOT
    assert (example["project"], example["state"], task["reason"]) == ("@acme/tools", "succeeded", None)
    assert (task["chroot"], task["repo_dir"]) == (CHROOT, str(repo_dir))
    assert task["result_dir"] == str(repo_dir / f"{example['id']:08}-greeting")
    assert [(each["name"], each["epoch"], each["arch"]) for each in task["packages"]] == [
        ("greeting", None, "noarch"),
        ("greeting", None, "src"),
        ("greeting-doc", None, "noarch"),
        ("greeting-translations", None, "noarch"),
    ]
    assert list(task["stages"]) == ["allocate", "build", "download", "check", "sign", "createrepo"]
    assert daemon.run_json("status", example["id"]) == example


def test_the_result_directory_is_as_copr_leaves_it(daemon, example):
    directory = Path(example["tasks"][0]["result_dir"])
    others = {path.name for path in directory.glob("[!.]*") if path.suffix != ".rpm"}
    logs = {"backend.log.gz", "builder-live.log.gz"}
    provenance = {"provenance.json", "provenance.json.asc"}
    assert others == logs | provenance | {
        "build.info",
        "greeting.spec",
        "results.json",
        "success",
        "summary.json",
    }
    assert {path.stat().st_mode & 0o7777 for path in directory.iterdir()} == {0o644}
    assert (directory / "build.info").read_text() == f"build_id={example['id']}\nbuilder_ip=localhost"
    assert json.loads((directory / "results.json").read_text()) == {
        "packages": example["tasks"][0]["packages"]
    }
    pubkey = directory.parents[1] / "pubkey.gpg"
    assert len(rpms := list(directory.glob("*.rpm"))) == 4
    assert is_signed(pubkey, *rpms)
    assert daemon.run_cli("key", "export", "-p", "@acme/tools").stdout == pubkey.read_text()


def test_backend_log_has_coprs_stages_in_order(daemon, example):
    log = daemon.run_cli("logs", example["id"]).stdout
    assert log == read_log(example["tasks"][0])
    messages = iter(match[2] for line in log.splitlines() if (match := LOG_LINE.fullmatch(line)))
    assert [stage for stage in STAGES if not any(message.startswith(stage) for message in messages)] == []
    assert "Built packages:\ngreeting 1.0\ngreeting-doc 1.0\ngreeting-translations 1.0\n[" in log
    assert f"Finished build: id={example['id']} failed=False timeout=18000 " in log
    assert f"[{example['id']}-{CHROOT}][@acme/tools] greeting-doc 1.0\n" in daemon.read_daemon_log()


def test_a_source_rpm_builds(daemon, example, project):
    (source,) = Path(example["tasks"][0]["result_dir"]).glob("*.src.rpm")
    build = daemon.run_json("build", "-p", project, source)
    assert build["tasks"][0]["packages"] == example["tasks"][0]["packages"]
    assert build["tasks"][0]["result_dir"].endswith("-greeting")


def test_a_side_directory_uses_its_projects_key(daemon, project):
    side, main = (
        Path(daemon.build(render_spec(), name)["repo_dir"]).parent for name in (f"{project}:pr:7", project)
    )
    assert side.name == f"{main.name}:pr:7"
    assert (side / "pubkey.gpg").read_text() == (main / "pubkey.gpg").read_text()


def test_a_project_may_have_any_letter_in_its_name(daemon, tmp_path):
    task = daemon.run_json("build", "-p", "@žáci/ölçü:custom:é", EXAMPLE)["tasks"][0]
    install_packages(task["repo_file"], tmp_path, "greeting")
    assert "<@žáci#ölçü@copr.localhost>" in str(daemon.run_json("key", "list"))
    daemon.run_cli("project", "delete", "@žáci/ölçü")
    assert not Path(task["repo_dir"]).exists()


def test_the_longest_project_name_builds_and_a_longer_one_is_rejected(daemon):
    longest = f"{'ž' * 60}/{'ç' * 59}c"
    assert daemon.build(render_spec(), longest)["state"] == "succeeded"
    assert "longer than 240 bytes" in daemon.run_cli("build", "-p", f"{longest}c", EXAMPLE, status=2).stderr


def test_logs_can_be_followed_while_they_grow(daemon, project):
    build = daemon.submit(render_spec(build=GATED), project)
    chunks, seen = daemon.client.log(build, CHROOT, "builder", follow=True), b""
    while b"\nat the gate\n" not in seen:
        seen += next(chunks)
    task = daemon.get_task(build)
    assert (task["state"], task["stage"]) == ("running", "build")
    assert "Starting remote build" in Path(task["result_dir"], "backend.log").read_text()
    daemon.open_gate()
    assert (seen + b"".join(chunks)).decode() == read_log(daemon.wait(build), "builder-live.log")
    assert b"".join(daemon.client.log(build, CHROOT, "builder", offset=10))[:50] == seen[10:60]


def test_a_log_keeps_bytes_that_are_no_text(daemon, project):
    build = daemon.submit(render_spec(build=r"printf 'a\xfc\xff\x00b\n'"), project)
    assert daemon.run_json("status", build, "--wait")["state"] == "succeeded"
    assert b"\na\xfc\xff\x00b\n" in daemon.run_cli("logs", build, "--builder", text=False).stdout


def test_dnf_orders_absent_zero_and_higher_epochs(daemon, project, tmp_path):
    versions = {"": "2", "Epoch: 0": "3", "Epoch: 3": "1"}
    builds = [
        daemon.submit(render_spec(version=version, tags=tag), project) for tag, version in versions.items()
    ]
    tasks = [daemon.wait(build) for build in builds]
    assert [task["packages"][0]["epoch"] for task in tasks] == [None, 0, 3]
    assert [daemon.client.build(build)["version"] for build in builds] == ["2-1", "0:3-1", "3:1-1"]
    for count, expected in ((1, ["3:1"]), (2, ["0:3", "3:1"]), (3, ["0:2", "0:3", "3:1"])):
        query = ["repoquery", "-q", "--arch=noarch", f"--latest-limit={count}", "--qf=%{epoch}:%{version}\n"]
        assert re.findall(r"(?m)^\d:\d$", run_dnf(tasks[0]["repo_file"], tmp_path, *query).stdout) == expected


@pytest.mark.slow
def test_ten_first_builds_share_one_slow_key_and_one_new_repository(create_daemon, tmp_path):
    slow = tmp_path / "bin/gpg"
    slow.parent.mkdir()
    slow.write_text(
        '#!/bin/sh\ncase "$*" in *gen*key*) echo >>"${0%/*}/generations"; sleep 3;; esac\n'
        'exec /usr/bin/gpg "$@"\n'
    )
    slow.chmod(0o755)
    daemon = create_daemon(pools=[{"name": "local", "capacity": 10}])
    daemon.env["PATH"] = f"{slow.parent}:{daemon.env['PATH']}"
    daemon.start()
    with ThreadPoolExecutor(10) as pool:
        tasks = list(pool.map(lambda number: daemon.build(render_spec(f"p{number}")), range(10)))
    repo_dir = Path(tasks[0]["repo_dir"])
    assert (slow.parent / "generations").read_text() == "\n"
    assert len(list_locations(repo_dir)) == 20
    assert is_signed(repo_dir.parent / "pubkey.gpg", *repo_dir.glob("*/*.rpm"))
    assert len(daemon.run_json("key", "list")) == 1


def test_a_compiled_package_with_a_manual_page_builds(daemon, project, tmp_path):
    (tmp_path / "tool-1").mkdir()
    (tmp_path / "tool-1/tool.c").write_text("int main(void) { return 0; }\n")
    (tmp_path / "tool-1/tool.1").write_text(".TH TOOL 1\n")
    subprocess.run(["tar", "czf", "tool-1.tar.gz", "tool-1"], cwd=tmp_path, check=True)
    (tmp_path / "tool.spec").write_text(
        "Name: tool\nVersion: 1\nRelease: 1%{?dist}\nSummary: Tool\nLicense: MIT\nURL: https://example.org\n"
        "Source0: %{url}/v%{version}#/%{name}-%{version}.tar.gz\n%description\nA tool.\n%prep\n%autosetup\n"
        "%build\n%make_build tool\n%install\ninstall -D tool %{buildroot}%{_bindir}/tool\n"
        "install -Dm644 tool.1 %{buildroot}%{_mandir}/man1/tool.1\n%check\n./tool\n"
        "%files\n%{_bindir}/tool\n%{_mandir}/man1/tool.1.gz\n"
    )
    task = daemon.run_json("build", "-p", project, tmp_path / "tool.spec")["tasks"][0]
    assert task["summary"][0]["phases"] == ["prep", "build", "install", "check", "files"]


def test_a_spec_can_undefine_the_compression_of_manual_pages(daemon, project):
    page = "%{_mandir}/man1/tool.1"
    text = render_spec(tags="%undefine __brp_compress", extra=page)
    task = daemon.build(
        text.replace("%install", f"%install\ninstall -D /etc/hosts %{{buildroot}}{page}"), project
    )
    assert task["state"] == "succeeded", task["reason"]
    assert "brp-compress" not in read_log(task, "builder-live.log")


@pytest.mark.slow
def test_a_command_starts_a_daemon_that_exits_when_idle(create_daemon):
    daemon = create_daemon("a-state-directory-with-a-very-long-name-" * 4)
    assert len(str(daemon.state)) > 150
    with ThreadPoolExecutor(2) as pool:
        builds = list(pool.map(lambda _: daemon.run_json("build", "-p", "acme/tools", EXAMPLE), range(2)))
    assert sorted(build["id"] for build in builds) == [1, 2]
    wait_until(lambda: not Path(f"/proc/{daemon.pid}/cwd").exists())
    assert not list(daemon.state.glob("builders/sandbox-*"))
    assert " ERROR" not in daemon.read_daemon_log()
