"""Directories and git URLs: the spec that is found, the archive and the release."""

import re
import subprocess
import tarfile
from itertools import pairwise
from pathlib import Path

import pytest
import solv

from rpmsmith_backend.errors import BadRequest
from rpmsmith_backend.request import SNAPSHOT_MACRO, Revision
from rpmsmith_cli.sources.snapshot import append_to_release
from rpmsmith_cli.sources.spec import Spec, read_spec
from tests.support.git_repository import GitRepository, write_files
from tests.support.specs import render_spec

SPEC = render_spec(tags="Source0: hello-1.tar.gz")
AUTO_SPEC = render_spec(extra="%changelog\n%autochangelog").replace("Release: 1", "Release: %autorelease")


def locate_first_source(locator, source="hello-1.tar.gz"):
    return locator.locate_source(source, Spec("hello", version="1", sources=[source], prep="%setup -q"))


def read_archive(locator, source="hello-1.tar.gz"):
    with tarfile.open(locate_first_source(locator, source)) as archive:
        return {
            member.name.removeprefix("hello-1/"): member.linkname
            or archive.extractfile(member).read().decode()
            for member in archive
            if not member.isdir()
        }


def query_spec(locator, template):
    command = ["rpmspec", "-q", "--srpm", "-Ddist %{nil}", "--qf", template, locator.spec]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


@pytest.mark.parametrize("is_checkout", [True, False])
@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["a.spec", "rpm/b.spec"], "a.spec"),
        (["tests/a.spec", "contrib/rpm/B.SPEC"], "B.SPEC"),
        (["other.spec", "tool.spec"], "tool.spec"),
        (["a.spec", "b.spec"], r"has 2 specs \(a.spec, b.spec\): choose one with --spec"),
        (["a.spec.in"], "has no .spec file; a.spec.in is a template"),
    ],
)
def test_the_nearest_spec_is_found(resolve, tmp_path, is_checkout, names, expected):
    files = (
        dict.fromkeys(names, SPEC) | {"pyinstaller.spec": "a = Analysis()"}
        if len(names) > 1
        else {names[0]: ""}
    )
    (GitRepository if is_checkout else write_files)(tmp_path / "tool", files)
    if " " in expected:
        with pytest.raises(BadRequest, match=expected):
            resolve(tmp_path / "tool")
        expected = names[0]
        assert resolve(tmp_path / "tool", spec_path=expected).spec.name == expected
    else:
        assert resolve(tmp_path / "tool").spec.name == expected


def test_the_archive_has_the_tracked_files_as_they_are_now(resolve, tmp_path, capsys):
    files = {"rpm/a.spec": SPEC, "é x.c": "old", "gone": "", "link": Path("/etc/passwd"), "ci.yml": ""}
    files |= {
        ".gitignore": "*.key\n*.gz",
        ".gitattributes": "ci.yml export-ignore\nid export-subst",
        "id": "$Format:%H$",
    }
    repository = GitRepository(tmp_path / "tool", files)
    commit = repository.run_git("rev-parse", "HEAD")
    write_files(repository.path, {"a.key": "secret", "rpm/hello-1.tar.gz": "stale", "notes": "private"})
    clean = resolve(repository.path)
    expected = {name: str(content) for name, content in files.items() if name != "ci.yml"} | {"id": commit}
    assert read_archive(clean) == read_archive(resolve(repository.path / "rpm")) == expected
    assert (
        locate_first_source(clean).read_bytes() == locate_first_source(resolve(repository.path)).read_bytes()
    )
    assert clean.revision == Revision(commit, spec="rpm/a.spec")
    assert "Untracked files are not archived: notes" in capsys.readouterr().err

    write_files(repository.path, {"é x.c": "new", "added.c": "added"})
    (repository.path / "gone").unlink()
    repository.run_git("add", "--intent-to-add", "added.c")
    git_files = {path: path.read_bytes() for path in repository.path.glob(".git/**") if path.is_file()}
    dirty = resolve(repository.path)
    archive = read_archive(dirty)
    assert (archive["é x.c"], archive["added.c"], {*expected} - {*archive}) == ("new", "added", {"gone"})
    assert {"a.key", "notes"}.isdisjoint(archive) and dirty.revision.dirty
    assert "uncommitted changes in added.c, gone, é x.c" in capsys.readouterr().err
    assert git_files == {
        path: path.read_bytes() for path in repository.path.glob(".git/**") if path.is_file()
    }
    assert read_archive(resolve(f"{repository.path}#HEAD")) == expected


