"""Everything in repomd.xml other than the package lists."""

import os
import shutil
import struct
import zlib
from pathlib import Path

import pytest

from rpmsmith_createrepo.errors import RepoError
from rpmsmith_createrepo.repository import Change
from tests.createrepo import reference_tools
from tests.createrepo.conftest import create_fake_signature

COMPS = """<?xml version="1.0" encoding="UTF-8"?>
<comps><group><id>tools</id><name>Outils é</name><description>d</description>
<packagelist><packagereq type="mandatory">{}</packagereq></packagelist></group></comps>
"""


def test_other_tools_records_survive_and_are_signed(repo, sample_rpms, tmp_path):
    repository = repo.open_repository(sign=create_fake_signature, grace=0)
    repository.apply(Change())
    for name in "updateinfo.xml", "modules.yaml", "appstream.xml":
        (tmp_path / name).write_text(f"<{name}/>")
        reference_tools.run_modifyrepo(repo.directory, tmp_path / name)
    foreign_records = {
        kind: reference_tools.verify_records(repo.directory)[kind]
        for kind in ("updateinfo", "modules", "appstream")
    }
    repo.copy_rpms("a", sample_rpms[0])
    for change in Change(), Change(add=["a"]), Change(full=True), Change(remove=["a"]):
        repository.apply(change)
        assert reference_tools.verify_records(repo.directory).items() >= foreign_records.items()
        signature = create_fake_signature((repo.repodata / "repomd.xml").read_bytes())
        assert (repo.repodata / "repomd.xml.asc").read_bytes() == signature
        repo.delete_cache()


def test_groups_follow_comps_xml(repo):
    repo.open_repository().apply(Change())
    for text in COMPS.format("a").encode(), COMPS.format("b").replace("\n", "\r\n").encode("utf-8-sig"):
        (repo.directory / "comps.xml").write_bytes(text)
        repo.open_repository().apply(Change())
        files = reference_tools.verify_records(repo.directory)
        assert files["group"].read_bytes() == reference_tools.gunzip(files["group_gz"].read_bytes()) == text
    (repo.directory / "comps.xml").unlink()
    repo.open_repository().apply(Change())
    assert list(reference_tools.verify_records(repo.directory)) == ["primary", "filelists", "other"]


def test_dnf_installs_a_group(repo, rpmbuild, url, tmp_path):
    repo.copy_rpms("a", *rpmbuild("dup"))
    (repo.directory / "comps.xml").write_text(COMPS.format("dup"))
    repo.open_repository().apply(Change(full=True))
    reference_tools.run_dnf(tmp_path / "system", url, "install", "@tools")
    assert (tmp_path / "system/usr/share/dup/content").exists()


def test_groups_from_another_file_survive(repo, tmp_path):
    repo.copy_rpms("a")
    (tmp_path / "groups.xml").write_text(COMPS.format("a"))
    reference_tools.run_createrepo(repo.directory, "--groupfile", tmp_path / "groups.xml")
    repo.open_repository().apply(Change(full=True))
    assert "group" in reference_tools.verify_records(repo.directory)


@pytest.mark.parametrize("broken", ["<comps>", '<?xml version="1.0" encoding="ANSI"?><comps/>'])
def test_broken_comps_is_reported_but_stops_no_build(repo, sample_rpms, broken):
    hrefs = repo.copy_rpms("a", sample_rpms[0])
    (repo.directory / "comps.xml").write_text(COMPS.format("a"))
    repo.open_repository().apply(Change())
    (repo.directory / "comps.xml").write_text(broken)
    with pytest.raises(RepoError, match=r"comps\.xml is not well-formed"):
        repo.open_repository().apply(Change())
    hrefs += repo.copy_rpms("b", sample_rpms[1])
    repo.open_repository().apply(Change(add=["b"]))
    assert repo.list_hrefs() == hrefs
    assert reference_tools.verify_records(repo.directory)["group"].read_text() == COMPS.format("a")


