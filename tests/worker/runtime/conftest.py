import shutil

import pytest

from tests.support.daemon import DaemonHarness
from tests.support.fault_injection import configure_faulty_pool


@pytest.fixture(scope="module")
def _faulty(tmp_path_factory):
    with DaemonHarness(
        tmp_path_factory.mktemp("faulty"), pools=[configure_faulty_pool()], limits={"ssh_silence": 4}
    ) as daemon:
        yield daemon.start()


@pytest.fixture
def faulty(_faulty):
    """A running daemon into which a test can inject faults."""
    yield _faulty
    shutil.rmtree(_faulty.state / "faults", ignore_errors=True)
    if not _faulty.process:
        _faulty.start()
