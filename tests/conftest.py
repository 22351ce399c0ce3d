from contextlib import ExitStack

import pytest
from hypothesis import HealthCheck, settings

import rpmsmith_createrepo.bindings  # noqa: F401 (before a test imports createrepo_c directly)
from tests.support.daemon import DaemonHarness
from tests.support.services import RabbitMQ

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def daemon(tmp_path_factory):
    """A running daemon with no configuration, shared by the tests that do not disrupt it."""
    with DaemonHarness(tmp_path_factory.mktemp("daemon")) as daemon:
        yield daemon.start()


@pytest.fixture
def project(request):
    """A project that no other test uses."""
    name = "".join(letter if letter.isascii() and letter.isalnum() else "_" for letter in request.node.name)
    return f"tester/{name[-100:]}"


@pytest.fixture
def create_daemon(tmp_path):
    """Creates daemons, not yet started, from keys of the configuration."""
    with ExitStack() as stack:
        yield lambda name="daemon", **config: stack.enter_context(DaemonHarness(tmp_path / name, **config))


@pytest.fixture(scope="session")
def broker():
    with RabbitMQ() as broker:
        yield broker
