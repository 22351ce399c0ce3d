"""Where a spec's files are found, and which files it cannot reach."""

import hashlib
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rpmsmith_backend.errors import BadRequest
from rpmsmith_cli.sources.distgit import Checksum, find_lookaside, parse_lookaside, read_checksums
from rpmsmith_cli.sources.spec import Spec
from tests.support.git_repository import GitRepository, write_files
from tests.support.specs import render_spec

SHA512 = hashlib.sha512(b"released").hexdigest()
ENTRY = f"SHA512 (data.txt) = {SHA512}\n"


def read_source(locator, source):
    return locator.locate_source(source, Spec(sources=["first", source])).read_text()


def test_a_source_is_found_in_sources_or_by_its_path(resolve, tmp_path, monkeypatch):
    write_files(
        tmp_path, {"SPECS/a.spec": "", "SPECS/a": "1", "SOURCES/a": "2", "SOURCES/b": "3", "SPECS/x/c": "4"}
    )
    monkeypatch.chdir(tmp_path / "SPECS")
    locator = resolve("a.spec")
    assert [read_source(locator, each) for each in ("a", "http://host.invalid/b", "x/c")] == ["1", "3", "4"]
    assert locator.find_local_file("b").read_text() == "3"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("../secret", "needs secret, which is not in"),
        ("{directory}/secret", "needs secret, which is not in"),
        ("file://{directory}/secret", "only http, https and ftp"),
        (".git/config", "needs config, which is not in"),
        ("x/..", "names no file"),
        ("tool-%{{commit}}.tar", "does not define %{commit}"),
        ("http://127.0.0.1:1/%{{commit}}/a.tar", "%{commit}, which the chroot does not define"),
    ],
)
def test_a_spec_cannot_name_a_file_outside_its_directory(resolve, tmp_path, source, message):
    write_files(tmp_path, {"package/a.spec": "", "package/.git/config": "", "secret": "secret"})
    locator, source = resolve(tmp_path / "package/a.spec"), source.format(directory=tmp_path)
    assert locator.find_local_file(source) is None
    with pytest.raises(BadRequest) as error:
        read_source(locator, source)
    assert message in str(error.value)


@pytest.mark.parametrize("argument", ["rpm", "rpm/a.spec"])
def test_only_the_users_own_links_may_leave_a_checkout(resolve, tmp_path, argument):
    write_files(tmp_path, {"home/key": "key"})
    links = {"outside": tmp_path / "home/key", "SOURCES": tmp_path / "home", "inside": Path("../COPYING")}
    links |= {"config": Path("../.git/config"), "ignored": Path("../.env")}
    files = {"rpm/a.spec": render_spec(), "COPYING": "license", ".gitignore": ".env", ".env": "token"}
    repository = GitRepository(
        tmp_path / "tool", files | {f"rpm/{name}": link for name, link in links.items()}
    )
    (repository.path / "rpm/own").symlink_to(tmp_path / "home/key")
    locator = resolve(repository.path / argument)
    assert (read_source(locator, "inside"), read_source(locator, "own")) == ("license", "key")
    assert locator.find_local_file("own") is None
    for name in ("outside", "key", "config", "ignored"):
        assert locator.find_local_file(name) is None
        with pytest.raises(BadRequest, match=r"symbolic link|git ignores"):
            read_source(locator, name)


def test_a_download_must_have_the_checksum_in_sources(resolve, site, tmp_path):
    write_files(tmp_path, {"tool.spec": "", "sources": ENTRY, "site/data.txt": "replaced"})
    with pytest.raises(
        BadRequest, match=rf"data\.txt from {site.url}/data\.txt does not match .* not {SHA512}"
    ):
        read_source(resolve(tmp_path / "tool.spec"), f"{site.url}/data.txt")
    (site.directory / "data.txt").write_text("released")
    for _ in range(2):
        assert read_source(resolve(tmp_path / "tool.spec"), f"{site.url}/data.txt") == "released"
    assert len(site.requests) == 2
    (tmp_path / "data.txt").write_text("stale")
    with pytest.raises(BadRequest, match=rf"data\.txt from {tmp_path} does not match"):
        read_source(resolve(tmp_path / "tool.spec"), "data.txt")


