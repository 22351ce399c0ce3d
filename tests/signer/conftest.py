import shutil
from contextlib import closing

import pytest

from rpmsmith_signer.signer import open_signer
from tests.signer.rpms import build_rpms, convert_rpm


@pytest.fixture(scope="session")
def built_rpms(tmp_path_factory):
    return build_rpms(tmp_path_factory.mktemp("rpmbuild"))


@pytest.fixture
def create_rpm(built_rpms, tmp_path):
    def write_rpm(name="hello.rpm", kind="v4"):
        path = tmp_path / name
        path.write_bytes(built_rpms[1] if kind == "source" else convert_rpm(kind, built_rpms[0]))
        return path

    return write_rpm


@pytest.fixture(scope="session")
def template_key_directory(tmp_path_factory):
    key_directory = tmp_path_factory.mktemp("home")
    with closing(open_signer(key_directory)) as signer:
        signer.key("acme/tools", create=True)
        signer.key("acme/other", create=True)
    return key_directory


@pytest.fixture
def key_directory(template_key_directory, tmp_path):
    """A copy of the key directory, like a restored backup, at a path that is too long for a socket."""
    return shutil.copytree(template_key_directory, tmp_path / ("long " * 30) / "keys")


@pytest.fixture
def backend():
    return "inprocess"


@pytest.fixture
def signer(key_directory, backend):
    with closing(open_signer(key_directory, backend=backend)) as signer:
        yield signer


@pytest.fixture
def key(signer):
    return signer.key("acme/tools")