@pytest.mark.parametrize("suffix", [".tar", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst", ".ZIP"])
def test_the_sources_name_selects_the_format(resolve, tmp_path, suffix):
    write_files(tmp_path / "tool", {"a.spec": SPEC, "bin/run": "script", "link": Path("bin/run")})
    (tmp_path / "tool/bin/run").chmod(0o700)
    GitRepository(tmp_path / "tool").commit()
    archive = locate_first_source(resolve(tmp_path / "tool"), f"hello-1{suffix}")
    if suffix == ".ZIP":
        subprocess.run(["unzip", "-q", archive], cwd=tmp_path, check=True)
    else:
        with tarfile.open(archive, {".tar": "r:", ".tgz": "r:gz"}.get(suffix, f"r:{suffix[5:]}")) as file:
            file.extractall(tmp_path, filter="tar")
    link = tmp_path / "hello-1/link"
    assert (link.is_symlink(), link.read_text(), link.stat().st_mode & 0o777) == (True, "script", 0o755)


def test_a_package_in_a_subdirectory_archives_only_that(resolve, tmp_path):
    repository = GitRepository(tmp_path, {"libs/a/a.spec": SPEC, "libs/a/a.c": "a", "other.c": "other"})
    write_files(tmp_path, {"other.c": "changed"})
    locator = resolve(tmp_path / "libs/a")
    assert (read_archive(locator), locator.revision.dirty) == ({"a.spec": SPEC, "a.c": "a"}, False)
    assert read_archive(resolve(tmp_path)) == read_archive(locator)
    write_files(repository.path, {"libs/a/a.c": "changed"})
    assert read_archive(resolve(tmp_path / "libs/a"))["a.c"] == "changed"


def test_submodules_are_archived_recursively(resolve, tmp_path):
    GitRepository(tmp_path / "inner", {"inner.c": "inner"})
    for name, child, files in (
        ("lib", "inner", {"lib.c": "lib", ".gitignore": "*.o"}),
        ("tool", "lib", {"a.spec": SPEC}),
    ):
        repository = GitRepository(tmp_path / name, files)
        repository.run_git("submodule", "-q", "add", f"../{child}", f"vendor/{child}")
        repository.commit()
    with pytest.raises(BadRequest, match="vendor/inner is not checked out: run `git submodule update"):
        read_archive(resolve(repository.path))
    repository.run_git("submodule", "-q", "update", "--init", "--recursive")
    write_files(repository.path, {"vendor/lib/lib.c": "edited", "vendor/lib/lib.o": "ignored"})
    locator = resolve(repository.path)
    archive = read_archive(locator)
    assert (archive["vendor/lib/lib.c"], archive["vendor/lib/vendor/inner/inner.c"]) == ("edited", "inner")
    assert locator.revision.dirty and "vendor/lib/lib.o" not in archive
    assert locator.find_local_file("vendor/lib/lib.c") and not locator.find_local_file("vendor/lib/lib.o")


@pytest.mark.parametrize(
    ("files", "mode", "is_archived"),
    [
        (
            ["README.md", "fix.patch", "update.sh", ".github/ci.yml", "tests/run.py", "arm.conf"],
            "auto",
            False,
        ),
        (["other/other.spec", "other/other.service"], "auto", False),
        (["README.md"], "always", True),
        (["src/main.c"], "auto", True),
        (["hello.sh"], "auto", True),
        (["src/main.c"], "never", False),
    ],
)
def test_a_url_stands_for_the_checkout_only_if_that_has_the_project(
    resolve, site, tmp_path, files, mode, is_archived
):
    spec = render_spec(tags="%ifarch arm\nSource1: arm.conf\n%endif", build="# see update.sh\nsh hello.sh")
    GitRepository(tmp_path / "tool", {"a.spec": spec, **dict.fromkeys(files, "")})
    (site.directory / "v1.tar.gz").write_text("download")
    source = locate_first_source(resolve(tmp_path / "tool", archive_mode=mode), f"{site.url}/v1.tar.gz")
    assert tarfile.is_tarfile(source) == is_archived


def test_the_signature_of_an_archived_source_is_empty(resolve, tmp_path):
    GitRepository(tmp_path, {"a.spec": SPEC, "other.tar.asc": "signature"})
    locator = resolve(tmp_path)
    locate_first_source(locator)
    sources = ("http://127.0.0.1:1/hello-1.tar.gz.asc", "hello-1.tar.sign", "other.tar.asc")
    assert [locator.locate_source(each, Spec()).read_text() for each in sources] == ["", "", "signature"]


def test_a_local_repository_is_cloned_if_it_is_bare_or_has_a_ref(resolve, tmp_path):
    repository = GitRepository(tmp_path / "tool", {"a.spec": SPEC})
    repository.export(tmp_path / "tool.git")
    repository.run_git("remote", "add", "origin", "https://me:secret@git.invalid/tool.git")
    assert read_archive(resolve(tmp_path / "tool.git")) == {"a.spec": SPEC}
    assert resolve(f"{repository.path}#main").revision.url == "https://git.invalid/tool.git"


def test_an_ignored_source_is_refused_and_an_untracked_one_is_recorded(resolve, tmp_path):
    GitRepository(tmp_path, {"a.spec": SPEC, ".gitignore": "*.gz"})
    write_files(tmp_path, {"hello-1.tar.gz": "ignored", "new.patch": "patch"})
    locator = resolve(tmp_path)
    with pytest.raises(BadRequest, match=r"needs hello-1\.tar\.gz, which git ignores"):
        locate_first_source(locator)
    assert not locator.revision.dirty and not locator.find_local_file("hello-1.tar.gz")
    assert locator.locate_source("new.patch", Spec()).read_text() == "patch" and locator.revision.dirty
    assert locate_first_source(resolve(tmp_path / "a.spec")).read_text() == "ignored"


def test_each_later_state_of_a_checkout_has_a_higher_release(resolve, tmp_path):
    repository, releases = GitRepository(tmp_path / "tool"), []

    def record_release(path=repository.path):
        releases.append(read_spec(resolve(path).spec).release)

    for date in ("2020-01-01T10:00:00Z", "2020-01-01T10:00:00Z", "2019-01-01T00:00:00Z"):
        commit = repository.commit({"a.spec": SPEC}, date=date)
        record_release()
    assert releases[-1] == f"1.20200101100000.3.g{commit[:7]}"
    repository.commit(date="2021-01-01T00:00:00Z")
    repository.run_git("clone", "-q", "--depth=1", repository.path.as_uri(), tmp_path / "shallow")
    record_release(tmp_path / "shallow")
    write_files(repository.path, {"a.spec": f"{SPEC}\n"})
    record_release()
    repository.commit()
    record_release()
    pool = solv.Pool()
    pool.setdisttype(solv.Pool.DISTTYPE_RPM)
    index = pool.add_repo("releases")
    packages = [index.add_solvable() for _ in releases]
    for package, release in zip(packages, releases, strict=True):
        package.evr = f"1-{release}.fc44"
    assert [old.evrcmp(new) for old, new in pairwise(packages)] == [-1] * 5
    assert read_spec(resolve(repository.path, keeps_release=True).spec).release == "1"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("\ufeffName: a\r\nrelease :\t2%{?dist} \r\n", "\ufeffName: a\r\nrelease :\t2.S%{?dist} \r\n"),
        ("\ufeffRelease: 2", "\ufeffRelease: 2.S"),
        (
            "%if 1\nRelease: %release\n%else\nRelease: 2%dist\n%endif",
            "%if 1\nRelease: %release.S\n%else\nRelease: 2.S%dist\n%endif",
        ),
        (
            "%description\nRelease: x\n%package b\nRelease: 3",
            "%description\nRelease: x\n%package b\nRelease: 3.S",
        ),
        ("%package b\nRelease: %{release}\n%install\nRelease: 1", None),
    ],
)
def test_only_release_tags_get_the_snapshot(text, expected):
    assert append_to_release(text, "S") == (expected or text)


