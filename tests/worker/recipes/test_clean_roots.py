"""Builds in clean roots of the test distribution, which is served as Fedora's built-in definition expects."""

import dataclasses
import hashlib
import json
import re
import shutil
from pathlib import Path

import pytest
import rpm_rs

from rpmsmith_backend.chroots.builtin import load_builtin_chroots
from rpmsmith_backend.errors import Forbidden
from rpmsmith_backend.request import BuildRequest, Variant
from tests.support.chroots import TEST_CHROOT
from tests.support.clients import install_packages, read_log
from tests.support.daemon import CHROOT, ROOT
from tests.support.debugging_specs import (
    assert_causes_are_named,
    assert_launcher_applies,
    assert_shell_works,
    render_failing_spec,
)
from tests.support.distribution import REPOSITORY_PATH, create_repository, get_distribution
from tests.support.distribution_repository import PackageSpec
from tests.support.http_daemon import HttpDaemonHarness
from tests.support.mirror import ARCH, Mirror, Status
from tests.support.provenance import select_dependencies, verify_provenance
from tests.support.specs import render_spec

pytestmark = pytest.mark.xdist_group("clean-roots")

UPDATES = [
    PackageSpec(
        "macro-adds-make", files={"/usr/lib/rpm/macros.d/macros.more": "%more BuildRequires: make\n"}
    ),
    PackageSpec("other-sed", provides=["sed"], conflicts=["sed"], files={"/usr/bin/sed": "replaced\n"}),
    PackageSpec("new-layer"),
    *(PackageSpec(name, files={"/opt/same": name}) for name in ("left", "right")),
]


@pytest.fixture(scope="module")
def mirror(tmp_path_factory):
    directory = get_distribution().link_into(tmp_path_factory.mktemp("www"))
    create_repository(directory / "updates", UPDATES, compression="zst")
    with Mirror(directory) as mirror:
        mirror.get_metalink_url(REPOSITORY_PATH, name="fedora-43")
        mirror.get_metalink_url("updates", name="updates-released-f43")
        yield mirror


@pytest.fixture(scope="module")
def daemon(tmp_path_factory, mirror):
    fedora = load_builtin_chroots()[f"fedora-43-{ARCH}"]
    definition = dataclasses.replace(
        fedora,
        name=TEST_CHROOT,
        repos=[re.sub("https://[^/]+", mirror.url, location) for location in fedora.repos],
        gpgkeys=[*fedora.gpgkeys, get_distribution().key_file.read_text()],
        defines={"vendor_name": "from the chroot", "overridden": "no"},
    )
    build_roots = {"allowed_repos": [f"{mirror.url}/allowed"]}
    with HttpDaemonHarness(tmp_path_factory.mktemp("daemon"), build_roots=build_roots) as daemon:
        daemon.start().client.add_chroot(definition)
        yield daemon


@pytest.fixture
def build(daemon, project):
    def build(text, project=project, expected="succeeded", **options):
        task = daemon.build(text, project, chroots=[TEST_CHROOT], **options)
        assert (task["reason"] or {"code": "succeeded"})["code"] == expected, (task["reason"], read_log(task))
        return task

    return build


def read_content(task, name="hello"):
    (rpm_file,) = Path(task["result_dir"]).glob(f"{name}-[0-9]*.noarch.rpm")
    return rpm_rs.Package.open(str(rpm_file)).files()[0].content.decode().strip()


def list_root(task):
    return {line.rsplit("-", 2)[0] for line in re.findall(r"(?m)^(\S+)  ", read_log(task, "root.log"))}


def test_a_c_program_builds_with_its_build_requires_and_installs(build, project, tmp_path):
    source = "#include <zlib.h>\nint main() { return *zlibVersion() != *ZLIB_VERSION; }"
    text = render_spec(
        tags="BuildRequires: gcc, pkgconfig(zlib) >= 1",
        build=f"echo '{source}' | gcc -xc - -lz && ./a.out",
        content="$(. /etc/os-release; echo $ID) $(id -un) %{vendor_name} %{overridden}",
    )
    task = build(text.replace("Release: 1", "Release: 1%{?dist}"), defines={"overridden": "yes"})
    assert {(each["release"], each["arch"]) for each in task["packages"]} == {
        ("1.td1", "noarch"),
        ("1.td1", "src"),
    }
    assert {"bash", "gcc", "zlib-devel"} <= list_root(task) and "make" not in list_root(task)
    root = install_packages(task["repo_file"], tmp_path / "root", "hello")
    assert (root / "opt/hello/content").read_text() == "testdistro builder from the chroot yes\n"


