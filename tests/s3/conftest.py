import os
import secrets

import pytest

from tests.support.seaweedfs import S3Target, SeaweedFS
from tests.worker.actions.conftest import harness, initial_state  # noqa: F401


@pytest.fixture(scope="session", autouse=True)
def server():
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        server = SeaweedFS()
        for name, value in server.environment.items():
            patch.setenv(name, value)
        with server:
            yield server


@pytest.fixture
def target(server):
    return S3Target(server, f"rpms/{secrets.token_hex(4)}")
