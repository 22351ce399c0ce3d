"""The status page in headless Chromium."""

from playwright.sync_api import expect

from tests.backend.api.browser import MARKUP
from tests.backend.api.nginx import Nginx
from tests.support.specs import GATED, render_spec


def test_a_build_is_followed_to_its_end_below_a_path_prefix(http_daemon, page):
    build_id = http_daemon.submit(render_spec("watched", build=GATED), "pages/live")
    with Nginx(http_daemon, "/deep/er") as nginx:
        page.goto(f"{nginx.url}/")
        row = page.locator("#running tr", has_text="watched")
        expect(row).to_contain_text("running")
        row.get_by_role("link", name="watched").click()
        assert page.url.startswith(f"{nginx.url}/builds/{build_id}")
        expect(page.locator("#log")).to_contain_text("+ sleep 0.1")
        http_daemon.open_gate()
        expect(page.locator("h1")).to_contain_text("succeeded")
        expect(page.locator("#log")).to_contain_text("Wrote: ")
        assert page.inner_text("#log").count("\nat the gate\n") == 1
        expect(page.locator(".details")).to_contain_text("watched-1-1.noarch")
        stages = page.locator(".timeline rect").evaluate_all("rects => rects.map(rect => rect.classList[0])")
        assert stages == ["allocate", "build", "download", "check", "sign", "createrepo"]
        page.get_by_role("link", name="backend.log").click()
        expect(page.locator("#log")).to_contain_text("Sign done")
        page.locator("#files").get_by_role("link", name="Results").click()
        with page.expect_download() as download:
            page.get_by_role("link", name="watched-1-1.noarch.rpm").click()
        assert download.value.path().read_bytes()[:4] == b"\xed\xab\xee\xdb"


def test_markup_from_a_build_is_escaped(http_daemon, page):
    failing = render_spec(build=f"seq 100000; echo 'error: {MARKUP}'; false")
    build_id = http_daemon.submit(failing, "pages/markup", package=MARKUP, version=MARKUP, submitter=MARKUP)
    http_daemon.wait(build_id)
    for path in (
        "/",
        "/builds?project=pages/markup",
        f"/builds?project={MARKUP}",
        "/projects/pages/markup",
        f"/builds/{build_id}",
    ):
        page.goto(http_daemon.url + path)
        expect(page.locator("main")).to_contain_text(MARKUP)
        assert page.evaluate("[window.ran, document.getElementById('planted')]") == [None, None]
    expect(page.locator(".reason")).to_contain_text("build_failed (package)")
    expect(page.locator("#log")).to_contain_text(MARKUP)
    assert page.locator("#log :not(span)").count() == 0


def test_the_queue_shows_why_tasks_wait_and_builds_can_be_filtered(workerless_daemon, page):
    ids = [workerless_daemon.submit(render_spec(), "pages/queued") for _ in range(52)]
    workerless_daemon.client.cancel(ids[0])
    page.goto(workerless_daemon.url)
    expect(page.locator("#waiting")).to_contain_text("no running worker serves")
    expect(page.get_by_text("no worker is running")).to_be_visible()
    page.get_by_role("link", name="Builds", exact=True).click()
    page.get_by_label("Package or project").fill("pages/queued")
    page.get_by_label("State").select_option("pending")
    page.get_by_role("button", name="Filter").click()
    expect(page.locator("tbody tr")).to_have_count(50)
    page.get_by_role("link", name="Older builds").click()
    expect(page.locator("tbody td:first-child")).to_have_text([str(ids[1])])
    page.get_by_role("link", name="Newer builds").click()
    expect(page.locator("tbody td:first-child")).to_have_text([str(each) for each in ids[:1:-1]])
    expect(page.get_by_role("link", name="Newer builds")).to_have_count(0)
    page.context.set_offline(True)
    expect(page.locator("#stale")).to_be_visible()
    page.context.set_offline(False)
    assert page.goto(f"{workerless_daemon.url}/builds/999999").status == 404
    expect(page.locator("main")).to_contain_text("there is no build 999999")