def test_scriptlets_create_users_and_files(build):
    task = build(
        render_spec(
            tags="BuildRequires: testdaemon", build="id testdaemon", content="$(cat /var/lib/testdaemon/post)"
        )
    )
    assert read_content(task) == "configured"


def test_nothing_of_an_earlier_build_is_visible(build):
    write = "for path in /usr /etc /dev; do touch $path/leak && exit 1; done; touch {/tmp,/var/tmp,~}/leak"
    build(render_spec(tags="BuildRequires: make, bzip2-devel", build=write))
    check = 'test -z "$(find /usr /etc /tmp /var ~ -name leak -o -name bzlib.h 2>/dev/null)"'
    assert "bzip2-devel" not in list_root(build(render_spec(tags="BuildRequires: make", build=check)))


def test_the_build_cannot_reach_the_job_the_cache_or_new_namespaces(build):
    listing = (
        "$(ls /build; ls /build/job; unshare -U true || echo confined; grep -o '[a-z0-9]*:' /proc/net/dev)"
    )
    assert read_content(build(render_spec(content=listing))) == "home in job top in-root confined lo:"


def test_a_projects_package_and_its_scriptlet_stay_in_that_projects_builds(build, daemon, project):
    build(render_spec("library", content="ours", extra="%post\necho scriptlet >/etc/effect"))
    tags = "BuildRequires: library, make"
    task = build(render_spec(tags=tags, content="$(cat /opt/library/content /etc/effect)"))
    assert read_content(task) == "ours scriptlet"
    assert re.search(rf"(?m)^library-1-1.noarch +{project} ", read_log(task, "root.log"))
    root = select_dependencies(verify_provenance(task["result_dir"]), "build-root")
    assert {nevra.rsplit("-", 2)[0] for nevra in root} == list_root(task)
    (library,) = Path(task["repo_dir"]).glob("*/library-1-1.noarch.rpm")
    assert root["library-1-1.noarch"]["digest"] == {
        "sha256": hashlib.sha256(library.read_bytes()).hexdigest()
    }
    assert not [*daemon.state.glob("build-roots/layers/*/root/etc/effect")]
    build(render_spec(tags="BuildRequires: make", build="test ! -e /etc/effect -a ! -e /opt/library"))
    build(render_spec(tags=tags), "other/project", expected="missing_dependency")
    assert (
        read_content(build(render_spec(tags=tags, content="$(cat /opt/library/content)"), f"{project}:pr:7"))
        == "ours"
    )


def test_a_project_overrides_a_base_package_for_a_spec_without_build_requires(build):
    macros = "%%testdistro 2\n%%_dbpath /usr/lib/sysimage/rpm"
    install_macros = f"install -D /dev/stdin %{{buildroot}}/etc/rpm/macros.dist <<<'{macros}'"
    text = render_spec("testdistro-release", version="2", tags="Provides: system-release")
    build(text.replace("%files\n", f"{install_macros}\n%files\n/etc/rpm/macros.dist\n"))
    task = build(render_spec(content="%{testdistro}"))
    assert read_content(task) == "2" and "testdistro-release-2-1" in read_log(task, "root.log")


def test_a_file_conflict_between_build_requires_is_the_specs_error(build):
    task = build(render_spec(tags="BuildRequires: left, right"), expected="missing_dependency")
    assert "file /opt/same conflicts" in task["reason"]["message"]


def test_a_rebuilt_package_of_the_same_version_is_installed(build):
    for content in ("first", "second"):
        build(render_spec("library", content=content))
        assert (
            read_content(
                build(render_spec(tags="BuildRequires: library", content="$(cat /opt/library/content)"))
            )
            == content
        )


def test_only_devel_builds_see_devel_packages(build):
    build(render_spec("library"), devel=True)
    build(render_spec(tags="BuildRequires: library"), devel=True)
    build(render_spec(tags="BuildRequires: library"), expected="missing_dependency")


def test_a_project_package_that_cannot_be_installed_is_a_missing_dependency(build):
    build(render_spec("library", extra="%pre\necho wrong kernel; exit 1"))
    task = build(render_spec(tags="BuildRequires: library"), expected="missing_dependency")
    assert "wrong kernel" in task["reason"]["message"]


def test_a_missing_dependency_has_the_solvers_explanation(build):
    task = build(render_spec(tags="BuildRequires: make, absent >= 2"), expected="missing_dependency")
    assert task["summary"][0]["explanation"] == ["nothing provides absent >= 2 needed by the spec"]
    assert "nothing provides absent" in task["reason"]["message"] and "nothing provides absent" in read_log(
        task, "root.log"
    )


def test_an_excluded_architecture_is_skipped_whatever_it_requires(build):
    text = render_spec(tags="BuildRequires: absent\nExclusiveArch: m68k").replace("BuildArch: noarch", "")
    build(text, expected="excluded_arch")


