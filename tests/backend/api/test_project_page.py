"""The list of projects, and a project's page."""

import shlex

import pytest
from playwright.sync_api import expect

from rpmsmith_backend.names import RPM_MAGIC
from tests.backend.api.browser import OTHER_CHROOT, download_link
from tests.support.daemon import CHROOT
from tests.support.ready_rpms import add_rpms, create_rpm
from tests.support.specs import render_spec

pytestmark = pytest.mark.slow


def test_a_project_shows_its_latest_packages_and_whether_they_install(site, page, tmp_path):
    add_rpms(site, "@shown/tools", create_rpm(tmp_path, "lib", "9"), chroots=[CHROOT])
    build = add_rpms(site, "@shown/tools", create_rpm(tmp_path, "lib", "10"), chroots=[CHROOT])
    site.build(render_spec("needy", tags="Requires: lib >= 11"), "@shown/tools", chroots=[CHROOT])
    site.build(render_spec("elsewhere"), "@shown/tools", chroots=[OTHER_CHROOT], devel=True)
    site.build(render_spec("proposed"), "@shown/tools:pr:7", chroots=[CHROOT])
    page.goto(site.url)
    page.get_by_role("link", name="Projects").click()
    page.get_by_label("Owner or project").fill("SHOWN")
    page.get_by_role("button", name="Filter").click()
    expect(page.locator("tbody a")).to_have_text(["@shown/tools"])
    page.get_by_role("link", name="@shown/tools").click()
    page.get_by_role("link", name=CHROOT, exact=True).click()
    expect(page.locator("[id='package-lib.noarch'] td")).to_have_text(
        ["lib", "10-1", "noarch", str(build["id"]), "yes"]
    )
    expect(page.locator("[id='package-needy.noarch']")).to_contain_text("no nothing provides lib >= 11")
    expect(page.locator("#builds tbody tr")).to_have_count(4)
    assert download_link(page, "lib").startswith(RPM_MAGIC)
    assert download_link(page, "Signing key").startswith(b"-----BEGIN PGP PUBLIC KEY")
    page.get_by_role("button", name="Copy the zypper command").click()
    assert f" {site.url}/results/@shown/tools/{CHROOT}/ " in page.evaluate("navigator.clipboard.readText()")
    page.get_by_label("Package", exact=True).fill("EED")
    page.get_by_role("button", name="Filter").click()
    expect(page.locator("#package-table .name")).to_have_text(["needy"] * 2)
    page.get_by_role("link", name=f"{OTHER_CHROOT} (devel)").click()
    expect(page.locator("#package-table .name")).to_have_text(["elsewhere"] * 2)
    assert download_link(page, "elsewhere").startswith(RPM_MAGIC)
    page.get_by_text("Side directories").click()
    page.get_by_role("link", name="@shown/tools:pr:7").click()
    expect(page.locator("#package-table .name")).to_have_text(["proposed"] * 2)
    assert page.goto(f"{site.url}/projects/@shown/tools?chroot=none").status == 404


def test_a_project_without_builds_has_a_page(site, page):
    site.run_cli("project", "set", "empty/project", "--public")
    page.goto(f"{site.url}/projects/empty/project")
    expect(page.locator(".empty")).to_have_text(
        ["No repository has been published yet.", "The project has no build."]
    )


def test_a_project_in_pulp_offers_no_repodata_from_before_its_migration(site, page):
    """tests/pulp has the page of a daemon that is configured for Pulp."""
    site.build(render_spec(), "migrated/project")
    site.execute_sql("UPDATE projects SET storage = 'pulp' WHERE owner = 'migrated'")
    page.goto(f"{site.url}/projects/migrated/project")
    expect(page.locator(".empty")).to_contain_text("has no [pulp] table")
    expect(page.locator("#enable, #packages")).to_have_count(0)


def test_the_host_header_stays_one_word_of_a_command(site, page):
    site.build(render_spec(), "quoted/host")
    page.set_content(site.get("/projects/quoted/host", Host="a$(b);'c").body.decode())
    words = shlex.split(command := page.inner_text("#dnf-command"))
    assert len(words) == 6 and command.endswith(shlex.quote(words[-1]))
