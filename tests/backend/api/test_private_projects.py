"""A private project is visible only with a token for its owner."""

import base64
import json
import os
import re
import shutil
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

from rpmsmith_backend.chroots.definition import ChrootDefinition
from rpmsmith_backend.errors import BadRequest, Forbidden, NotFound
from rpmsmith_backend.request import BuildRequest, Variant
from tests.backend.api.nginx import Nginx
from tests.createrepo.reference_tools import run_zypper
from tests.support.clients import install_packages, run_dnf
from tests.support.daemon import CHROOT
from tests.support.http_daemon import HttpDaemonHarness, send_request
from tests.support.polling import wait_until
from tests.support.specs import GATED, render_spec

SECRET = re.compile(rb"covert")  # in the names of the private project and of its package
PAGES = (
    *("/", "/builds", "/builds?search=cov", "/builds?state=succeeded", "/builds?project={owner}/{name}"),
    "/builds?search=cov&state=succeeded",
    *(
        "/builds/{build_id}",
        "/builds/{build_id}/log",
        "/builds/{build_id}/log?variant=a",
        "/builders",
        "/api",
    ),
    *("/projects", "/projects?search=cov", "/projects/{owner}/{name}", "/projects/{owner}/{name}?chroot=a"),
    *("/metrics", "/results/", "/results/{owner}/", "/private/"),
)
FILES = (
    "/results/{owner}/{name}/pubkey.gpg",
    "/private/{owner}/{name}/pubkey.gpg",
    "/private/{owner}/{name}/",
)


@pytest.fixture(scope="module")
def private(http_daemon):
    client = http_daemon.client
    http_daemon.run_cli("project", "set", "initech/covert", "--private")
    build_id = http_daemon.submit(render_spec("covert-tool"), "initech/covert", labels={"ticket": "covert"})
    task = http_daemon.assert_published_once(build_id)
    action = client.act("POST", "/projects/initech/covert/prune", {"days": 1})
    wait_until(lambda: any(row["project"] == "initech/covert" for row in client.list_usage("project")))
    return SimpleNamespace(
        build_id=build_id,
        action_id=action["id"],
        task=task,
        reader=client.create_token("initech-reader", ["initech"], read_only=True)["secret"],
        outsider=client.create_token("outsider", ["outsider"])["secret"],
    )


def create_basic_header(password):
    return f"Basic {base64.b64encode(f'token:{password}'.encode()).decode()}"


def list_requests(http_daemon, build_id, action_id, name):
    """Yield a request for each operation of the OpenAPI document, also with each of its filters."""
    values = {
        "owner": "initech",
        "name": name,
        "build_id": build_id,
        "action_id": action_id,
        "chroot": CHROOT,
    }
    values |= {"host": "host", "upload_id": "0" * 32, "evaluation_id": build_id}
    filters = {"project": f"initech/{name}", "owner": "initech", "build": build_id, "by": "project"}
    filters |= {"package": f"{name}-tool", "label": f"ticket={name}"}
    bodies = {"fork": {"destination": "outsider/copy"}, "set_visibility": {"private": False}}
    bodies["promote"] = {"builds": [build_id]}
    for template, operations in http_daemon.get("/api/v1/openapi.json").json()["paths"].items():
        path = template.replace("logs/{name}", "logs/builder").format_map(values)  # fails on a new parameter
        for method, operation in operations.items():
            if operation["operationId"] not in ("upload", "stream_events"):
                body = bodies.get(operation["operationId"], {}) if method in ("post", "put") else None
                yield method.upper(), path, body
                for parameter in operation.get("parameters", ()):
                    if parameter["in"] == "query" and parameter["name"] in filters:
                        yield method.upper(), f"{path}?{parameter['name']}={filters[parameter['name']]}", body
    yield from (("GET", template.format_map(values), None) for template in (*PAGES, *FILES))


@pytest.mark.parametrize("caller", ["anonymous", "outsider"])
def test_no_route_tells_a_private_project_from_a_missing_one(http_daemon, private, caller):
    headers = {"Authorization": f"Bearer {private.outsider}"} if caller == "outsider" else {}
    existing = list(list_requests(http_daemon, private.build_id, private.action_id, "covert"))
    missing = list(list_requests(http_daemon, 987654, 987654, "absent"))
    assert len(existing) > 50
    for request, control in zip(existing, missing, strict=True):
        response, expected = (
            send_request(http_daemon.connect(), *each, **headers) for each in (request, control)
        )
        if request == control:
            assert request[1] == "/api/v1/audit" or not SECRET.search(response.body), request
        else:
            texts = (re.sub(rb"covert|absent|\d+", b"", each.body) for each in (response, expected))
            assert (response.status, next(texts)) == (expected.status, next(texts)), request
    audit = send_request(http_daemon.connect(), "GET", "/api/v1/audit", **headers).json()
    assert {entry["token"] for entry in audit.get("entries", ())} <= {"outsider"}


