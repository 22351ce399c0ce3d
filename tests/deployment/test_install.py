"""rpmsmith as pip installs it, run with the checkout hidden."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from contextlib import suppress
from pathlib import Path
from urllib.request import urlopen

import psutil
import pytest

from tests.support.clients import is_signed, list_locations
from tests.support.daemon import ROOT, is_alive
from tests.support.polling import find_free_port, wait_until

LIBRARIES = sysconfig.get_path("purelib")
# An empty directory covers the checkout, except for the third-party packages in its .venv.
HIDE_CHECKOUT = ["bwrap", "--dev-bind", "/", "/", "--tmpfs", ROOT, "--ro-bind", LIBRARIES, LIBRARIES]
OFFLINE_OPTIONS = ["-q", "--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir"]


def run_program(*argv, cwd):
    env = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("PYTHON", "GIT", "RPMSMITH"))
    }
    result = subprocess.run(argv, cwd=cwd, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def build_wheel(directory):
    run_program(sys.executable, "-m", "pip", "wheel", *OFFLINE_OPTIONS, ROOT, cwd=directory)
    return next(directory.glob("rpmsmith-*.whl"))


def create_git_repository(directory):
    """Return the URL of a new repository, so that uncommitted changes are tested too."""
    shutil.copytree(ROOT, directory / "copy", ignore=shutil.ignore_patterns(".*", "__pycache__"))
    shutil.copy(ROOT / ".gitignore", directory / "copy")
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], ["commit", "-m", "test"]):
        run_program(*git, *command, cwd=directory / "copy")
    return f"git+file://{directory}/copy"


def list_files(directory):
    paths = (path for path in directory.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(directory) for path in paths}


@pytest.fixture
def state(tmp_path):
    """A state directory whose on-demand daemon is terminated after the test."""
    yield tmp_path / "state"
    with suppress(FileNotFoundError, psutil.NoSuchProcess):
        daemon = psutil.Process(int((tmp_path / "state/run/daemon.lock").read_text().split()[0]))
        daemon.terminate()
        wait_until(lambda: not is_alive(daemon))


@pytest.mark.parametrize("create_source", [build_wheel, create_git_repository])
def test_an_installation_builds_without_the_checkout(create_source, state, tmp_path):
    prefix, port = tmp_path / "venv", find_free_port()
    venv.create(prefix, symlinks=True)
    (packages,) = prefix.glob("lib/*/site-packages")
    # Python reads no .pth file in a directory that is added this way, so the editable rpmsmith stays out.
    (packages / "libraries.pth").write_text(LIBRARIES)
    pip = [prefix / "bin/python", "-m", "pip"]
    run_program(
        *pip, "install", *OFFLINE_OPTIONS, "--ignore-installed", create_source(tmp_path), cwd=tmp_path
    )

    for package in ROOT.glob("[!.]*/rpmsmith_*/"):
        assert list_files(packages / package.name) == list_files(package)
    assert list_files(prefix / "share/rpmsmith") == list_files(ROOT / "conf")

    shutil.copytree(ROOT / "examples/greeting", tmp_path / "greeting")
    (tmp_path / "rpmsmith.toml").write_text(f'listen = ":{port}"')
    run_program(*HIDE_CHECKOUT, "test", "!", "-e", ROOT / "backend", cwd=tmp_path)
    rpmsmith = [*HIDE_CHECKOUT, prefix / "bin/rpmsmith", "--state-dir", state, "--config", "rpmsmith.toml"]
    output = run_program(
        *rpmsmith, "build", "--json", "-p", "acme/tools", "greeting/greeting.spec", cwd=tmp_path
    )

    with urlopen(f"http://127.0.0.1:{port}/builds/1") as page:
        assert b"greeting" in page.read()
    (task,) = json.loads(output)["tasks"]
    rpms = sorted(Path(task["result_dir"]).glob("*.rpm"))
    assert len(list_locations(task["repo_dir"])) == len(rpms) >= 2
    assert is_signed(state / "results/acme/tools/pubkey.gpg", *rpms)
