"""What a build's statement records."""

import hashlib
import io
import json
import subprocess
import tarfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rpmsmith_backend.errors import NotFound
from rpmsmith_backend.request import BuildRequest, Input, Revision, Variant
from rpmsmith_worker.results.provenance.build_root import RootPackage, format_root_log, read_root_packages
from rpmsmith_worker.results.provenance.upload_digests import UploadDigests
from tests.support.daemon import CHROOT
from tests.support.provenance import select_dependencies, verify_provenance
from tests.support.specs import render_spec

DIR_HASH = "find . -type f | cut -c3- | LC_ALL=C sort | xargs -r sha256sum | sha256sum | cut -d' ' -f1"


def create_tar(files):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for name, content in files.items():
            (member := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def test_a_build_records_its_sources_and_options_and_no_secret(daemon, project):
    forge = 'echo {} | tee "$OUT/provenance.json" >"$OUT/root.log"'
    files = {"a.spec": render_spec(build=forge).encode(), "src/a.txt": b"a", "src/caf\udce9": b"b"}
    files |= {"tree/x": b"x", "unused/y": b"y"}
    revision = Revision("a" * 40, "https://me:hunter2@example.org/a.git", "v1", "a.spec", dirty=True)
    variant = Variant("a.spec", sources="src", inputs=[Input("tree", "tree")], revision=revision)
    upload = daemon.client.upload([create_tar(files)])["id"]
    options = {"defines": {"a": "1"}, "with_options": ["b"], "environment": {"TOKEN": "hunter2"}}
    build_id = daemon.client.submit(BuildRequest(project, upload, [variant], **options))["id"]
    task = daemon.assert_published_once(build_id)
    statement = verify_provenance(task["result_dir"])
    assert statement == daemon.run_json("provenance", build_id) and "hunter2" not in json.dumps(statement)
    definition = statement["predicate"]["buildDefinition"]
    expected = {
        "project": project,
        "chroot": CHROOT,
        "defines": {"a": "1"},
        "with": ["b"],
        "environment": ["TOKEN"],
    }
    assert expected.items() <= definition["externalParameters"].items()
    assert definition["internalParameters"]["builders"] == [
        {key: task["builder"][key] for key in ("pool", "host")}
    ]
    described = select_dependencies(statement, "spec") | select_dependencies(statement, "source")
    assert {name: each["digest"]["sha256"] for name, each in described.items()} == {
        name.replace("\udce9", r"\xe9"): hashlib.sha256(files[name]).hexdigest() for name in list(files)[:3]
    }
    assert select_dependencies(statement, "input").keys() == {"tree/"}
    (commit,) = select_dependencies(statement, "commit").values()
    assert (commit["uri"], commit["digest"]) == ("git+https://example.org/a.git@v1", {"gitCommit": "a" * 40})
    assert commit["annotations"]["dirty"]


@pytest.mark.slow
def test_a_failed_or_scratch_build_has_no_statement(daemon, project):
    for build_id in (
        daemon.submit(render_spec(build="false"), project),
        daemon.submit(render_spec(), project, scratch=True),
    ):
        assert not list(Path(daemon.wait(build_id)["result_dir"]).glob("provenance*"))
        with pytest.raises(NotFound, match="has no provenance"):
            daemon.client.get_provenance(build_id, CHROOT)
    build_id = daemon.submit(render_spec(), project)
    daemon.wait(build_id)
    rows = [line.split()[:2] for line in daemon.run_cli("provenance", build_id).stdout.splitlines()]
    assert rows[1:] == [
        ["output", "hello-1-1.noarch.rpm"],
        ["output", "hello-1-1.src.rpm"],
        ["spec", "hello.spec"],
    ]


def test_digests_are_those_of_the_unpacked_files(tmp_path):
    (tree := tmp_path / "tree/sub").mkdir(parents=True)
    with (tree / "sparse").open("wb") as file:
        for offset in (3 << 20, 5 << 20):
            file.seek(offset)
            file.write(b"data" * 2000)
        file.truncate(8 << 20)
    (tree.parent / "sub-b").write_text("b")
    (tree / "hard").hardlink_to(tree.parent / "sub-b")
    (tree / "soft").symlink_to("hard")
    (tmp_path / "tree2").write_text("beside it")
    subprocess.run(
        ["tar", "--sparse", "--format=gnu", "-cf", "a.tar", "./tree", "tree2"], cwd=tmp_path, check=True
    )
    assert (tmp_path / "a.tar").stat().st_size < 1 << 20
    digests = UploadDigests(tmp_path / "a.tar", lambda: None)
    expected = subprocess.check_output(DIR_HASH, shell=True, cwd=tree.parent, text=True).strip()
    assert digests.hash_directory("tree/") == expected and digests.links == {"tree/sub/soft": "hard"}
    assert len(digests.list_paths(".")) == 5


@settings(max_examples=30)
@given(
    st.lists(st.tuples(st.text("ab-1:.~", min_size=1), st.from_regex(r"a([a /:]{0,9}b)?", fullmatch=True)))
)
def test_a_root_log_is_read_back_without_what_scripts_have_added(tmp_path_factory, rows):
    packages = [RootPackage(nevra, repository, "sha256", "ab") for nevra, repository in rows]
    directory = tmp_path_factory.getbasetemp()
    (directory / "root.log").write_text(format_root_log(packages) + "forged-1-1.noarch  a  sha256:ab\n")
    assert read_root_packages(directory, has_clean_root=True) == packages
