"""The status page of a project that is stored in Pulp."""

import subprocess

import pytest
from playwright.sync_api import expect

from rpmsmith_backend.names import RPM_MAGIC
from tests.backend.api.browser import OTHER_CHROOT, download_link, launch_chromium
from tests.pulp.frontend_requests import submit_build
from tests.support.clients import install_packages

# The commands change only $ROOT.
SUDO = 'sudo() { if [ $1 = tee ]; then cat >"$ROOT/a.repo"; else $1 --root "$ROOT" "${@:2}"; fi; }'
ZYPPER_INSTALL = "sudo zypper --non-interactive install hello"


@pytest.mark.parametrize("devel", [False, True], ids=["public", "devel"])
def test_the_commands_install_and_the_packages_are_links(copr, project, tmp_path, devel):
    build = submit_build(copr, project, chroots=[OTHER_CHROOT], devel=devel)
    assert copr.wait_for_end(build.job)["state"] == "succeeded"
    with launch_chromium() as browser:
        page = browser.new_page()
        page.goto(f"{copr.results_url.removesuffix('/results')}/builds/{build.id}")
        assert download_link(page, "hello-1-1.noarch").startswith(RPM_MAGIC)
        page.get_by_role("link", name=project).click()
        expect(page.locator("#chroots a")).to_have_count(1 + devel)
        page.locator("#chroots a").last.click()
        assert b"h/" in download_link(page, "stored in Pulp")
        commands = [page.inner_text(f"#{program}-command") for program in ("dnf", "zypper")]
    script = " &&\n".join([SUDO, *commands, ZYPPER_INSTALL])
    subprocess.run(["bash", "-c", script], env={**copr.env, "ROOT": tmp_path, "HOME": tmp_path}, check=True)
    for root in (tmp_path, install_packages(tmp_path / "a.repo", tmp_path / "dnf", "hello")):
        assert (root / "opt/hello/content").read_text() == "hello\n"
