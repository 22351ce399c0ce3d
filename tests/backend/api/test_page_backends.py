"""The pages of builds that do not run in a sandbox, and the pages during outages."""

import os
import re
import sys
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect

from rpmsmith_backend.names import RPM_MAGIC
from tests.backend.api.browser import OTHER_CHROOT, download_link
from tests.backend.copr.daemon import open_copr_daemon
from tests.support.daemon import CHROOT, ROOT
from tests.support.http_daemon import HttpDaemonHarness
from tests.support.services import PostgreSQL, Redis
from tests.support.specs import render_spec
from tests.support.ssh_servers import SshServers

pytestmark = pytest.mark.slow


def assert_pages_show_build(page, url, build_id, chroot):
    page.goto(f"{url}/builds/{build_id}?chroot={chroot}")
    expect(page.locator("h1")).to_contain_text("succeeded")
    expect(page.locator("#log")).not_to_be_empty()
    assert download_link(page, "hello-1-1.noarch").startswith(RPM_MAGIC)
    page.locator("#origin").get_by_role("link", name="acme/tools").click()
    page.get_by_role("link", name=chroot, exact=True).click()
    expect(page.locator("[id='package-hello.noarch']")).to_contain_text(re.compile(rf"{build_id}\s*yes"))
    assert f"baseurl={url}/results/acme/tools/{chroot}/".encode() in download_link(
        page, "dnf repository file"
    )


def test_a_copr_build_and_its_source_task(page, tmp_path):
    with open_copr_daemon(tmp_path) as copr:
        url = copr.start().results_url.removesuffix("/results")
        # Not a built-in chroot, whose mirrors the check of the project's page would contact.
        build = copr.frontend.submit(render_spec(), chroots=[OTHER_CHROOT], imported=False)
        copr.wait_for_end(build.source)
        copr.frontend.finish_import(build)
        copr.wait_for_end(build.chroots[OTHER_CHROOT])
        assert_pages_show_build(page, url, build.id, OTHER_CHROOT)
        page.goto(f"{url}/builds/{build.id}")
        page.get_by_role("link", name="srpm-builds").click()
        assert b"hello-1-1.src.rpm" in download_link(page, "Results")


@pytest.mark.parametrize("recipe", ["rpmbuild", "mock"])
def test_a_build_on_an_ssh_host(page, tmp_path, recipe):
    with ExitStack() as stack:
        servers = SshServers(tmp_path / "servers", stack)
        host, chroot = servers.add_server("remote-host"), OTHER_CHROOT if recipe == "mock" else CHROOT
        fake_mock = f"{sys.executable} -IS {ROOT}/tests/worker/builders/fake_mock.py"
        (host.bin / "mock").write_text(f'#!/bin/sh\nHOME={host.dir} exec {fake_mock} "$@"\n')
        (host.bin / "mock").chmod(0o755)
        settings = {
            "root": chroot,
            "dist": "%{nil}",
            "isolation": "nspawn",
            "dnf.conf": "[main]\nreposdir=/dev/null\n",
        }
        (host.dir / f"{chroot}.cfg").write_text(
            "".join(f"config_opts[{k!r}] = {v!r}\n" for k, v in settings.items())
        )
        pool = servers.configure_pool(recipe=recipe, chroots=[chroot])
        daemon = stack.enter_context(HttpDaemonHarness(tmp_path / "daemon", pools=[pool])).start()
        daemon.assert_published_once(build_id := daemon.submit(render_spec(), chroots=[chroot]))
        assert_pages_show_build(page, daemon.url, build_id, chroot)
        page.goto(f"{daemon.url}/builds/{build_id}")
        expect(page.locator("#builder dd")).to_have_text("remote-host in pool remote")
        host.stop()
        daemon.submit(render_spec(), chroots=[chroot])
        page.set_extra_http_headers({"Authorization": f"Bearer {daemon.token}"})
        page.goto(f"{daemon.url}/builders")
        expect(page.locator("#builder-remote-remote-host")).to_contain_text(
            re.compile("down for .* ago: .", re.DOTALL)
        )


def test_a_variant_on_another_machine_has_a_state_and_a_live_log(page, tmp_path):
    with ExitStack() as stack:
        servers = SshServers(tmp_path / "servers", stack)
        ports = {str(servers.add_server(name).port) for name in ("one", "two")}
        pool = servers.configure_pool(capacity=2)
        daemon = stack.enter_context(HttpDaemonHarness(tmp_path / "daemon", pools=[pool])).start()
        paths = [tmp_path / f"v{index}.spec" for index in range(os.process_cpu_count() + 1)]
        for path in paths:
            path.write_text(render_spec(path.stem, build="set +x; echo machine $MACHINE.; sleep 1000"))
        build_id = daemon.run_json("build", "-p", "acme/tools", "--nowait", *paths)["id"]
        page.goto(f"{daemon.url}/builds/{build_id}")
        expect(page.locator("#variants .badge")).to_have_text(["running"] * len(paths))
        for path in paths:
            page.goto(f"{daemon.url}/builds/{build_id}?variant={path.stem}")
            expect(page.locator("#log")).to_contain_text(re.compile(r"machine \d+\."))
            ports -= set(re.findall(r"machine (\d+)", page.inner_text("#log")))
        assert not ports
        for path in ("/", "/builds", "/projects/acme/tools"):
            page.goto(daemon.url + path)
            expect(page.locator("tbody td:first-child")).to_have_text([str(build_id)])


def test_the_pages_during_outages_of_redis_and_of_the_database(page, tmp_path):
    with (
        PostgreSQL() as database,
        Redis() as redis,
        HttpDaemonHarness(tmp_path, database_url=database.url, redis_url=redis.url) as daemon,
    ):
        daemon.start().wait(build_id := daemon.submit(render_spec()))
        paths = ["/", "/builds?search=HELL&state=succeeded", "/builds?state=succeeded", f"/builds/{build_id}"]
        paths += ["/projects?search=ACME", "/projects/acme/tools?search=HELL"]
        assert_pages_show_build(page, daemon.url, build_id, CHROOT)

        redis.stop()
        for path in paths:
            page.goto(daemon.url + path)
            expect(page.locator("main")).to_contain_text("acme/tools")
        page.goto(daemon.url)
        expect(page.locator("main .notice", has_text="Redis")).to_be_visible()
        redis.start()
        expect(page.locator("main .notice", has_text="Redis")).to_have_count(0)

        page.goto(f"{daemon.url}/builds/{build_id}")
        database.stop()
        expect(page.locator("#stale")).to_contain_text("This page is stale: the database is unavailable")
        expect(page.locator("h1")).to_contain_text("succeeded")
        tab = page.context.new_page()
        assert tab.goto(f"{daemon.url}/results/acme/tools/").status == 200
        for path in paths:
            assert tab.goto(daemon.url + path).status == 503
            expect(tab.locator("#error")).to_have_text("the database is unavailable")
        database.start()
        expect(page.locator("#stale")).to_be_hidden()
        expect(tab.locator("#package-table")).to_contain_text("hello")