def test_a_spec_that_does_not_parse_shows_rpms_error(build):
    assert (
        "Unknown tag" in build(render_spec(tags="Nonsense: 1"), expected="build_failed")["reason"]["message"]
    )


def test_a_failure_in_a_later_round_is_not_a_missing_dependency(build):
    text = render_spec(build="echo compiler error; exit 11", extra="%generate_buildrequires\necho make")
    assert "compiler error" in build(text, expected="build_failed")["reason"]["message"]


@pytest.mark.parametrize("binary_only", [False, True])
def test_generated_and_macro_dependencies_are_installed(build, binary_only):
    generate = "echo bzip2-devel; if [ -e /usr/include/bzlib.h ]; then echo 'zlib-devel >= 1'; fi"
    text = render_spec(
        tags="BuildRequires: macro-adds-make\n%{?more}",
        build="make --version; test -e /usr/include/zlib.h",
        extra=f"%prep\nmkdir once\n%generate_buildrequires\n{generate}",
    )
    task = build(text, binary_only=binary_only)
    assert sorted(each["arch"] for each in task["packages"]) == ["noarch", "src"][: 2 - binary_only]


def test_conditionals_select_build_requires(build):
    text = render_spec(tags="%bcond_with docs\n%if %{with docs}\nBuildRequires: make\n%endif")
    assert "make" in list_root(build(text, with_options=["docs"])) - list_root(build(text))


def test_a_base_package_can_be_replaced_by_one_that_conflicts(build):
    text = render_spec(
        tags="BuildRequires: other-sed\n%global __os_install_post %{nil}",
        content="$(cat /usr/bin/sed; rpm -q sed)",
    )
    assert read_content(build(text)) == "replaced package sed is not installed"


def test_a_source_rpm_builds(build, daemon, project):
    (source_rpm,) = Path(
        build(render_spec(tags="BuildRequires: make", content="$(command -v make)"))["result_dir"]
    ).glob("*.src.rpm")
    (task,) = daemon.run_json("build", "-p", project, "-r", TEST_CHROOT, source_rpm)["tasks"]
    assert read_content(task) == "/usr/bin/make" and Path(task["result_dir"], "hello.spec").exists()


def test_each_variant_has_its_own_root_and_sees_the_inputs(daemon, project, tmp_path):
    (tmp_path / "tree").mkdir()
    (tmp_path / "tree/file").write_text("input\n")
    content = "$(cat %{tree}/file /srv/work/tree/file; ls /usr/include/bzlib.h /usr/bin/make)"
    for name, requirement in (("a", "make"), ("b", "bzip2-devel")):
        (tmp_path / f"{name}.spec").write_text(
            render_spec(name, tags=f"BuildRequires: {requirement}", content=content)
        )
    inputs = ["--input", "tree=tree", "--input", "/srv/work/tree=tree"]
    result = daemon.run_cli(
        "build", "--json", "-p", project, "-r", TEST_CHROOT, *inputs, "a.spec", "b.spec", cwd=tmp_path
    )
    (task,) = json.loads(result.stdout)["tasks"]
    assert read_content(task, "a") == "input input /usr/bin/make"
    assert read_content(task, "b") == "input input /usr/include/bzlib.h"
    assert "make-" in read_log(task, "variants/a/root.log")
    root = select_dependencies(verify_provenance(task["result_dir"]), "build-root")
    variants = {nevra.rsplit("-", 2)[0]: each["annotations"].get("variants") for nevra, each in root.items()}
    assert (variants["make"], variants["bzip2-devel"]) == (["a"], ["b"]) and variants["bash"] is None


def test_the_example_builds_for_two_chroots_and_shows_progress(daemon, project, tmp_path):
    shutil.copytree(ROOT / "examples/greeting", tmp_path / "greeting")
    spec_file = tmp_path / "greeting/greeting.spec"
    spec_file.write_text(f"BuildRequires: %{{?testdistro:new-layer}} bash\n{spec_file.read_text()}")
    result = daemon.run_cli("build", "-p", project, "-r", TEST_CHROOT, "-r", CHROOT, spec_file)
    assert "Downloading 1 package" in result.stderr and "Installing 1 package into a new" in result.stderr


def test_an_extra_repository_is_private_and_unsigned(build, daemon, mirror):
    create_repository(
        mirror.directory / f"extra/{ARCH}",
        [PackageSpec("vendor", files={"/opt/vendor": "sdk"})],
        signed=False,
    )
    text = render_spec(tags="BuildRequires: vendor", content="$(cat /opt/vendor)")
    assert read_content(build(text, repos=[f"{mirror.url}/extra/$basearch"])) == "sdk"
    assert not [*daemon.state.glob("build-roots/layers/*/root/opt/vendor")]
    build(text, expected="missing_dependency")
    mirror.set_fault("/extra/*", Status(403))
    reason = build(text, repos=[f"{mirror.url}/extra/$basearch"], expected="bad_repository")["reason"]
    assert reason["blame"] == "user" and "HTTP 403" in reason["message"]


