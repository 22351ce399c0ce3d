"""Tar files from users, and from builders."""

import io
import tarfile
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from rpmsmith_backend.config.installation import Installation
from rpmsmith_backend.config.settings import Config, Limits
from rpmsmith_backend.errors import BadRequest
from rpmsmith_backend.request import BuildRequest, Variant
from rpmsmith_backend.store import uploads
from rpmsmith_worker.errors import BuilderLost
from rpmsmith_worker.remote.transfer import download_directory

FILE, DIRECTORY, SYMLINK, HARDLINK, DEVICE = (
    tarfile.REGTYPE,
    tarfile.DIRTYPE,
    tarfile.SYMTYPE,
    tarfile.LNKTYPE,
    tarfile.CHRTYPE,
)


def create_tar(*entries):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, kind, *target in entries:
            member = tarfile.TarInfo(name)
            member.type, member.mode, member.linkname = kind, 0o6777, "".join(target)
            member.size = 7 * (kind == FILE)
            archive.addfile(member, io.BytesIO(b"Name: a"))
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (create_tar(("../a.spec", FILE)), "points outside"),
        (create_tar(("/a.spec", FILE)), "points outside"),
        (create_tar(("up", SYMLINK, ".."), ("up/x", FILE)), "through a symbolic link"),
        (create_tar(("up", SYMLINK, "/etc"), ("x", HARDLINK, "up/passwd")), "through a symbolic link"),
        (create_tar(("a/" * 30_000 + "x", FILE)), "more than 4096 characters or 100 components"),
        (create_tar(("null", DEVICE)), "not a regular file"),
        (create_tar(("a.spec", SYMLINK, "/etc/passwd")), "has no file 'a.spec'"),
        (create_tar(("a.spec", FILE)), "has no directory 'sources'"),
        (create_tar(("a.spec", FILE))[:700], "is truncated"),
        (create_tar(("x" * 100_000, FILE)), "header is larger than 65536 bytes"),
        (create_tar(*((str(index), FILE) for index in range(11))), "limits.upload_files"),
        (b"Not a tar file.\n" * 100, "not a complete, uncompressed tar file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unsafe_or_incomplete_upload_is_rejected(tmp_path, data, message):
    installation = Installation(tmp_path, Config(limits=Limits(upload_files=10)))
    uploads.get_archive_path(installation, "id").write_bytes(data)
    with pytest.raises(BadRequest, match=message):
        uploads.check_upload(installation, BuildRequest("a/b", "id", [Variant("a.spec", sources="sources")]))


def test_a_valid_upload_is_accepted(tmp_path):
    installation = Installation(tmp_path, Config())
    uploads.get_archive_path(installation, "id").write_bytes(
        create_tar(("a.spec", FILE), ("sources/a", FILE))
    )
    uploads.check_upload(installation, BuildRequest("a/b", "id", [Variant("a.spec", sources="sources")]))


class FakeConnection:
    """A connection whose tar command prints the given bytes."""

    local_directory = None
    check_open = staticmethod(lambda: None)

    def __init__(self, data):
        self.read = io.BytesIO(data).read

    @contextmanager
    def start(self, _):
        yield SimpleNamespace(
            read=self.read, wait_for_exit=int, read_stderr=str, connection=SimpleNamespace(ping=int)
        )


names = st.lists(
    st.sampled_from(["a", "b", "..", ".", "", ".hidden", "\n", "x" * 300]), min_size=1, max_size=4
).map("/".join)
entries = st.lists(
    st.tuples(names, st.sampled_from([FILE, FILE, DIRECTORY, SYMLINK, HARDLINK, DEVICE]), names), max_size=8
)


VALID_ENTRIES = [("a", FILE, ""), ("b", DIRECTORY, ""), ("b/a", FILE, "")]


@example(VALID_ENTRIES, None)
@given(entries, st.none() | st.integers(0, 3000))
def test_a_download_writes_only_regular_files_inside_its_directory(tmp_path_factory, entries, truncate_at):
    parent = tmp_path_factory.mktemp("download")
    target = parent / "1/2/3/4/target"
    target.mkdir(parents=True)
    with suppress(BuilderLost):
        download_directory(FakeConnection(create_tar(*entries)[:truncate_at]), "results", target, Limits())
        if any(entry[:2] == ("a", FILE) for entry in entries):
            assert (target / "a").read_text() == "Name: a"
    if (entries, truncate_at) == (VALID_ENTRIES, None):
        assert (target / "b/a").read_text() == "Name: a"
    for path in set(parent.rglob("*")) - {target, *target.parents}:
        assert path.is_relative_to(target)
        assert not path.is_symlink()
        assert not path.name.startswith(".")
        assert path.is_dir() or path.stat().st_mode & 0o177111 == 0o100000