def test_a_read_only_token_sees_the_project_and_changes_nothing(http_daemon, private):
    revealing_paths = set()
    for method, path, body in list_requests(http_daemon, private.build_id, private.action_id, "covert"):
        header = create_basic_header(private.reader)
        response = send_request(http_daemon.connect(), method, path, body, Authorization=header)
        assert method == "GET" or response.status == 403, path
        if response.status == 200 and SECRET.search(response.body):
            revealing_paths.add(path.removeprefix("/api/v1"))
    assert revealing_paths >= {
        "/",
        "/builds",
        "/builds?search=cov",
        f"/builds/{private.build_id}/log",
        "/projects?search=cov",
        "/projects/initech/covert",
        "/metrics",
        "/projects",
        "/events",
        "/projects/initech/covert/packages",
        "/audit",
        "/usage?by=project",
    }


def test_the_event_stream_omits_private_events(http_daemon, private):
    public_id = http_daemon.submit(render_spec(), "initech/open")
    for token, expected_ids in ((None, {public_id}), (private.reader, {public_id, private.build_id})):
        seen_ids = set()
        with closing(http_daemon.create_client(token).follow_events()) as events:
            while public_id not in seen_ids:
                seen_ids.add(next(events)["body"].get("build"))
        assert seen_ids & {public_id, private.build_id} == expected_ids


def test_no_file_is_in_the_public_tree(http_daemon, private):
    assert not [path for path in (http_daemon.state / "results").rglob("*") if "covert" in path.name]
    assert Path(private.task["result_dir"]).is_relative_to(http_daemon.state / "private")
    assert (http_daemon.state / "private").stat().st_mode & 0o077 == 0


def test_dnf_and_zypper_install_with_a_token(http_daemon, private, tmp_path):
    path = private.task["repo_file_url"].removeprefix(http_daemon.url)
    assert http_daemon.get(path).headers["WWW-Authenticate"] == 'Basic realm="rpmsmith"'
    text = http_daemon.get(path, Authorization=f"Bearer {private.reader}").body.decode()
    (repo_file := tmp_path / "a.repo").write_text(text)
    assert "401" in run_dnf(repo_file, tmp_path / "root", "install", "covert-tool").stderr
    repo_file.write_text(f"{text}username=token\npassword={private.reader}\n")
    assert (install_packages(repo_file, tmp_path / "root", "covert-tool") / "opt/covert-tool").exists()
    url = private.task["repo_url"].replace("://", f"://token:{private.reader}@")
    key = SimpleNamespace(public=Path(private.task["repo_dir"]).parent / "pubkey.gpg")
    run_zypper(tmp_path / "suse", url, "install", "--download-only", "covert-tool", key=key)
    assert list((tmp_path / "suse").rglob("covert-tool-1-1.noarch.rpm"))


def test_the_code_in_the_repo_file_gives_access_to_only_that_public_key(http_daemon, private):
    path = private.task["repo_file_url"].removeprefix(http_daemon.url)
    text = http_daemon.get(path, Authorization=f"Bearer {private.reader}").body.decode()
    key_path, query = re.search(rf"(?m)^gpgkey={http_daemon.url}(.+)(\?.+)$", text).groups()
    assert b"PGP PUBLIC KEY" in http_daemon.get(key_path + query).body
    other_key_path = key_path.replace("covert", "other")
    for each in (
        key_path,
        f"{key_path}{query}0",
        f"{key_path}?access=%C3%A9",
        path + query,
        other_key_path + query,
    ):
        assert http_daemon.get(each).status == 401


@pytest.mark.slow
def test_without_results_url_the_served_repo_file_has_the_code_too(tmp_path):
    with HttpDaemonHarness(tmp_path) as daemon:
        del daemon.config["results_url"]
        daemon.configure(private_by_default=True)
        repo_file = Path(daemon.start().build(render_spec())["repo_file"])
        response = daemon.get(
            f"/{repo_file.relative_to(daemon.state)}", Authorization=f"Bearer {daemon.token}"
        )
        (key_path,) = re.findall(rf"(?m)^gpgkey={daemon.url}(.+)$", response.body.decode())
        assert b"PGP PUBLIC KEY" in daemon.get(key_path).body


