"""Publishing to a directory. `make test-s3` runs the shared cases against S3."""

import errno
import html
import re
import shutil
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rpmsmith_backend.config.destinations import normalize_location
from rpmsmith_backend.errors import BadRequest
from rpmsmith_createrepo.export import ListedFile
from rpmsmith_osutil.errors import DependencyUnavailable
from rpmsmith_worker.errors import PublishError
from rpmsmith_worker.results.publishing.generation import get_package_key
from rpmsmith_worker.results.publishing.records import RECORDED_KEY
from tests.support.daemon import CHROOT
from tests.support.destinations import DirectoryTarget, download_packages
from tests.worker.actions.action_harness import NEW, OLD
from tests.worker.actions.publishing_cases import (
    VERSION_1,
    VERSION_2,
    PublishingCases,
    open_repository,
    publish,
)


@pytest.fixture
def target(tmp_path):
    return DirectoryTarget(tmp_path / "public é")


class TestDirectory(PublishingCases):
    pass


def test_the_chroots_directory_is_a_repository_also_after_a_move(harness, target, tmp_path):
    publish(harness, target)
    open_repository(harness).remove([OLD])
    publish(harness, target, grace_period=0)
    url = target.directory.rename(tmp_path / "moved").as_uri()
    assert download_packages(url, generation_url=f"{url}/{CHROOT}/").keys() == VERSION_2


@pytest.mark.parametrize("name", ["results/acme/mirror", "keys", "private/x"])
def test_rpmsmiths_own_directories_are_no_destination(harness, name):
    with pytest.raises(PublishError, match="rpmsmith itself uses"):
        publish(harness, DirectoryTarget(harness.installation.state_dir / name))


def test_a_link_out_of_the_repository_is_not_followed(harness, target, tmp_path):
    rpm = harness.chroot_dir / NEW / "hello-2-1.src.rpm"
    rpm.symlink_to(rpm.rename(tmp_path / "other.rpm"))
    with pytest.raises(PublishError, match="is outside"):
        publish(harness, target)


def test_a_full_disk_is_an_outage(harness, target, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    publish(harness, target)
    open_repository(harness).unlist([OLD])
    monkeypatch.setattr(shutil, "copyfileobj", fail)
    with pytest.raises(DependencyUnavailable, match="is full"):
        publish(harness, target)
    assert download_packages(target.url).keys() == VERSION_1 | VERSION_2


@settings(max_examples=25)
@given(st.text("a./+&<é ", min_size=1), st.text("a./+&<é ").map(lambda text: text * 30))
def test_a_packages_key_needs_no_escape(directory, name):
    key = get_package_key(ListedFile(f"0{directory}/{name}.rpm", "sha256", "a" * 64))
    assert RECORDED_KEY.fullmatch(key) and html.escape(key) == key and re.fullmatch(r"[\w.~/-]+\.rpm", key)
    assert max(map(len, key.split("/"))) <= 255


@settings(max_examples=100)
@given(st.sampled_from(["", "s3://", "s3://bucket/", "s3://key:hunter2@"]), st.text("ab./:@ \n", max_size=8))
def test_a_destination_is_normalized_or_rejected_without_an_echo(start, rest):
    try:
        location = normalize_location(start + rest, Path("/base"))
    except BadRequest as error:
        assert "hunter2" not in str(error)
    else:
        assert "hunter2" not in location and ".." not in location.split("/")
        assert (
            location.startswith(("/", "s3://")) and normalize_location(location, Path("/other")) == location
        )
