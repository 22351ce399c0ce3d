"""A build's page, and its log pane."""

import json
import os
import re
import time
from pathlib import Path

import pytest
from playwright.sync_api import expect

from rpmsmith_backend.names import RPM_MAGIC
from tests.backend.api.browser import MARKUP, download_link, wait_for_refresh
from tests.support.chroots import TEST_CHROOT
from tests.support.clients import install_packages
from tests.support.specs import GATED, render_spec

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cancel_builds")]


@pytest.fixture
def submit_variants(site, project, tmp_path):
    def submit_variants(specs, *options):
        for name, text in specs.items():
            (tmp_path / f"{name}.spec").write_text(text)
        paths = (tmp_path / f"{name}.spec" for name in specs)
        return site.run_json("build", "-p", project, "--nowait", *options, *paths)["id"]

    return submit_variants


def test_the_repo_file_has_the_addresses_that_it_was_fetched_from(site, page, tmp_path):
    site.wait(build_id := site.submit(render_spec(), "@files/é"))
    page.goto(f"{site.url}/builds/{build_id}")
    (repo_file := tmp_path / "a.repo").write_bytes(download_link(page, "dnf repository file"))
    assert re.findall(r"=(\S+)/results/", repo_file.read_text()) == [site.url] * 2
    assert (install_packages(repo_file, tmp_path / "root", "hello") / "opt/hello/content").exists()
    assert download_link(page, "hello-1-1.noarch").startswith(RPM_MAGIC)
    assert download_link(page, "Signing key").startswith(b"-----BEGIN PGP PUBLIC KEY")
    age = page.inner_text("#origin time")
    expect(page.locator("#origin time")).not_to_have_text(age)


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        (
            "echo 'int a = b;' >a.c; printf 'all: a b\\na:\\n\\tgcc -fdiagnostics-color=always -c a.c\\n"
            "b:\\n\\tsleep 3; seq 30\\n' >Makefile; make -j2",
            "a.c:1:9: error: ",
        ),
        ("set +x; echo a.c:7: error: $(seq -s - 200); seq 30; false", "a.c:7: error: 1-2-3-"),
    ],
    ids=["coloured", "long"],
)
def test_the_reason_has_the_error_line(site, page, script, expected):
    reason = site.wait(build_id := site.submit(render_spec(build=script)))["reason"]["message"]
    assert expected in reason and "\\x1b" not in reason
    assert expected in site.run_cli("status", build_id).stdout
    page.goto(f"{site.url}/builds/{build_id}")
    expect(page.locator("#reason")).to_contain_text(expected)


def test_colours_show_and_other_controls_are_dropped(site, page):
    script = rf"""set +x
printf 'warning: \e[01mloud\e[m\n\e[?25l\e[38:5:196mred'; TERM=xterm tput sgr0
printf ' \e]8;;https://a.test\alink\e]8;;\a\nat 1\rat 50\rat 100\n'
echo '{MARKUP}'; printf 'split \e[3'
until [ -e /tmp/gate ]; do sleep 0.1; done; printf '2mgreen\e[m\n'; false"""
    page.goto(f"{site.url}/builds/{site.submit(render_spec(build=script))}")
    expect(page.locator("#log")).to_have_text(re.compile("split $"))
    site.open_gate()
    expect(page.locator("#log .fg2")).to_have_text("green")
    assert f"warning: loud\nred link\nat 100\n{MARKUP}\nsplit green\n" in page.inner_text("#log")
    expect(page.locator("#log .fg1")).to_have_css("color", "rgb(255, 123, 114)")
    expect(page.locator("#warnings dd")).to_have_text("loud")
    assert "x1b" not in page.inner_text("main") and page.locator("#log :not(span)").count() == 0