@pytest.mark.slow
def test_a_browser_logs_in_behind_nginx(http_daemon, private, browser):
    with Nginx(http_daemon) as nginx:
        credentials = {"username": "token", "password": private.reader}
        page = browser.new_context(http_credentials=credentials, ignore_https_errors=True).new_page()
        assert page.goto(f"{nginx.url}/builds/{private.build_id}").status == 404
        page.get_by_role("link", name="Log in").click()
        page.wait_for_url(f"{nginx.url}/")
        assert page.goto(f"{nginx.url}/builds/{private.build_id}").status == 200
        page.locator("#log").get_by_text("Wrote:").wait_for()
        page.locator("dd").get_by_role("link", name="Results").click()
        page.get_by_role("link", name="covert-tool-1-1.noarch.rpm").wait_for()


def test_a_browsers_stored_password_authorizes_no_change(http_daemon):
    header = create_basic_header(http_daemon.token)
    assert (
        http_daemon.call_api("POST", "/resume", Authorization=header, Origin="https://a.test").status == 401
    )
    assert http_daemon.call_api("POST", "/resume", Authorization=header).status == 200


def test_a_proxys_password_and_a_token_can_be_sent_together(http_daemon, private):
    path, header = f"/api/v1/builds/{private.build_id}", create_basic_header("for the proxy")
    assert http_daemon.get("/api/v1/builds", Authorization=header).status == 200
    assert "token is unknown or revoked" in http_daemon.get(path, Authorization=header).json()["error"]
    assert http_daemon.get(path, Authorization=header, X_Rpmsmith_Token=private.reader).status == 200


def test_a_revoked_token_stops_working_at_once(http_daemon, private):
    headers = {"Authorization": f"Bearer {http_daemon.client.create_token('brief', ['initech'])['secret']}"}
    assert http_daemon.get("/private/initech/covert/pubkey.gpg", **headers).status == 200
    http_daemon.client.revoke_token("brief")
    assert http_daemon.get("/private/initech/covert/pubkey.gpg", **headers).status == 401


def test_a_revocation_ends_a_stream_of_an_idle_log(workerless_daemon):
    workerless_daemon.run_cli("project", "set", "idle/log", "--private")
    secret = workerless_daemon.client.create_token("idle-follower", ["idle"])["secret"]
    build_id = workerless_daemon.submit(render_spec(), "idle/log")
    path = f"/api/v1/builds/{build_id}/tasks/{CHROOT}/logs/builder?follow=true"
    with closing(workerless_daemon.connect()) as connection:
        connection.request("GET", path, headers={"Authorization": f"Bearer {secret}"})
        response = connection.getresponse()
        workerless_daemon.client.revoke_token("idle-follower")
        assert (response.status, response.read()) == (200, b"")
    workerless_daemon.client.cancel(build_id)


def test_a_revocation_ends_a_stream_of_the_daemons_log(http_daemon):
    client = http_daemon.create_client(http_daemon.client.create_token("follower", [])["secret"])
    chunks = client.stream("/log", follow=True)
    next(chunks)
    http_daemon.client.revoke_token("follower")
    http_daemon.client.act("PUT", "/projects/initech/later/visibility", {"private": True})
    http_daemon.build(render_spec(), "initech/later")
    assert b"initech/later" not in b"".join(chunks)


def test_a_chroot_shows_a_private_repository_only_to_its_owner(http_daemon, private):
    key = (Path(private.task["repo_dir"]).parent / "pubkey.gpg").read_text()
    name = f"internal-1-{CHROOT.rpartition('-')[2]}"
    http_daemon.client.add_chroot(ChrootDefinition(name, [private.task["repo_url"]], [key], ["base"]))
    try:
        assert not SECRET.search(http_daemon.get("/api/v1/chroots").body)
        assert SECRET.search(http_daemon.get("/api/v1/chroots", X_Rpmsmith_Token=private.reader).body)
    finally:
        http_daemon.client.remove_chroot(name)


def test_another_owner_cannot_build_on_a_private_project(http_daemon, private):
    client = http_daemon.create_client(private.outsider)
    upload = client.upload([render_spec().encode()], filename="a.spec")["id"]
    for options, error in (
        ({"after": private.build_id}, NotFound),
        ({"repos": [private.task["repo_url"]]}, Forbidden),
        ({"repos": [Path(private.task["repo_dir"]).as_uri()]}, Forbidden),
    ):
        with pytest.raises(error):
            client.submit(BuildRequest("outsider/thief", upload, [Variant("a.spec")], **options))