def test_rpmautospec_counts_the_commits_of_a_version(resolve, tmp_path):
    repository = GitRepository(tmp_path / "tool", {"a.spec": AUTO_SPEC})
    repository.commit(
        {"a.spec": "\ufeff" + AUTO_SPEC.replace("Version: 1", "Version: 2").replace("\n", "\r\n")},
        "Update to 2",
    )
    repository.commit(message="Rebuild")
    commit = repository.commit(message="Fix a comment\n\n[skip changelog]")
    for argument in (repository.path, repository.path / "a.spec"):
        locator = resolve(argument)
        assert query_spec(locator, "%{release}\n[%{changelogname} %{changelogtext}\n]").splitlines() == [
            "3",
            "Zoë Packager <zoe@example.com> - 2-2 - Rebuild",
            "Zoë Packager <zoe@example.com> - 2-1 - Update to 2",
            "Zoë Packager <zoe@example.com> - 1-1 - Add the package",
        ]
        assert locator.revision.commit == commit
    write_files(repository.path, {"a.spec": AUTO_SPEC.replace("Version: 1", "Version: 2")})
    assert query_spec(resolve(repository.path), "%{release} %{changelogtext}") == "4 - Uncommitted changes"
    repository.run_git("clone", "-q", "--depth=1", repository.path.as_uri(), tmp_path / "shallow")
    with pytest.raises(BadRequest, match="git fetch --unshallow"):
        resolve(tmp_path / "shallow")