def test_a_listed_file_comes_from_the_lookaside_cache_before_its_url(resolve, site, tmp_path):
    write_files(tmp_path, {"tool.spec": "", "sources": ENTRY})
    lookaside = parse_lookaside(f"{site.url}/pkgs/")
    with pytest.raises(BadRequest, match="which `sources` lists: name its lookaside cache with --lookaside"):
        read_source(resolve(tmp_path / "tool.spec"), "data.txt")
    with pytest.raises(BadRequest, match=r"/pkgs/tool/data\.txt/.* 404.*/upstream/data\.txt: HTTP Error 404"):
        read_source(resolve(tmp_path / "tool.spec", lookaside), f"{site.url}/upstream/data.txt")
    write_files(
        site.directory, {f"pkgs/tool/data.txt/sha512/{SHA512}/data.txt": "released", "data.txt": "other"}
    )
    assert read_source(resolve(tmp_path / "tool.spec", lookaside), f"{site.url}/data.txt") == "released"


@pytest.mark.parametrize(
    ("remote", "host"),
    [
        ("https://src.fedoraproject.org/rpms/tool.git", "src.fedoraproject.org"),
        ("ssh://me@pkgs.fedoraproject.org/forks/me/rpms/tool", "src.fedoraproject.org"),
        ("git@gitlab.com:redhat/centos-stream/rpms/tool.git", "sources.stream.centos.org"),
        ("https://example.com/src.fedoraproject.org/tool", None),
    ],
)
def test_the_remote_selects_the_lookaside_cache(remote, host):
    template = find_lookaside(["/srv/tool.git", remote])
    assert (template and template.split("/")[2]) == host


@settings(max_examples=40)
@given(
    name=st.text("aé1 ().+=-", max_size=12).map("a{}z".format),
    algorithm=st.sampled_from(["md5", "sha256", "sha512"]),
    line=st.sampled_from(
        ["{label} ({name}) = {digest}", "{label}({name})= {digest} ", "{digest}  {name}", "{digest} *{name}"]
    ),
    change_case=st.sampled_from([str.lower, str.upper]),
    start=st.sampled_from(["", "\ufeff", "# comment\r\n\r\n"]),
    end=st.sampled_from(["", "\n", "\r\n\r\n"]),
)
def test_sources_is_read_however_it_is_saved(tmp_path, name, algorithm, line, change_case, start, end):
    digest = hashlib.new(algorithm, name.encode()).hexdigest()
    text = line.format(label=change_case(algorithm), name=name, digest=change_case(digest))
    write_files(tmp_path, {"sources": start + text + end})
    assert read_checksums(tmp_path / "sources") == {name: Checksum(name, algorithm, digest)}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (ENTRY[:-5], "line 1: .* is not a complete SHA512 checksum"),
        (f"{ENTRY}<<<<<<< HEAD", "line 2: expected"),
        (ENTRY + ENTRY.replace("= 1", "= 2"), "line 2: data.txt has two different checksums"),
        (ENTRY.encode("utf-16"), "UTF-16"),
    ],
)
def test_an_invalid_sources_file_is_rejected(tmp_path, content, message):
    write_files(tmp_path, {"sources": content})
    with pytest.raises(BadRequest, match=message):
        read_checksums(tmp_path / "sources")


def test_an_unrelated_file_may_be_named_sources(resolve, tmp_path):
    write_files(tmp_path, {"a.spec": "", "sources": "main.c util.c"})
    assert read_source(resolve(tmp_path / "a.spec"), "sources") == "main.c util.c"


def test_a_downloaded_spec_has_its_files_beside_it_on_the_server(resolve, site, tmp_path, monkeypatch):
    files = {"my tool.spec": "spec", "fix é.patch": "patch", "sources": ENTRY, "data.txt": "released"}
    write_files(site.directory / "raw", files)
    write_files(tmp_path, {"secret": "secret"})
    monkeypatch.chdir(tmp_path)
    locator = resolve(f"{site.url}/raw/my%20tool.spec?ref=main")
    assert (locator.spec.name, locator.spec.read_text()) == ("my tool.spec", "spec")
    assert (
        read_source(locator, "fix é.patch") == locator.find_local_file("fix é.patch").read_text() == "patch"
    )
    assert read_source(locator, f"{site.url}/raw/data.txt") == "released"
    with pytest.raises(BadRequest, match="needs secret, which is not beside it on the server"):
        read_source(locator, str(tmp_path / "secret"))
