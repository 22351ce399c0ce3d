"""`add`: ready RPMs as a build."""

from pathlib import Path

import pytest

from rpmsmith_backend.errors import BadRequest
from rpmsmith_backend.request import BuildRequest, Variant
from rpmsmith_signer.header import open_package
from tests.support.chroots import configure_chroot
from tests.support.clients import install_packages, read_log
from tests.support.daemon import CHROOT
from tests.support.fault_injection import configure_faulty_pool, inject_fault
from tests.support.ready_rpms import add_rpms, create_rpm
from tests.support.results_trees import take_snapshot
from tests.support.specs import GATED, render_spec

PROJECT = "vendor/tools"


def test_rpms_are_signed_and_published_and_the_inputs_stay_unchanged(daemon, tmp_path):
    (inputs := tmp_path / "inputs").mkdir()
    app = create_rpm(inputs, "app", requires=["lib = 1-1"])
    library = create_rpm(inputs, "lib").rename(inputs / "download (1)")
    before = take_snapshot(inputs)
    build = daemon.run_json("add", "-p", PROJECT, "--label", "vendor=acme", app, library, inputs)
    task = daemon.assert_published_once(build["id"])
    assert (build["package"], build["version"], build["labels"]) == ("app", "1-1", {"vendor": "acme"})
    assert list(task["stages"]) == ["check", "sign", "createrepo"] and task["uninstallable"] == []
    assert "download (1) is added as lib-1-1.noarch.rpm" in read_log(task, "builder-live.log")
    assert take_snapshot(inputs) == before
    assert (install_packages(task["repo_file"], tmp_path / "root", "app") / "opt/lib/content").exists()
    daemon.assert_published_once(daemon.client.retry(build["id"])["id"])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-10], "truncated"),
        (lambda data: data[:200], "truncated"),
        (lambda data: b"<html>", "not an RPM"),
    ],
)
def test_the_client_rejects_an_incomplete_rpm_before_it_sends_anything(daemon, tmp_path, damage, message):
    (broken := tmp_path / "broken.rpm").write_bytes(damage(create_rpm(tmp_path, "app").read_bytes()))
    with pytest.raises(BadRequest, match=f"broken.rpm: .*{message}"):
        daemon.client.add("vendor/untouched", [create_rpm(tmp_path, "lib"), broken])
    assert not daemon.client.builds("vendor/untouched")["builds"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, "either variants or rpms"),
        ({"rpms": ["a.rpm"], "nocheck": True}, "nocheck does not apply"),
        ({"rpms": ["b.rpm"]}, "no file 'b.rpm'"),
        ({"rpms": ["../a.rpm"]}, "outside the upload"),
        ({"rpms": ["a.rpm"], "variants": [Variant("a.rpm")]}, "binary RPM"),
        ({"rpms": ["a.rpm"], "chroots": ["fedroa-1-x86_64"]}, "unknown chroot"),
    ],
)
def test_an_invalid_request_is_rejected(daemon, tmp_path, keys, message):
    upload = daemon.client.upload([create_rpm(tmp_path, "a").read_bytes()], filename="a.rpm")
    with pytest.raises(BadRequest, match=message):
        daemon.client.submit(BuildRequest("vendor/untouched", upload["id"], **keys))


def corrupt_payload(rpm):
    rpm.write_bytes(rpm.read_bytes()[:-4] + b"XXXX")
    return rpm


def set_name(rpm, name):
    with open_package(rpm) as package:
        old, start = package.get_nevra().name.encode(), package.header_start
    data = rpm.read_bytes()
    rpm.write_bytes(data[:start] + data[start:].replace(old + b"\0", name + b"\0", 1))
    return rpm


@pytest.mark.parametrize(
    ("create", "code", "message"),
    [
        (lambda path: corrupt_payload(create_rpm(path, "b")), "bad_package", "b-1-1.noarch.rpm: the payload"),
        (
            lambda path: create_rpm(path, "a", content="other"),
            "duplicate_package",
            "both are a-1-1.noarch.rpm",
        ),
        (lambda path: create_rpm(path, "b", arch="sparc64"), "unsupported", "is for sparc64"),
        (
            lambda path: set_name(create_rpm(path, "abcd"), b"../b"),
            "bad_package",
            "invalid file name '../b-1",
        ),
    ],
)
def test_one_bad_rpm_publishes_none(daemon, tmp_path, create, code, message):
    build = daemon.client.add(PROJECT, [create_rpm(tmp_path, "a"), create(tmp_path)])
    assert message in daemon.assert_nothing_published(build["id"], code)["reason"]["message"]


@pytest.mark.slow
def test_each_chroot_gets_its_architecture_and_needs_no_builder(create_daemon, tmp_path):
    chroots = [configure_chroot(name=f"testdistro-1-{arch}") for arch in ("aarch64", "s390x", "i386")]
    pool = {"name": "local", "driver": "sandbox", "chroots": [CHROOT], "capacity": 1}
    daemon = create_daemon(chroots=chroots, pools=[pool]).start()
    daemon.wait_for_gate(daemon.submit(render_spec(build=GATED)))
    rpms = [create_rpm(tmp_path, "app", arch=arch) for arch in ("aarch64", "i686")]
    build = add_rpms(daemon, PROJECT, *rpms, chroots=[each["name"] for each in chroots], devel=True)
    assert [(task["state"], [rpm["arch"] for rpm in task["packages"]]) for task in build["tasks"]] == [
        ("succeeded", ["aarch64"]),
        ("skipped", []),
        ("succeeded", ["i686"]),
    ]
    assert [rpm["arch"] for rpm in daemon.client.list_packages(PROJECT, devel=True)] == ["aarch64", "i686"]
    assert [task["uninstallable"] for task in build["tasks"]] == [[], None, []]


@pytest.mark.slow
def test_a_killed_worker_publishes_the_rpms_once(create_daemon, tmp_path):
    daemon = create_daemon(pools=[configure_faulty_pool()]).start()
    for index, step in enumerate(("before sign", "after signature", "after move", "after apply")):
        fault = inject_fault(daemon, f"kill {step}")
        build = daemon.client.add(PROJECT, [create_rpm(tmp_path, f"{name}{index}") for name in "ab"])
        task = daemon.assert_published_once(build["id"])
        assert not fault.exists() and len(list(Path(task["result_dir"]).glob("*.rpm"))) == 2


@pytest.mark.slow
def test_a_retry_of_what_has_failed_adds_the_rpms_to_every_chroot(create_daemon, tmp_path):
    chroots = [configure_chroot(name=f"testdistro-1-{arch}") for arch in ("aarch64", "s390x")]
    daemon, names = create_daemon(chroots=chroots).start(), [each["name"] for each in chroots]
    (obstacle := daemon.state / "results" / PROJECT / names[1]).parent.mkdir(parents=True)
    obstacle.touch()
    build = daemon.client.wait(daemon.client.add(PROJECT, [create_rpm(tmp_path, "a")], chroots=names)["id"])
    assert [task["state"] for task in build["tasks"]] == ["succeeded", "failed"]
    obstacle.unlink()
    retry = daemon.client.wait(daemon.client.retry(build["id"], failed=True)["id"])
    assert daemon.client.promote([retry["id"]], "vendor/stable")["builds"][0]["chroots"] == names
    definition = daemon.client.get_provenance(retry["id"], names[0])["predicate"]["buildDefinition"]
    assert definition["internalParameters"].items() >= {("retryOf", build["id"]), ("reusesResults", False)}
