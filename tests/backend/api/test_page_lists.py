"""The front page, the lists, and what keeps a page current."""

import os
import re
import signal

import pytest
from playwright.sync_api import expect

from tests.backend.api.browser import OTHER_CHROOT, wait_for_refresh
from tests.support.daemon import CHROOT
from tests.support.specs import GATED, render_spec

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cancel_builds")]


def occupy_other_pool(site):
    site.wait_for_gate(build_id := site.submit(render_spec("blocker", build=GATED), chroots=[OTHER_CHROOT]))
    return build_id


def test_more_tabs_than_connections_load_and_update(site, page):
    ids = [occupy_other_pool(site), *(site.submit(render_spec(), chroots=[OTHER_CHROOT]) for _ in range(7))]
    tabs = [page.context.new_page() for _ in ids]
    for tab, build_id in zip(tabs, ids, strict=True):
        tab.goto(f"{site.url}/builds/{build_id}")
    expect(tabs[0].locator("#log")).to_contain_text("at the gate")
    for build_id in reversed(ids):
        site.client.cancel(build_id)
    for tab in tabs:
        expect(tab.locator("h1")).to_contain_text("canceled")


def test_builds_are_found_by_a_part_of_a_name_in_any_case(site, page):
    site.client.call("POST", "/drain")
    greeter, other, accented = (
        str(site.submit(render_spec(name), project))
        for name, project in (("greeter", "findme/tools"), ("b", "findme/tools:pr:7"), ("c", "Émile/a"))
    )
    page.goto(f"{site.url}/builds")
    for text, expected in {
        "GREET": [greeter],
        "findme": [other, greeter],
        " FINDME/tools ": [other, greeter],
        ":pr:7": [other],
        "émile": [accented],
        "f%me": [],
    }.items():
        page.get_by_label("Package or project").fill(text)
        with page.expect_navigation():
            page.get_by_role("button", name="Filter").click()
        expect(page.locator("tbody td:first-child")).to_have_text(expected)


def test_the_waiting_tasks_are_in_the_order_of_starting_and_all_are_linked(site, page):
    occupy_other_pool(site)
    chroots = [CHROOT, OTHER_CHROOT]
    ids = [site.submit(render_spec(), "first/a", chroots=chroots) for _ in range(10)]
    late = site.submit(render_spec(), "second/a", chroots=[OTHER_CHROOT])
    urgent = site.submit(render_spec(), "third/a", chroots=[OTHER_CHROOT], priority=1)
    page.goto(site.url)
    expect(page.locator("#waiting h2")).to_contain_text("the first 10 of 12", timeout=150_000)
    expect(page.locator("#waiting td:first-child")).to_have_text([*map(str, (urgent, late, *ids[:8]))])
    page.get_by_role("link", name="the first 10 of 12").click()
    expect(page.locator("tbody .badge")).to_have_text(["pending"] * 12)


def test_a_complete_list_links_no_further_tasks_that_are_private(site, page):
    site.client.call("POST", "/drain")
    site.run_cli("project", "set", "hidden/queue", "--private")
    for project in ("hidden/queue", "visible/queue"):
        site.submit(render_spec(), project)
    page.goto(site.url)
    expect(page.locator("#waiting tbody tr")).to_have_count(1)
    expect(page.locator("#waiting h2")).to_have_text("Waiting")


def test_a_failed_chroot_shows_at_once_and_first(site, page):
    occupy_other_pool(site)
    build_id = site.submit(render_spec(build="false"), chroots=[OTHER_CHROOT, CHROOT])
    page.goto(f"{site.url}/builds/{build_id}")
    expect(page.locator("h1")).to_contain_text("1 of 2 chroots failed")
    expect(page.locator("#chroots a").first).to_have_text(f"{CHROOT} failed")
    expect(page.locator("#reason")).to_contain_text("failed in %build")
    expect(page.locator("#log")).to_contain_text("+ false")
    for path, table in (("/", "#finished"), ("/builds?state=failed", "main"), ("/builds", "main")):
        page.goto(site.url + path)
        expect(page.locator(f"{table} tbody tr").first).to_have_id(f"task-{build_id}-{CHROOT}")


def test_a_build_that_ends_after_many_later_ones_is_the_first_finished(site, page):
    build_id = occupy_other_pool(site)
    for _ in range(16):
        site.client.cancel(site.submit(render_spec(), chroots=[OTHER_CHROOT]))
    page.goto(site.url)
    site.client.cancel(build_id)
    expect(page.locator("#finished tbody tr").first).to_have_id(f"task-{build_id}-{OTHER_CHROOT}")


def test_a_page_says_that_it_is_stale_and_recovers(site, page):
    page.goto(site.url)
    os.kill(pid := site.pid, signal.SIGSTOP)
    try:
        expect(page.locator("#stale")).to_contain_text("This page is stale: the daemon does not respond")
    finally:
        os.kill(pid, signal.SIGCONT)
    expect(page.locator("#stale")).to_be_hidden()


