import pytest

from rpmsmith_backend.states import UNFINISHED
from tests.backend.api.browser import OTHER_CHROOT, launch_chromium
from tests.support.chroots import TEST_CHROOT, configure_chroot
from tests.support.daemon import CHROOT
from tests.support.http_daemon import HttpDaemonHarness
from tests.support.specs import render_spec


@pytest.fixture(scope="session")
def http_daemon(tmp_path_factory):
    with HttpDaemonHarness(
        tmp_path_factory.mktemp("http_daemon"), limits={"upload_size": "20 MiB"}
    ) as http_daemon:
        yield http_daemon.start()


@pytest.fixture(scope="session")
def workerless_daemon(tmp_path_factory):
    """A daemon without workers, where a build stays pending."""
    with HttpDaemonHarness(
        tmp_path_factory.mktemp("workerless_daemon"), workers={"slots": 0}
    ) as workerless_daemon:
        yield workerless_daemon.start()


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    """A daemon without `results_url`. OTHER_CHROOT has a pool of its own, with one builder."""
    pools = [
        {"name": "local", "chroots": [CHROOT, TEST_CHROOT], "capacity": 4},
        {"name": "other", "chroots": [OTHER_CHROOT], "capacity": 1},
    ]
    with HttpDaemonHarness(
        tmp_path_factory.mktemp("site"),
        pools=pools,
        chroots=[configure_chroot(), configure_chroot(name=OTHER_CHROOT)],
    ) as site:
        del site.config["results_url"]
        site.configure()
        yield site.start()


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    """Fails the test if a script fails, the security policy is violated, or another host is contacted."""
    with browser.new_context(ignore_https_errors=True, permissions=["clipboard-read"]) as context:
        page, errors = context.new_page(), []
        page.on("pageerror", errors.append)
        page.on("console", lambda line: "Content Security Policy" in line.text and errors.append(line.text))
        page.on("request", lambda request: "://127.0.0.1:" in request.url or errors.append(request.url))
        yield page
    assert not errors


@pytest.fixture(scope="session")
def finished_build(http_daemon):
    return http_daemon.client.wait(http_daemon.submit(render_spec(build="seq 20000"), "@api/built"))


@pytest.fixture
def cancel_builds(site):
    """Leaves `site` idle, and not draining."""
    yield
    for build in site.client.all_builds():
        if build["state"] in UNFINISHED:
            site.client.cancel(build["id"])
            site.client.wait(build["id"])
    site.client.call("POST", "/resume")