def test_a_token_may_name_only_allowed_repositories(daemon, mirror, project):
    create_repository(mirror.directory / "allowed/sdk", [PackageSpec("vendor")])
    client = daemon.create_client(daemon.token)
    upload = client.upload([render_spec(tags="BuildRequires: vendor").encode()], filename="a.spec")["id"]

    def create_request(url):
        return BuildRequest(project, upload, [Variant("a.spec")], [TEST_CHROOT], repos=[url])

    for url in (f"{mirror.url}/updates", f"{mirror.url}/allowed/../updates", mirror.directory.as_uri()):
        with pytest.raises(Forbidden, match=r"build_roots\.allowed_repos"):
            client.submit(create_request(url))
    assert (
        client.wait(client.submit(create_request(f"{mirror.url}/allowed/sdk"))["id"])["state"] == "succeeded"
    )
    local_build = daemon.client.wait(daemon.client.submit(create_request(f"{mirror.url}/updates"))["id"])
    with pytest.raises(Forbidden):
        client.retry(local_build["id"])


def test_the_hosts_own_chroot_names_each_unchecked_build_requirement(daemon, project):
    task = daemon.build(render_spec(tags="BuildRequires: absent-devel >= 2, make"), project)
    assert (task["chroot"], task["state"]) == (CHROOT, "succeeded")
    (warning,) = task["summary"][0]["warnings"]
    assert "absent-devel >= 2, make." in warning and "`-r CHROOT` installs them" in warning
    assert daemon.build(render_spec(), project)["summary"][0]["warnings"] == []


def test_doctor_shows_the_cache(build, daemon):
    build(render_spec())
    findings = {finding["check"]: finding for finding in daemon.run_json("doctor")}
    assert re.search(r"uses [1-9]\d* of \d+ MiB .* with [1-9]\d* layers", findings["root cache"]["detail"])
    assert findings["pool local"]["verdict"] == "ok"


def test_a_private_project_is_a_repository_for_its_owners_builds(build, daemon, project):
    daemon.client.set_visibility(project, private=True)
    library = build(render_spec("library", content="ours"))
    text = render_spec(tags="BuildRequires: library", content="$(cat /opt/library/content)")
    client = daemon.create_client(daemon.client.create_token("tester", ["tester"])["secret"])
    upload = client.upload([text.encode()], filename="a.spec")["id"]
    request = BuildRequest(
        "tester/user", upload, [Variant("a.spec")], [TEST_CHROOT], repos=[library["repo_url"]]
    )
    assert read_content(daemon.assert_published_once(client.submit(request)["id"])) == "ours"


@pytest.mark.slow
def test_too_many_build_requires_are_rejected(build):
    tags = "".join(f"BuildRequires: {'a' * 1000}{index}\n" for index in range(1100))
    assert (
        "1048576 bytes" in build(render_spec(tags=tags), expected="missing_dependency")["reason"]["message"]
    )


@pytest.mark.slow
def test_rpm_runs_through_the_launcher(daemon, project, tmp_path):
    assert_launcher_applies(daemon, project, tmp_path, "-r", TEST_CHROOT)


@pytest.mark.slow
def test_a_shell_enters_the_root_with_its_build_requires(daemon, project):
    assert_causes_are_named(daemon, project, chroots=[TEST_CHROOT])
    build_id = assert_shell_works(daemon, project, tags="BuildRequires: make", chroots=[TEST_CHROOT])
    result = daemon.run_cli("shell", build_id, "--", "rpm -E %dist; rpm -q --qf %{NAME} make", input="")
    assert result.stdout == ".td1\nmake"
    daemon.run_cli("release", build_id)


@pytest.mark.slow
def test_a_shell_enters_the_root_of_a_chains_failed_member(daemon, project, tmp_path):
    (tmp_path / "base.spec").write_text(render_spec("base", content="from-base"))
    (tmp_path / "hello.spec").write_text(render_failing_spec(tags="BuildRequires: base"))
    options = ["-p", project, "-r", TEST_CHROOT, "--chain", "--keep", "--scratch"]
    build_id = daemon.run_json("build", *options, *tmp_path.glob("*.spec"), status=1)["id"]
    result = daemon.run_cli("shell", build_id, "--", "cat", "evidence", "/opt/base/content", input="")
    assert result.stdout == "found-42\nfrom-base\n"
    daemon.run_cli("release", build_id)
