"""Publishing to a real S3 server."""

import io
import os
from urllib.request import urlopen

import pytest

from rpmsmith_worker.results.publishing import s3_store
from rpmsmith_worker.results.publishing.s3_store import S3Store
from tests.support.daemon import CHROOT
from tests.support.destinations import download_packages, fetch
from tests.worker.actions.publishing_cases import PublishingCases, publish


class TestS3(PublishingCases):
    pass


@pytest.fixture
def store(target):
    """Its boto3 client is also the next publisher's, and is discarded after the test."""
    s3_store._create_client.cache_clear()
    yield S3Store(target.location, None)
    s3_store._create_client.cache_clear()


def test_only_immutable_objects_may_be_cached(harness, target):
    publish(harness, target)
    for key in target.list_keys():
        with urlopen(f"{target.url}/{key}") as response:
            is_immutable = key.startswith((f"{CHROOT}/packages/", f"{CHROOT}/generations/"))
            assert response.headers["Cache-Control"].endswith("immutable" if is_immutable else "no-cache")
            assert not response.headers["Content-Encoding"]


def test_a_large_file_is_sent_in_parts(store, target):
    store.upload("large.rpm", io.BytesIO(content := os.urandom(70 << 20)))
    assert fetch(f"{target.url}/large.rpm") == content and store.read("large.rpm").version.endswith('-3"')


def test_listing_and_deleting_span_several_pages(store, target):
    keys = {f"many/{number}" for number in range(1100)}
    for key in keys:
        store.upload(key, io.BytesIO(b"x"))
    assert store.list_keys("many") == keys
    store.delete(keys)
    assert target.list_keys() == set()


def test_a_write_whose_response_was_lost_counts_as_done(store):
    previous, statuses = store.replace("a", b"1", None), []

    def repeat_once(response, attempts, **_):
        statuses.append(response[0].status_code)
        return 0 if attempts == 1 else None

    store._client.meta.events.register_first("needs-retry.s3.PutObject", repeat_once)
    assert store.replace("a", b"2", previous) == store.read("a")
    assert statuses == [200, 412]


def test_a_server_that_ignores_conditions_is_reported(harness, target, store, caplog):
    def drop_conditions(params, **_):
        params.pop("IfMatch", None), params.pop("IfNoneMatch", None)

    assert store.enforces_conditions("a", store.replace("a", b"1", None))
    store._client.meta.events.register("before-parameter-build.s3.PutObject", drop_conditions)
    publish(harness, target)
    assert "ignores conditional writes" in caplog.text and len(download_packages(target.url)) == 4
