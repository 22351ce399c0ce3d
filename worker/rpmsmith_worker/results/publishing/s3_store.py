"""A destination in an S3 bucket. boto3 finds the credentials, and no error's message repeats them."""

import logging
import os
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import batched
from pathlib import PurePosixPath
from typing import Any, BinaryIO
from urllib.parse import quote

import boto3
from boto3.s3.transfer import TransferConfig
from botocore import exceptions
from botocore.config import Config

from rpmsmith_backend.config.destinations import S3_SCHEME
from rpmsmith_osutil.errors import DependencyUnavailable, describe_root_cause
from rpmsmith_osutil.urls import redact_url
from rpmsmith_worker.errors import PublishError
from rpmsmith_worker.results.publishing.object_store import (
    ConcurrentChange,
    ObjectStore,
    StoredObject,
)

CLIENT_LIFETIME = 300  # seconds; a new client reads the credentials file again
CLIENT_CONFIG = Config(
    connect_timeout=10,
    read_timeout=60,
    max_pool_connections=32,
    retries={"mode": "standard", "total_max_attempts": 3},
)
TRANSFER_CONFIG = TransferConfig(
    multipart_threshold=64 << 20, multipart_chunksize=32 << 20, use_threads=False
)
DELETE_BATCH_SIZE = 1000
MUTABLE, IMMUTABLE = "no-cache", "public, max-age=31536000, immutable"
CONTENT_TYPES = {
    ".rpm": "application/x-rpm",
    ".xml": "application/xml",
    ".json": "application/json",
    **dict.fromkeys(("", ".repo", ".gpg", ".asc", ".key"), "text/plain; charset=utf-8"),
}
MISSING_CODES = ("NoSuchKey", "404")
CONDITION_CODES = ("PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey")
TEMPORARY_CODES = ("RequestTimeout", "SlowDown", "OperationAborted", "IncompleteBody")
OUTAGE_ERRORS = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    exceptions.FlexibleChecksumError,
    exceptions.CredentialRetrievalError,
)
EXPLANATIONS = {
    "NoSuchBucket": "the bucket does not exist",
    "InvalidAccessKeyId": "the credentials are wrong: the access key is unknown",
    "SignatureDoesNotMatch": "the credentials are wrong: the secret key does not match",
    "ExpiredToken": "the credentials have expired",
    "AccessDenied": "the credentials are wrong, or may not list, read, write and delete there",
    "NotImplemented": "the server lacks a feature, such as conditional writes",
    "RequestTimeTooSkewed": "this host's clock is wrong",
}

_client_lock = threading.Lock()
logging.getLogger("botocore").setLevel(logging.ERROR)  # its lower levels log the requests' headers