def test_a_fork_is_private_and_stays_so_after_its_deletion(http_daemon, private):
    http_daemon.run_cli("project", "fork", "initech/covert", "initech/covert-fork")
    assert http_daemon.client.get_project("initech/covert-fork")["repositories"][0]["url"].count("/private/")
    http_daemon.client.set_visibility("initech/release", private=False)
    fork = ("project", "fork", "initech/covert-fork", "initech/release")
    assert "pass --public" in http_daemon.run_cli(*fork, status=2).stderr
    http_daemon.run_cli("project", "delete", "initech/covert-fork")
    assert http_daemon.client.get_project("initech/covert-fork")["private"]
    with pytest.raises(BadRequest, match="set that of initech/covert"):
        http_daemon.client.set_visibility("initech/covert:pr:7", private=False)


def test_a_project_moves_between_the_trees_and_installs_from_both(http_daemon, tmp_path):
    client, project = http_daemon.client, "mover/tools"
    build_ids = [
        http_daemon.submit(render_spec("side"), f"{project}:pr:7"),
        http_daemon.submit(render_spec("preview"), project, devel=True),
    ]
    assert [http_daemon.wait(build_id)["state"] for build_id in build_ids] == ["succeeded"] * 2
    running = http_daemon.submit(render_spec("running", build=GATED), project)
    http_daemon.wait_for_gate(running)
    action = client.call("PUT", f"/projects/{project}/visibility", {"private": True})
    assert http_daemon.get(f"/api/v1/builds/{running}").status == 404
    later = http_daemon.submit(render_spec("later"), project)
    http_daemon.open_gate()
    assert "/private/" in http_daemon.assert_published_once(later)["result_url"]
    assert client.call("GET", f"/actions/{action['id']}")["state"] == "succeeded"
    assert not (http_daemon.state / "results/mover").exists()

    def install_preview(name, credentials=""):
        wait_until(
            lambda: not http_daemon.execute_sql("SELECT 1 FROM actions WHERE state IN ('pending', 'running')")
        )
        text = Path(http_daemon.get_task(build_ids[1])["repo_file"]).read_text()
        (tmp_path / "a.repo").write_text(text + credentials)
        assert (install_packages(tmp_path / "a.repo", tmp_path / name, "preview") / "opt/preview").exists()

    install_preview("private", f"username=token\npassword={http_daemon.token}\n")
    assert "is public, at" in http_daemon.run_cli("project", "set", project, "--public").stdout
    install_preview("public")
    assert not (http_daemon.state / "private/mover").exists()
    for build_id in (build_ids[0], running, later):
        http_daemon.assert_published_once(build_id)


@pytest.mark.slow
@pytest.mark.xdist_group("broker")
def test_private_by_default_with_a_broker_and_after_a_restore(create_daemon, broker, tmp_path):
    broker.bind_queue("private")
    bus = {"config": broker.write_config(tmp_path / "bus.toml", "private")}
    daemon = create_daemon(bus=bus, private_by_default=True).start()
    daemon.run_cli("project", "set", "acme/open", "--public")
    daemon.run_cli("backup", tmp_path / "backup.zip")
    for project in ("acme/covert", "acme/open"):
        daemon.build(render_spec(), project)

    def drain_queue():
        wait_until(lambda: not daemon.client.overview()["unsent_messages"])
        return json.dumps([body for _, _, body in broker.drain_queue("private")])

    daemon.client.resend()
    assert "open" in (text := drain_queue()) and "covert" not in text
    daemon.configure(bus=bus | {"private_projects": True}, private_by_default=False)
    daemon.run_cli("reload")
    daemon.client.resend()
    assert "covert" in drain_queue()

    daemon.stop()
    os.rename(daemon.state / "db", tmp_path / "db")
    # A copy of the results that was made without deleting still has the project in the public tree.
    shutil.copytree(daemon.state / "private/acme/covert", daemon.state / "results/acme/covert", symlinks=True)
    (daemon.state / "results/acme/covert:pr:1").mkdir()
    (daemon.state / "private").chmod(0o755)
    daemon.run_cli("restore", tmp_path / "backup.zip")
    projects = daemon.start().client.list_projects()
    assert {each["name"]: each["private"] for each in projects} == {"acme/covert": True, "acme/open": False}
    wait_until(lambda: os.listdir(daemon.state / "results/acme") == ["open"])
    assert sorted(os.listdir(daemon.state / "private/acme")) == ["covert", "covert:pr:1"]
    assert (daemon.state / "private").stat().st_mode & 0o077 == 0