# Debian does not package appstream-builder. If the real one is installed, the tests use it.
FAKE_BUILDER = f"""#!/usr/bin/python3
import gzip, pathlib, sys
assert not pathlib.Path("{Path.home()}").exists(), "the builder is not confined"
options = dict(argument[2:].partition("=")[::2] for argument in sys.argv[1:])
text = f'<components origin="{{options["origin"]}}">'
for rpm in pathlib.Path(options["packages-dir"]).rglob("*.rpm"):
    text += f"<pkgname>{{rpm.resolve(True).name.rsplit('-', 2)[0]}}</pkgname>"
output = pathlib.Path(options["output-dir"])
output.mkdir()
(output / (options["basename"] + ".xml.gz")).write_bytes(gzip.compress(text.encode() + b"</components>"))
(output / (options["basename"] + "-icons.tar.gz")).write_bytes(gzip.compress(bytes(1024)))
"""


def install_builder(subdirectory, monkeypatch, script):
    (subdirectory / "appstream-builder").write_text(script)
    (subdirectory / "appstream-builder").chmod(0o755)
    monkeypatch.setenv("PATH", f"{subdirectory}:{os.environ['PATH']}")


def render_icon():
    parts = (
        (b"IHDR", struct.pack(">IIB4x", 64, 64, 8)),
        (b"IDAT", zlib.compress(bytes(65 * 64))),
        (b"IEND", b""),
    )
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        len(data).to_bytes(4) + kind + data + zlib.crc32(kind + data).to_bytes(4) for kind, data in parts
    )


@pytest.fixture
def application(rpmbuild, tmp_path, monkeypatch):
    if not shutil.which("appstream-builder"):
        install_builder(tmp_path, monkeypatch, FAKE_BUILDER)

    def build(name):
        metainfo = f"""<?xml version="1.0"?><component type="desktop"><id>{name}.desktop</id>
            <name>{name}</name><metadata_license>CC0-1.0</metadata_license><summary>s</summary></component>"""
        desktop = (
            f"[Desktop Entry]\nType=Application\nName={name}\nComment=c\nIcon={name}\nCategories=Game;\n"
        )
        files = (
            (f"/usr/share/metainfo/{name}.appdata.xml", metainfo),
            (f"/usr/share/applications/{name}.desktop", desktop),
            (f"/usr/share/icons/hicolor/64x64/apps/{name}.png", render_icon()),
        )
        return rpmbuild(name, files=files)[0]

    return build


def read_catalogue(repo):
    return reference_tools.gunzip(
        reference_tools.verify_records(repo.directory)["appstream"].read_bytes()
    ).decode()


def test_appstream_describes_only_listed_packages(repo, application, sample_rpms):
    repository = repo.open_repository(appstream_origin="acme/tools")
    repository.apply(Change())
    for name in "chess", "draughts", "unlisted":
        repo.copy_rpms(name, application(name))
    repository.apply(Change(add=["chess", "draughts"]))
    assert 'origin="acme/tools"' in read_catalogue(repo)
    assert "<pkgname>chess<" in read_catalogue(repo) and "unlisted" not in read_catalogue(repo)
    assert "appstream-icons" in reference_tools.verify_records(repo.directory)
    repository.apply(Change(remove=["chess"]))
    assert "<pkgname>draughts<" in read_catalogue(repo) and "chess" not in read_catalogue(repo)
    repository.apply(Change(remove=["draughts"]))
    assert "appstream" not in reference_tools.verify_records(repo.directory)


def test_appstream_builder_runs_only_for_applications_and_may_fail(
    repo, application, sample_rpms, tmp_path, monkeypatch, caplog
):
    repository = repo.open_repository(appstream_origin="acme/tools")
    hrefs = repo.copy_rpms("a", application("chess"))
    repository.apply(Change(add=["a"]))
    install_builder(tmp_path, monkeypatch, "#!/bin/sh\necho broken >&2; exit 1")
    hrefs += repo.copy_rpms("b", sample_rpms[0])
    repository.apply(Change(add=["b"]))
    assert "chess" in read_catalogue(repo)
    hrefs += repo.copy_rpms("c", application("draughts"))
    repository.apply(Change(add=["c"]))
    assert repo.list_hrefs() == hrefs
    assert "appstream" not in reference_tools.verify_records(repo.directory)
    assert "broken" in caplog.text


def test_operator_can_disable_appstream(repo, application):
    repo.copy_rpms("a", application("chess"))
    (repo.directory.parent / ".disable-appstream").touch()
    repo.open_repository(appstream_origin="acme/tools").apply(Change(add=["a"]))
    assert "appstream" not in reference_tools.verify_records(repo.directory)
