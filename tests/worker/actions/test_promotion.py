"""`promote`, and that neither it nor a fork copies a build twice."""

from pathlib import Path

import pytest

from rpmsmith_backend.errors import BadRequest, Conflict, Forbidden, NotFound, RpmsmithError
from rpmsmith_backend.message_schemas import BuildFinishedV1
from rpmsmith_signer.header import open_package
from tests.support.chroots import TEST_CHROOT, configure_chroot
from tests.support.clients import install_packages, is_signed, list_locations
from tests.support.daemon import CHROOT
from tests.support.fault_injection import configure_faulty_pool, inject_fault
from tests.support.http_daemon import HttpDaemonHarness
from tests.support.polling import wait_until
from tests.support.ready_rpms import add_rpms, create_rpm, list_problems
from tests.support.replay import select_bodies
from tests.support.specs import render_spec


def read_unsigned_part(task):
    (rpm,) = Path(task["result_dir"]).glob("*.rpm")
    with open_package(rpm) as package:
        return rpm.read_bytes()[package.header_start :]


def list_directories(daemon, project):
    return sorted(path.name for path in (daemon.state / "results" / project).glob("*/0*"))


def test_builds_are_promoted_with_their_dependencies_and_only_once(daemon, tmp_path):
    client, testing, stable = daemon.client, "release/testing", "release/stable"
    library = add_rpms(daemon, testing, create_rpm(tmp_path, "lib"))
    app = add_rpms(
        daemon, testing, create_rpm(tmp_path, "app", requires=["lib = 1-1"]), labels={"commit": "abc"}
    )
    error = daemon.run_cli("promote", app["id"], "--to", stable, status=1).stderr
    assert "nothing provides lib = 1-1 needed by app-1-1.noarch" in error and "--force" in error
    assert not (daemon.state / "results" / stable).exists() and not client.builds(stable)["builds"]

    result = daemon.run_json("promote", app["id"], library["id"], "--to", stable)
    assert [(each["source"], each["new"]) for each in result["builds"]] == [
        (library["id"], True),
        (app["id"], True),
    ]
    copy = client.build(result["builds"][1]["id"])
    (task,) = copy["tasks"]
    assert (copy["project"], copy["state"], copy["labels"], task["uninstallable"]) == (
        stable,
        "succeeded",
        {"commit": "abc"},
        [],
    )
    assert task["result_dir"] in daemon.run_cli("status", copy["id"]).stdout
    assert read_unsigned_part(task) == read_unsigned_part(app["tasks"][0])
    assert not is_signed(
        daemon.state / "results" / testing / "pubkey.gpg", *Path(task["result_dir"]).glob("*.rpm")
    )
    assert (install_packages(task["repo_file"], tmp_path / "root", "app") / "opt/lib/content").exists()

    directories = list_directories(daemon, stable)
    assert client.promote([app["id"]], stable)["builds"] == [{**result["builds"][1], "new": False}]
    assert client.promote([copy["id"]], testing)["builds"][0]["id"] == app["id"]
    assert client.act("POST", f"/projects/{testing}/fork", {"destination": stable})["result"]["copied"] == 0
    assert list_directories(daemon, stable) == directories
    (message,) = (body for body in select_bodies(client.events()) if body["project"] == stable)
    assert (message["cause"], sorted(rpm["name"] for rpm in message["added"])) == ("promote", ["app", "lib"])
    events = [each for each in client.events() if each["body"].get("project") == stable]
    assert [(each["topic"], each["body"]["build"], each["body"]["labels"]) for each in events[1:]] == [
        ("rpmsmith.build.finished", result["builds"][0]["id"], {}),
        ("rpmsmith.build.finished", copy["id"], {"commit": "abc"}),
    ]
    BuildFinishedV1(body=events[-1]["body"]).validate()
    entries = [each for each in client.list_audit_entries(stable) if each["operation"] == "promote"]
    assert [each["outcome"] for each in entries] == ["succeeded", "succeeded", "failed"]


def test_a_fork_copies_only_the_builds_that_the_destination_lacks(daemon, project, tmp_path):
    def fork_project():
        return daemon.client.act("POST", f"/projects/{project}/fork", {"destination": f"{project}:copy"})[
            "result"
        ]["copied"]

    add_rpms(daemon, project, create_rpm(tmp_path, "tool"))
    assert [fork_project(), fork_project()] == [1, 0]
    add_rpms(daemon, project, create_rpm(tmp_path, "tool", content="a rebuild of the same version"))
    assert [fork_project(), fork_project()] == [1, 0]
    assert len(list_directories(daemon, f"{project}:copy")) == 2


@pytest.mark.slow
def test_a_forced_promotion_is_reported_by_later_checks(daemon, project, tmp_path):
    add_rpms(daemon, project, create_rpm(tmp_path, "lib"), create_rpm(tmp_path, "unrelated"))
    app = add_rpms(daemon, project, create_rpm(tmp_path, "app", requires=["lib"]), devel=True)
    warning = daemon.run_cli("promote", app["id"], "--to", "forced/stable", "--force").stderr
    assert "nothing provides lib" in warning
    (check,) = daemon.client.check_project("forced/stable")["chroots"]
    (task,) = daemon.client.builds("forced/stable")["builds"][0]["tasks"]
    assert (
        list(list_problems(check["uninstallable"])) == ["app"]
        and task["uninstallable"] == check["uninstallable"]
    )
    assert "unrelated" not in Path(task["repo_dir"], ".rpmsmith-provided").read_text()


