import shutil
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from tests.support.mirror import ARCH

DISABLED_FEATURES = ("gpu", "quic", "background-networking", "component-update", "sync")
MARKUP = '<img id=planted src=x onerror="window.ran=1">'
OTHER_CHROOT = f"other-1-{ARCH}"

expect.set_options(timeout=30_000)


def find_chromium():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    assert program, "install chromium"
    return program


def wait_for_refresh(page):
    """Return once the page has applied a response that it requested after this call."""
    for _ in range(2):
        with page.expect_request_finished(lambda request: request.url == page.url.partition("#")[0]):
            pass


def download_link(page, name):
    """Return the body of the file that the link `name` leads to."""
    url = page.locator("main").get_by_role("link", name=name, exact=True).first.evaluate("link => link.href")
    response = page.request.get(url)
    assert response.status == 200, url
    return response.body()


@contextmanager
def launch_chromium(program=None):
    flags = [f"--disable-{feature}" for feature in DISABLED_FEATURES]
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=program or find_chromium(), args=flags) as browser,
    ):
        yield browser