def test_a_selection_in_a_running_log_survives_updates(site, page):
    script = f"set +x; echo selectable; {GATED}"
    page.goto(f"{site.url}/builds/{site.submit(render_spec(build=script))}")
    expect(page.locator("#log")).to_contain_text("at the gate")
    page.locator("#log").dblclick(position={"x": 30, "y": 24})
    assert (selection := page.evaluate("getSelection().toString()")).strip()
    site.open_gate()
    expect(page.locator("h1")).to_contain_text("succeeded")
    expect(page.locator("#log")).to_contain_text("Wrote: ")
    wait_for_refresh(page)
    assert page.evaluate("getSelection().toString()") == selection


def test_a_log_is_linked_once_it_exists_and_is_not_requested_while_it_is_idle(site, page):
    site.client.call("POST", "/drain")
    page.goto(f"{site.url}/builds/{site.submit(render_spec(build=f'set +x; {GATED}'))}")
    expect(page.locator("#full-log")).to_have_count(0)
    site.client.call("POST", "/resume")
    expect(page.locator("#log")).to_contain_text("at the gate")
    expect(page.locator("#full-log")).to_be_visible()
    assert b"at the gate" in download_link(page, "Full log")
    urls = ["/log?"]
    page.on("request", lambda request: urls.append(request.url))
    for _ in range(10):
        wait_for_refresh(page)
        if is_idle := not any("/log?" in url for url in urls):
            break
        urls.clear()
    assert is_idle
    site.open_gate()
    expect(page.locator("#log")).to_contain_text("Wrote: ")


def test_a_long_list_of_packages_is_cut(site, page):
    task = site.wait(build_id := site.submit(render_spec(), "many/packages"))
    packages = json.dumps(task["packages"][:1] * 1500)
    site.execute_sql(f"UPDATE tasks SET packages = '{packages}' WHERE build_id = {build_id}")
    page.goto(f"{site.url}/builds/{build_id}")
    expect(page.locator("#packages a")).to_have_count(200)
    expect(page.locator("#packages dd").last).to_have_text("and 1,300 more")


def test_a_pane_that_drops_the_start_says_so(site, page):
    page.goto(f"{site.url}/builds/{site.submit(render_spec(build=f'set +x; {GATED}; seq 200000'))}")
    expect(page.locator("#log")).to_contain_text("at the gate")
    expect(page.locator("#omission")).to_be_hidden()
    site.open_gate()
    expect(page.locator("#log")).to_contain_text("Wrote: ")
    expect(page.locator("#omission")).to_be_visible()
    assert len(text := page.inner_text("#log")) < 2**20 and "at the gate" not in text
    assert b"at the gate" in download_link(page, "Open the whole log")


def test_each_failed_variant_has_its_own_reason(site, page, submit_variants):
    scripts = {"one": "echo 'error: the first'; false", "two": "no-such-program", "three": ""}
    task = site.wait(
        build_id := submit_variants({name: render_spec(name, build=each) for name, each in scripts.items()})
    )
    page.goto(f"{site.url}/builds/{build_id}")
    expect(page.locator("#variant-one")).to_contain_text("error: the first")
    expect(page.locator("#variant-two pre")).to_be_visible()
    expect(page.locator("#variant-two pre")).to_contain_text("The builder has no program no-such-program")
    assert "has no program no-such-program" in site.run_cli("status", build_id).stdout
    page.get_by_role("link", name="three", exact=True).click()
    expect(page.locator("#log")).to_contain_text("three-1-1.noarch.rpm")
    assert not Path(task["result_dir"], "live-logs").exists()
    assert page.goto(f"{site.url}/builds/{build_id}/log?variant=..").status == 404