def test_focus_typing_and_a_click_survive_a_refresh(site, page):
    site.client.call("POST", "/drain")
    build_id = site.submit(render_spec("clicked"))
    page.goto(f"{site.url}/builds")
    page.get_by_label("Package or project").fill("typed")
    (link := page.get_by_role("link", name="clicked")).focus()
    site.submit(render_spec("newer"))
    expect(page.get_by_role("link", name="newer", exact=True)).to_be_visible()
    expect(link).to_be_focused()
    expect(page.get_by_label("Package or project")).to_have_value("typed")
    link.hover()
    page.mouse.down()
    site.submit(render_spec("newest"))
    with page.expect_request_finished(lambda request: request.url == page.url):
        pass
    page.evaluate("new Promise(resolve => setTimeout(resolve, 300))")
    page.mouse.up()
    page.wait_for_url(re.compile(rf"/builds/{build_id}\?"))


def test_the_focus_follows_a_task_to_another_table(site, page):
    site.client.call("POST", "/drain")
    build_id = site.submit(render_spec("moving"))
    page.goto(site.url)
    expect(page.locator("#waiting code").first).to_have_text("rpmsmith resume")
    assert "`" not in page.inner_text("#waiting")
    page.get_by_role("link", name="moving").focus()
    site.client.cancel(build_id)
    expect(page.locator("#finished").get_by_role("link", name="moving")).to_be_focused()
    wait_for_refresh(page)
    expect(page.locator("#finished").get_by_role("link", name="moving")).to_be_focused()


def test_every_page_fits_a_phone(site, page):
    build_id = site.submit(render_spec("a-package-with-a-long-name", build="false"), "narrow/screen")
    site.build(render_spec(), "narrow/screen")
    site.wait(build_id)
    page.set_viewport_size({"width": 390, "height": 844})
    page.set_extra_http_headers({"Authorization": f"Bearer {site.token}"})
    for path in (
        *("/", "/projects", "/projects/narrow/screen", f"/builds/{build_id}", "/builders", "/api"),
        *(f"/results/narrow/screen/{CHROOT}/", "/builds?project=narrow/screen"),
    ):
        assert page.goto(site.url + path).status == 200
        assert page.locator("meta[name=viewport]").count() == 1
        assert page.locator("html, .scroll").evaluate_all(
            "all => all.every(e => e.scrollWidth <= e.clientWidth)"
        ), path
    for text in ("a-package-with-a-long-name", "failed", "build_failed (package)"):
        expect(page.locator("tbody").get_by_text(text, exact=True)).to_be_in_viewport(ratio=1)


def test_a_directory_has_sizes_dates_and_a_way_back(site, page):
    (directory := site.state / "results/listed/files").mkdir(parents=True)
    for index in range(501):
        (directory / f"{index:03}.txt").write_bytes(b"a" * 2048)
    os.utime(directory / "500.txt", (0, 86_400))
    page.goto(f"{site.url}/results/listed/files/")
    page.get_by_role("link", name="Next page").click()
    expect(page.locator("tbody td")).to_have_text(["500.txt", "2.0 KiB", "1970-01-02 00:00:00 UTC"])
    page.locator("h1").get_by_role("link", name="listed").click()
    expect(page.locator("tbody a")).to_have_text(["files/"])
    page.get_by_role("link", name="rpmsmith").click()
    expect(page.locator("#finished")).to_be_visible()


def test_the_reference_has_every_operation_and_no_dangling_link(site, page):
    page.goto(site.url)
    page.get_by_role("link", name="API").click()
    paths = site.get("/api/v1/openapi.json").json()["paths"]
    expect(page.locator("[id^=operation-]")).to_have_count(sum(map(len, paths.values())))
    expect(page.locator("#operation-submit")).to_contain_text("POST /api/v1/builds needs a token")
    assert page.locator("a[href^='#']").evaluate_all(
        "all => all.every(a => document.getElementById(a.hash.slice(1)))"
    )
    page.locator("#operation-submit").get_by_role("link", name="BuildRequest").click()
    expect(page.locator("#schema-BuildRequest h3")).to_be_in_viewport()


def test_an_unknown_state_gets_the_list_of_states(site, page):
    assert page.goto(f"{site.url}/builds?state=bad").status == 400
    expect(page.locator("#error")).to_have_text(
        re.compile("^'bad' is not a state; the states are: pending, ")
    )


def test_only_an_operator_sees_the_builders(site, page):
    build_id = occupy_other_pool(site)
    owner_token = site.client.create_token("owner", ["acme"])["secret"]
    assert site.get("/builders").headers["WWW-Authenticate"] == 'Basic realm="rpmsmith"'
    assert site.get("/builders", Authorization=f"Bearer {owner_token}").status == 403
    page.set_extra_http_headers({"Authorization": f"Bearer {site.token}"})
    page.goto(f"{site.url}/builders")
    host, row = site.client.list_builders()[0]["host"], page.locator("[id^=builder-other-]")
    expect(row).to_contain_text(re.compile(rf"other sandbox\s+up\s+1 of 1\s+{build_id}-{OTHER_CHROOT}"))
    site.client.disable_builder(host)
    expect(row).to_contain_text("disabled")
    site.client.enable_builder(host)
