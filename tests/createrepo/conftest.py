import functools
import hashlib
import http.server
import multiprocessing
import shutil
import tempfile
import threading
from pathlib import Path
from urllib.parse import quote

import pytest

from rpmsmith_createrepo import chunks
from rpmsmith_createrepo.repository import MARKER, Repository
from tests.createrepo import reference_tools

# A worker of pytest-xdist has threads, and so cannot fork safely. The fork server has none.
process_context = multiprocessing.get_context("forkserver")
process_context.set_forkserver_preload([__name__, "tests.createrepo.test_safety"])
SMALL_CHUNK_BYTES = 4000  # about three packages, so that edits span chunks


@pytest.fixture(scope="session")
def rpmbuild(tmp_path_factory):
    @functools.cache
    def build(name, *, content="A", preamble="", description="Text", files=(), more="", source=False):
        """Return the RPMs of a spec whose main package has /usr/share/NAME/content and `files`."""
        top_directory = tmp_path_factory.mktemp("rpmbuild")
        installed = {f"/usr/share/{name}/content": content, **dict(files)}
        for path, text in installed.items():
            (top_directory / f"tree{path}").parent.mkdir(parents=True, exist_ok=True)
            (top_directory / f"tree{path}").write_bytes(text if isinstance(text, bytes) else text.encode())
        spec = [
            "# rpmbuild looks at the start of a spec to see whether it is text.\n" * 20,
            f"Name: {name}\nVersion: 1\nRelease: 1\nSummary: Test\nLicense: MIT\nBuildArch: noarch",
            f"AutoReqProv: no\n{preamble}\n%description\n{description}",
            f"%install\ncp -r {top_directory}/tree/. %{{buildroot}}\n%files",
            *(f'"{path}"' for path in installed),
            more,
        ]
        (top_directory / "spec").write_bytes("\n".join(spec).encode(errors="surrogateescape") + b"\n")
        defines = (
            f"_topdir {top_directory}",
            "__os_install_post %{nil}",
            "_invalid_encoding_terminates_build 0",
        )
        options = [f"--define={define}" for define in defines]
        reference_tools.run_program(
            "rpmbuild",
            "-ba" if source else "-bb",
            "--nodeps",
            *options,
            top_directory / "spec",
            HOME=top_directory,
        )
        return sorted(top_directory.glob("*RPMS/**/*.rpm"))

    return build


@pytest.fixture(scope="session")
def sample_rpms(rpmbuild):
    """Fifty RPMs of distinct names."""
    subpackages = (f"%package {n:02}\nSummary: s\n%description {n:02}\nd\n%files {n:02}" for n in range(49))
    return rpmbuild("many", more="\n".join(subpackages))


@pytest.fixture(scope="session")
def create_key():
    with tempfile.TemporaryDirectory() as parent_directory:  # short, for the agent's socket
        yield lambda: reference_tools.GpgKey(Path(tempfile.mkdtemp(dir=parent_directory)))


@pytest.fixture(scope="session")
def key(create_key):
    return create_key()


class RepositoryFixture:
    """A repository's directory and cache."""

    def __init__(self, root):
        self.results_directory = root / "results"
        self.directory = self.results_directory / "@grüppe" / ("tools:pr:7 +~^" + "x" * 150) / "epel-7-x86_64"
        self.repodata = self.directory / "repodata"
        self.cache = root / "cache"

    def open_repository(self, **options):
        return Repository(self.directory, cache_dir=self.cache, **options)

    def copy_rpms(self, subdirectory, *rpms, marked=False):
        """Copy `rpms` into `subdirectory`, and return their hrefs."""
        (self.directory / subdirectory).mkdir(parents=True, exist_ok=True)
        for rpm in rpms:
            shutil.copy2(rpm, self.directory / subdirectory)
        if marked:
            (self.directory / subdirectory / MARKER).touch()
        return [f"{subdirectory}/{rpm.name}" for rpm in rpms]

    def list_hrefs(self):
        return reference_tools.list_hrefs(self.directory)

    def delete_cache(self):
        shutil.rmtree(self.cache, ignore_errors=True)


def create_fake_signature(text):
    """Return a fake signature that identifies the repomd.xml that it belongs to."""
    return hashlib.sha256(text).hexdigest().encode()


@pytest.fixture
def repo(tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", SMALL_CHUNK_BYTES)
    return RepositoryFixture(tmp_path)


@pytest.fixture
def url(repo):
    """The repository's address on a loopback web server."""
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=repo.results_directory)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}/{quote(str(repo.directory.relative_to(repo.results_directory)))}"
        server.shutdown()