@pytest.mark.slow
def test_a_rebuild_replaces_its_version_unless_that_breaks_another_package(daemon, project, tmp_path):
    def read_listed_content():
        repo_dir = daemon.state / "results" / stable / CHROOT
        href = next(href for href in list_locations(repo_dir) if "/lib-" in href)
        return read_unsigned_part({"result_dir": (repo_dir / href).parent})

    client, stable = daemon.client, "rebuilds/stable"
    first, second, third = (
        add_rpms(daemon, project, create_rpm(tmp_path, "lib", content=content, provides=provides))
        for content, provides in (("a", ["abi"]), ("b", ["abi"]), ("c", []))
    )
    add_rpms(daemon, stable, create_rpm(tmp_path, "app", requires=["abi"]))
    assert client.promote([second["id"]], stable)["copied"] == 1
    assert client.promote([first["id"], second["id"]], stable)["copied"] == 0
    assert read_listed_content() == read_unsigned_part(second["tasks"][0])
    for build in (first, second):
        assert client.promote([build["id"]], stable)["copied"] == 1
        assert read_listed_content() == read_unsigned_part(build["tasks"][0])
    with pytest.raises(RpmsmithError, match=r"app-1-1\.noarch cannot be installed"):
        client.promote([third["id"]], stable)


@pytest.mark.slow
def test_tokens_privacy_and_states_limit_a_promotion(tmp_path):
    with HttpDaemonHarness(tmp_path / "daemon") as daemon:
        daemon.start().client.set_visibility("acme/secret", private=True)
        public, private = (
            add_rpms(daemon, name, create_rpm(tmp_path, name[5:]))["id"]
            for name in ("acme/open", "acme/secret")
        )
        daemon.wait(failed := daemon.submit(render_spec(build="false"), "acme/open"))
        acme, bob = (
            daemon.create_client(daemon.client.create_token(name, [name])["secret"])
            for name in ("acme", "bob")
        )
        for client, ids, project, error, message in (
            (bob, [public], "acme/stable", Forbidden, "not for acme"),
            (bob, [public, private], "bob/stable", NotFound, f"no build {private}"),
            (acme, [private], "acme/open", Conflict, "--public"),
            (acme, [public], "acme/open", BadRequest, "already a build of"),
            (acme, [public, failed], "acme/stable", Conflict, f"build {failed} is failed"),
        ):
            with pytest.raises(error, match=message):
                client.promote(ids, project)
        assert [each["name"] for each in daemon.client.list_projects()] == ["acme/open", "acme/secret"]
        assert bob.build(bob.promote([public], "bob/stable")["builds"][0]["id"])["token"] == "bob"
        assert acme.promote([public, private], "acme/stable")["copied"] == 2
        assert acme.get_project("acme/stable")["private"]
        assert acme.promote([private], "acme/open", public=True)["copied"] == 1


@pytest.mark.slow
def test_every_chroot_is_promoted_or_none(create_daemon, tmp_path):
    def count_listed(project):
        return [len(list_locations(daemon.state / "results" / project / chroot)) for chroot in chroots]

    chroots = sorted((CHROOT, TEST_CHROOT))
    daemon = create_daemon(pools=[configure_faulty_pool()], chroots=[configure_chroot()]).start()
    client = daemon.client
    build = add_rpms(daemon, "acme/testing", create_rpm(tmp_path, "app"), chroots=chroots)

    # The second chroot fails after the first has been published.
    (daemon.state / "results/acme/blocked").mkdir()
    (daemon.state / "results/acme/blocked" / chroots[1]).touch()
    with pytest.raises(RpmsmithError, match=chroots[1]):
        client.promote([build["id"]], "acme/blocked")
    assert count_listed("acme/blocked") == [0, 0] and not list_directories(daemon, "acme/blocked")
    assert not client.builds("acme/blocked")["builds"]

    for index, step in enumerate(("after signature", "before announce", "after apply")):
        fault, project = inject_fault(daemon, f"kill {step}"), f"acme/killed{index}"
        assert client.promote([build["id"]], project)["builds"][0]["chroots"] == chroots
        assert not fault.exists() and count_listed(project) == [1, 1]
        assert len(list_directories(daemon, project)) == 2 and len(client.builds(project)["builds"]) == 1

    (rpm,) = Path(build["tasks"][1]["result_dir"]).glob("*.rpm")
    rpm.write_bytes(rpm.read_bytes()[:-4] + b"XXXX")
    with pytest.raises(RpmsmithError, match="does not match its"):
        client.promote([build["id"]], "acme/corrupt")
    assert count_listed("acme/corrupt") == [0, 0]
    wait_until(lambda: not any(daemon.state.glob("staging/*")))
