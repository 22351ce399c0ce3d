"""Clients find a repository and its key through the published files."""

import shutil
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest

from rpmsmith_backend.projects.action_types import Regenerate, Resign
from rpmsmith_backend.states import State
from tests.createrepo.reference_tools import UNSHARE_COMMAND, parse_packages, run_program
from tests.support.clients import install_packages, run_dnf
from tests.support.daemon import CHROOT
from tests.support.polling import wait_until
from tests.support.results_trees import find_repo_file, publish_builds
from tests.worker.actions.action_harness import PROJECT


@pytest.fixture
def serve_directory():
    """Return a function that serves a directory on loopback, and returns its URL."""
    servers = []

    def start_server(directory):
        server = ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=directory))
        servers.append(server)
        Thread(target=server.serve_forever, args=(0.01,)).start()
        return f"http://127.0.0.1:{server.server_port}"

    yield start_server
    for server in servers:
        server.shutdown()
        server.server_close()


def test_zypper_finds_the_key_from_the_url_also_after_a_rotation(harness, serve_directory, tmp_path):
    def run_zypper(*arguments):
        options = ("--root", tmp_path, "--non-interactive", "--gpg-auto-import-keys")
        run_program(*UNSHARE_COMMAND, "zypper", *options, *arguments, HOME=tmp_path)

    url = f"{serve_directory(harness.installation.results)}/{PROJECT}/{CHROOT}"
    run_zypper("addrepo", url, "test")
    run_zypper("install", "--download-only", "hello=1")
    assert harness.run(Resign(PROJECT, rotate=True)).state is State.SUCCEEDED
    run_zypper("refresh", "--force")
    run_zypper("install", "--download-only", "hello=2")
    run_zypper("addrepo", f"{url}/devel", "devel")
    run_zypper("install", "--download-only", "devonly")
    assert len(list(tmp_path.glob("var/cache/zypp/packages/**/*.rpm"))) == 3


@pytest.mark.parametrize("pattern", ["rpmsmith:*.repo", "acme-tools.repo"])
def test_dnf_enables_two_architectures_together(harness, tmp_path, pattern):
    chroot_dirs = [harness.chroot_dir.with_name(f"test-1-{arch}") for arch in ("x86_64", "i686")]
    for chroot_dir, name in zip(chroot_dirs, ("00000008-hello", "00000009-devonly"), strict=True):
        publish_builds(chroot_dir, name)
    assert harness.run(Regenerate([PROJECT], None, False, False)).state is State.SUCCEEDED
    assert harness.run(Resign(PROJECT, rotate=False)).state is State.SUCCEEDED
    first, second = (next(chroot_dir.glob(pattern)) for chroot_dir in chroot_dirs)
    (tmp_path / "repos").mkdir()
    shutil.copy(first, tmp_path / "repos")
    install_packages(second, tmp_path, "hello", "devonly")


def test_repo_files_follow_the_state_directory_and_results_url(
    harness, create_daemon, serve_directory, tmp_path
):
    daemon = create_daemon()
    for name in ("results", "keys"):
        shutil.copytree(harness.installation.state_dir / name, daemon.state / name, symlinks=True)
    shutil.rmtree(harness.chroot_dir)
    chroot_dir = daemon.state / "results" / str(PROJECT) / CHROOT
    for path in [*chroot_dir.rglob("rpmsmith:*.repo"), *chroot_dir.rglob("*.key")]:
        path.unlink()  # earlier releases did not write them
    for path in chroot_dir.glob("devel/0*"):
        path.unlink()  # nor these links
    daemon.start()
    wait_until(lambda: list(chroot_dir.glob("devel/0*/devonly-*.rpm")))
    install_packages(chroot_dir / "acme-tools.repo", tmp_path / "moved", "hello")
    assert (chroot_dir / "devel/repodata/repomd.xml.key").exists()
    daemon.stop()

    daemon.configure(results_url=(url := serve_directory(daemon.state / "results")))
    daemon.start()
    read_devel = partial(parse_packages, chroot_dir / "devel")
    wait_until(lambda: {package.location_base for package in read_devel()} == {f"{url}/{PROJECT}/{CHROOT}"})
    repo_file = find_repo_file(chroot_dir / "devel")
    assert f"baseurl={url}/" in repo_file.read_text()
    process = run_dnf(repo_file, tmp_path / "devel", "install", "devonly")
    assert process.returncode == 0, process.stderr
