import os
from contextlib import ExitStack

import pytest

from tests.backend.copr.daemon import open_copr_daemon

APPSTREAM_BUILDER = """#!/bin/sh
for word; do case $word in --output-dir=*) out=${word#*=};; esac; done
mkdir -p "$out" && echo "<components/>" | gzip >"$out/appstream.xml.gz"
"""


@pytest.fixture(scope="module")
def shared_daemon(tmp_path_factory):
    with open_copr_daemon(tmp_path_factory.mktemp("copr")) as shared:
        (shared.dir / "appstream-builder").write_text(APPSTREAM_BUILDER)
        (shared.dir / "appstream-builder").chmod(0o755)
        shared.env["PATH"] = f"{shared.dir}:{os.environ['PATH']}"
        yield shared.start()


@pytest.fixture
def copr(shared_daemon):
    """A running daemon, whose `frontend` has its faults cleared after each test."""
    yield shared_daemon
    frontend = shared_daemon.frontend
    frontend.faults, frontend.extra_jobs, frontend.before = [], [], lambda _: None


@pytest.fixture
def create_copr_daemon(tmp_path):
    """Creates a daemon, not yet started, with a frontend of its own."""
    with ExitStack() as stack:
        yield lambda **config: stack.enter_context(open_copr_daemon(tmp_path / "copr", **config))