def test_each_variant_has_a_live_log_that_outlasts_a_siblings_timeout(site, page, submit_variants):
    scripts = {"broken": "echo 'error: early'; false", "quick": "", "slow": f"set +x; {GATED}"}
    specs = {name: render_spec(name, build=f"echo from %{{name}}; {each}") for name, each in scripts.items()}
    page.goto(f"{site.url}/builds/{(build_id := submit_variants(specs, '--timeout', 30))}")
    expect(page.locator("#variant-broken")).to_contain_text("error: early")
    expect(page.locator("#variant-slow .badge")).to_have_text("running")
    page.get_by_role("link", name="slow", exact=True).click()
    expect(page.locator("#log")).to_contain_text("at the gate")
    expect(page.locator("h1")).to_contain_text("running")
    assert site.wait(build_id)["reason"]["code"] == "timeout"
    for name in scripts:
        page.goto(f"{site.url}/builds/{build_id}?variant={name}")
        expect(page.locator("#log")).to_contain_text(f"from {name}")
        assert set(re.findall(r"^from (\w+)", page.inner_text("#log"), re.MULTILINE)) == {name}
    expect(page.locator("#variant-broken")).to_contain_text("error: early")


def test_a_chain_shows_its_members_build_root_labels_and_provenance(site, page, submit_variants):
    specs = {"app": render_spec("app", tags="BuildRequires: lib"), "lib": render_spec("lib")}
    build_id = submit_variants(specs, "--chain", "-r", TEST_CHROOT, "--label", f"note={MARKUP}")
    site.wait(build_id)
    page.goto(f"{site.url}/builds/{build_id}")
    expect(page.locator("#variants")).to_have_text(re.compile(r"Chain\s+succeeded app\s+succeeded lib"))
    expect(page.locator("#stages li")).to_contain_text(["queued", "allocate", "build", "sign", "createrepo"])
    expect(page.locator("#labels dd")).to_have_text(f"note={MARKUP}")
    page.locator("#root-packages summary").click()
    wait_for_refresh(page)
    expect(page.locator("#root-packages li", has_text="lib-1-1.noarch")).to_be_visible()
    expect(page.locator("#sources")).to_contain_text(re.compile(r"app\.spec\s+spec sha256:[0-9a-f]{64}"))
    assert b"in-toto" in download_link(page, "provenance.json")
    assert download_link(page, "provenance.json.asc").startswith(b"-----BEGIN PGP SIGNATURE")
    page.get_by_role("link", name="app", exact=True).click()
    expect(page.locator("#log")).to_contain_text("app-1-1.noarch.rpm")
    assert b"lib-1-1.noarch" in download_link(page, "root.log")


@pytest.mark.parametrize("command", ["fork", "promote"])
def test_a_copy_links_its_files_and_its_origin_unless_that_is_private(site, page, command):
    source, destination = f"{command}/source", f"{command}/copy"
    site.wait(original_id := site.submit(render_spec(), source))
    if command == "fork":
        site.client.act("POST", f"/projects/{source}/fork", {"destination": destination})
    else:
        site.run_cli("promote", original_id, "--to", destination)
    (copy,) = site.client.all_builds(project=destination)
    page.goto(f"{site.url}/builds/{copy['id']}")
    expect(page.locator("#origin")).to_contain_text(f"as a copy of build {original_id} from {source}")
    assert download_link(page, "hello-1-1.noarch").startswith(RPM_MAGIC)
    assert f"/results/{destination}/".encode() in download_link(page, "dnf repository file")
    assert b"hello-1-1.src.rpm" in download_link(page, "Results")
    site.run_cli("project", "set", source, "--private")
    page.reload()
    assert source not in page.content()


@pytest.mark.parametrize(("idle_seconds", "expected"), [(0, "2"), (105, "10"), (5000, "60")])
def test_the_refresh_interval_grows_with_the_logs_idle_time(site, page, project, idle_seconds, expected):
    script = "set +x; echo; echo at the gate; sleep 1000"
    site.wait_for_gate(build_id := site.submit(render_spec(build=script), project))
    os.utime(
        Path(site.get_task(build_id)["result_dir"], "builder-live.log"), (time.time() - idle_seconds,) * 2
    )
    page.goto(f"{site.url}/builds/{build_id}")
    assert page.get_attribute("main", "data-refresh") == expected
