"""What an upload may contain, and how it stores sparse files."""

import os
import subprocess

import pytest

from rpmsmith_backend.config.installation import Installation
from rpmsmith_backend.config.settings import Config
from rpmsmith_backend.errors import BadRequest
from rpmsmith_backend.system.tarstream import iter_members
from rpmsmith_cli.sources.upload_archive import UploadArchive
from tests.support.specs import render_spec

MiB = 2**20


@pytest.mark.parametrize("options", [[], ["--sources", "."]], ids=["listed", "directory"])
@pytest.mark.parametrize("target", ["state/api-token", "rpmsmith.toml"])
def test_a_source_that_links_to_a_private_file_is_rejected_by_name(
    daemon, project, tmp_path, target, options
):
    (tmp_path / "a.spec").write_text(render_spec(tags="Source0: notes.txt"))
    (tmp_path / "notes.txt").symlink_to(daemon.dir / target)
    stderr = daemon.run_cli("build", "-p", project, "a.spec", *options, cwd=tmp_path, status=2).stderr
    assert f"notes.txt leads to {daemon.dir / target}" in stderr


def test_all_of_the_state_directory_except_the_results_is_private(daemon, project, tmp_path):
    daemon.build(render_spec(), project)
    archive = UploadArchive(daemon.state, Installation(daemon.state, Config()).list_private_paths())
    for path in set(daemon.state.iterdir()) - {daemon.state / "results"}:
        (link := tmp_path / path.name).symlink_to(path)
        with pytest.raises(BadRequest, match="private files"):
            archive.add_tree(link, as_sources=False) if path.is_dir() else archive.add_file(
                link, "a", linkable=True
            )
    archive.add_tree(daemon.state / "results" / project, as_sources=True)


@pytest.mark.parametrize(
    ("data_count", "trailing_hole_size"), [(0, MiB), (1, 0), (4, 0), (4, MiB), (25, 0), (25, MiB), (2100, 0)]
)
def test_a_sparse_file_is_unpacked_with_its_content_and_its_holes(tmp_path, data_count, trailing_hole_size):
    (tmp_path / "tree").mkdir()
    name, stride = "long" * 40, 2**16 + 4096
    with (tmp_path / "tree" / name).open("wb") as file:
        for index in range(data_count):
            os.pwrite(file.fileno(), b"data %d" % index, (index + 1) * stride)
        file.truncate(file.seek(0, os.SEEK_END) + trailing_hole_size)
    (tmp_path / "tree/next").write_text("next")
    archive = UploadArchive(tmp_path / "state", [])
    directory = archive.add_tree(tmp_path / "tree", as_sources=False)
    with (tmp_path / "upload.tar").open("w+b") as file:
        file.writelines(archive.generate_chunks())
        file.seek(0)
        assert [member.name.rpartition("/")[2] for member in iter_members(file)] == ["0", name, "next"]
    subprocess.run(["tar", "-xf", "upload.tar"], cwd=tmp_path, check=True)
    subprocess.run(["diff", "-rq", "tree", directory], cwd=tmp_path, check=True)
    status = (tmp_path / directory / name).stat()
    assert status.st_blocks * 512 <= status.st_size // 3


def test_the_holes_of_an_input_take_no_space_in_the_upload_or_on_the_builder(daemon, project, tmp_path):
    (tmp_path / "stage").mkdir()
    subprocess.run(["truncate", "-s", "9G", tmp_path / "stage/disk.img"], check=True)
    script = f'test "$(stat -c "%%s %%b" %{{stage}}/disk.img)" = "{9 * 2**30} 0"'
    (tmp_path / "a.spec").write_text(render_spec(build=script))
    daemon.run_cli("build", "-p", project, "--input", "stage=stage", "a.spec", cwd=tmp_path)
    assert max(path.stat().st_size for path in daemon.state.glob("uploads/*.tar")) < 2**30
