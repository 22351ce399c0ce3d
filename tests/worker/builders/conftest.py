from contextlib import ExitStack

import pytest

from tests.support.ssh_servers import SshServers


@pytest.fixture
def ssh_servers(tmp_path):
    with ExitStack() as stack:
        yield SshServers(tmp_path / "ssh_servers", stack)
