import pytest

from rpmsmith_buildroot.cache import Cache
from rpmsmith_buildroot.session import Session
from rpmsmith_osutil.files import remove_tree
from rpmsmith_worker.builders.bubblewrap import get_substitute_uid
from tests.support.mirror import Mirror


@pytest.fixture
def messages():
    return []


@pytest.fixture
def session(tmp_path, messages):
    yield Session(
        Cache(tmp_path / "cache"), "holder", messages.append, get_substitute_uid(), download_timeout=1
    )
    remove_tree(tmp_path / "cache")


@pytest.fixture
def mirror(tmp_path):
    with Mirror(tmp_path / "www") as mirror:
        yield mirror