def test_autorelease_in_a_subdirectory_gets_the_snapshot(resolve, tmp_path):
    GitRepository(tmp_path, {"rpm/a.spec": AUTO_SPEC})
    locator = resolve(tmp_path)
    assert re.fullmatch(rf"\d{{14}}\.1\.g{locator.revision.commit[:7]}", locator.defines[SNAPSHOT_MACRO])


@pytest.mark.slow
def test_a_git_url_is_cloned_at_its_ref(resolve, site, tmp_path, capsys):
    GitRepository(tmp_path / "lib.git", {"lib.c": "lib"}).export(site.directory / "lib.git")
    repository = GitRepository(tmp_path / "tool", {"a.spec": SPEC, "pkg/b/b.spec": SPEC})
    repository.run_git("submodule", "-q", "add", "../lib.git", "lib")
    commits = {name: repository.commit({"state": name}) for name in ("tags/v1", "heads/fix/x", "pull/7/head")}
    for name, commit in commits.items():
        repository.run_git("update-ref", f"refs/{name}", commit)
    repository.run_git("reset", "-q", "--hard", "v1")
    repository.commit({"state": "main"})
    repository.export(site.directory / "tool.git")
    url = f"{site.url}/tool.git".replace("//", "//user:s3cret@")
    states = {"": "main", "#v1": "tags/v1", "#fix/x": "heads/fix/x", "#refs/pull/7/head": "pull/7/head"}
    for fragment, state in (states | {f"#{commits['tags/v1'][:8]}": "tags/v1"}).items():
        archive = read_archive(resolve(url + fragment))
        assert (archive["state"], archive["lib/lib.c"]) == (state, "lib")
    revision = Revision(commits["tags/v1"], f"{site.url}/tool.git", "v1", "pkg/b/b.spec")
    assert resolve(f"git+{url}#v1:pkg/b").revision == revision
    for fragment, message in (
        ("#absent", "absent"),
        ("#--upload-pack=x", "upload-pack"),
        ("#v1:..", "no directory"),
        ("x", "not found"),
    ):
        with pytest.raises(BadRequest, match=message) as error:
            resolve(url + fragment)
        assert "s3cret" not in str(error.value)
    assert "s3cret" not in capsys.readouterr().err


def test_a_cloned_spec_cannot_be_a_link_to_a_local_file(resolve, tmp_path):
    write_files(tmp_path, {"private": SPEC})
    GitRepository(tmp_path / "tool", {"a.spec": tmp_path / "private"})
    with pytest.raises(BadRequest, match="symbolic link"):
        resolve((tmp_path / "tool").as_uri())