class S3Store(ObjectStore):
    def __init__(self, url: str, profile: str | None) -> None:
        self.location, path = url, url.removeprefix(S3_SCHEME)
        self._bucket, _, self._prefix = f"{path}/".partition("/")
        with self._translate_errors(), _client_lock:
            self._client = _create_client(profile, time.monotonic() // CLIENT_LIFETIME)
        self.default_url = f"{redact_url(self._client.meta.endpoint_url).rstrip('/')}/{quote(path)}"

    def read(self, key: str) -> StoredObject | None:
        with self._translate_errors(ignored_codes=MISSING_CODES):
            response = self._client.get_object(**self._locate(key))
            return StoredObject(response["Body"].read(), response["ETag"])
        return None

    def exists(self, key: str) -> bool:
        with self._translate_errors(ignored_codes=MISSING_CODES):
            return bool(self._client.head_object(**self._locate(key)))
        return False

    def list_keys(self, directory: str) -> set[str]:
        paginator = self._client.get_paginator("list_objects_v2")
        with self._translate_errors():
            pages = paginator.paginate(Bucket=self._bucket, Prefix=f"{self._prefix}{directory}/")
            return {
                each["Key"].removeprefix(self._prefix) for page in pages for each in page.get("Contents", ())
            }

    def replace(self, key: str, content: bytes, previous: StoredObject | None) -> StoredObject:
        if stored := self._put_conditionally(key, content, previous):
            return stored
        # If a response was lost, boto3 has repeated the request, which then conflicts with its own write.
        if (stored := self.read(key)) and stored.content == content:
            return stored
        raise ConcurrentChange

    def enforces_conditions(self, key: str, stored: StoredObject) -> bool:
        stale = stored._replace(version=f'"{"0" * 32}"')
        return not any(self._put_conditionally(key, stored.content, previous) for previous in (None, stale))

    def upload(self, key: str, file: BinaryIO) -> None:
        headers, location, size = _get_headers(key, IMMUTABLE), self._locate(key), file.seek(0, os.SEEK_END)
        file.seek(0)
        with self._translate_errors():
            if size < TRANSFER_CONFIG.multipart_threshold:  # a transfer manager costs as much as the request
                self._client.put_object(**location, Body=file, **headers)
            else:
                self._client.upload_fileobj(file, **location, ExtraArgs=headers, Config=TRANSFER_CONFIG)

    def delete(self, keys: Collection[str]) -> None:
        for batch in batched(keys, DELETE_BATCH_SIZE, strict=False):
            request = {"Objects": [{"Key": self._prefix + key} for key in batch], "Quiet": True}
            with self._translate_errors():
                for error in self._client.delete_objects(Bucket=self._bucket, Delete=request).get(
                    "Errors", ()
                ):
                    raise exceptions.ClientError({"Error": error}, "DeleteObjects")

    def _put_conditionally(
        self, key: str, content: bytes, previous: StoredObject | None
    ) -> StoredObject | None:
        """Return None if the object is not `previous`."""
        headers = _get_headers(key, MUTABLE) | (
            {"IfMatch": previous.version} if previous else {"IfNoneMatch": "*"}
        )
        with self._translate_errors(ignored_codes=CONDITION_CODES):
            return StoredObject(
                content, self._client.put_object(**self._locate(key), Body=content, **headers)["ETag"]
            )
        return None

    def _locate(self, key: str) -> dict[str, str]:
        return {"Bucket": self._bucket, "Key": self._prefix + key}

    @contextmanager
    def _translate_errors(self, ignored_codes: Collection[str] = ()) -> Iterator[None]:
        try:
            yield
        except exceptions.ClientError as error:
            # The server's own message is omitted, because it may quote the access key or the signed request.
            code = error.response.get("Error", {}).get("Code", "")
            status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
            if code in ignored_codes:
                return
            if code in TEMPORARY_CODES or status in (408, 429) or (status >= 500 and status != 501):
                raise DependencyUnavailable(f"{self.location} is unavailable: {code}") from None
            explanation = EXPLANATIONS.get(code, f"the server rejected {error.operation_name}")
            raise self._create_rejection(f"{explanation} ({code})") from None
        except OUTAGE_ERRORS as error:
            raise DependencyUnavailable(
                f"{self.location} is unreachable: {describe_root_cause(error)}"
            ) from None
        except exceptions.NoCredentialsError:
            hint = "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or a profile"
            raise self._create_rejection(f"there are no credentials: {hint}") from None
        except (exceptions.BotoCoreError, ValueError) as error:
            raise self._create_rejection(redact_url(str(error))) from None

    def _create_rejection(self, cause: str) -> PublishError:
        _create_client.cache_clear()  # so that corrected settings apply at once
        return PublishError(f"cannot publish to {self.location}: {cause}")


@lru_cache(maxsize=16)
def _create_client(profile: str | None, _period: float) -> Any:
    return boto3.Session(profile_name=profile).client("s3", config=CLIENT_CONFIG)


def _get_headers(key: str, cache_control: str) -> dict[str, str]:
    content_type = CONTENT_TYPES.get(PurePosixPath(key).suffix, "application/octet-stream")
    return {"CacheControl": cache_control, "ContentType": content_type}
