import secrets
from contextlib import closing

import pytest

from tests.backend.copr.daemon import open_copr_daemon
from tests.pulp.builders import POOL
from tests.pulp.harness import StorageHarness
from tests.pulp.server import Pulp


@pytest.fixture(scope="session")
def pulp():
    with Pulp() as pulp:
        yield pulp


@pytest.fixture
def project():
    return f"@team/p{secrets.token_hex(4)}"


@pytest.fixture(scope="session")
def copr(pulp, tmp_path_factory):
    """A running daemon behind the fake frontend."""
    directory = tmp_path_factory.mktemp("copr")
    (redirect_file := directory / "pulp-redirect.txt").write_text("other/project\n")
    config = {"pulp": pulp.render_config(redirect_file=str(redirect_file)), "signing": {"grace_period": 0}}
    with open_copr_daemon(directory, pools=[POOL], **config) as daemon:
        yield daemon.start()


@pytest.fixture
def harness(pulp, tmp_path):
    with closing(StorageHarness(tmp_path / "state", pulp.render_config())) as harness:
        yield harness
