"""A real S3 server on loopback, which `make test-s3` installs."""

import json
import os
import signal
from contextlib import suppress
from pathlib import Path

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from tests.support.polling import find_free_port
from tests.support.services import Service

PROGRAMS = Path(__file__).parents[2] / ".s3-tools/bin"
BUCKET, ACCESS_KEY, SECRET_KEY = "repos", "AKIATESTACCESSKEY", "test-secret-key-9f3b7c"
OPTIONS = """
    -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -master.peers=none -master.volumeSizeLimitMB=256
    -volume.max=64 -volume.preStopSeconds=0 -s3 -s3.config=s3.json -s3.port.iceberg=0
"""


class SeaweedFS(Service):
    stop_signal = signal.SIGKILL

    def __init__(self):
        super().__init__()
        self.url = f"http://127.0.0.1:{self.port}"
        self.client = boto3.client(
            "s3",
            "us-east-1",
            endpoint_url=self.url,
            aws_access_key_id=ACCESS_KEY,
            aws_secret_access_key=SECRET_KEY,
            config=Config(retries={"total_max_attempts": 1}),
        )
        self._ports = {
            f"{part}.port{suffix}": find_free_port()
            for part in ("master", "volume", "filer", "s3")
            for suffix in ("", ".grpc")
        } | {"s3.port": self.port}

    @property
    def environment(self):
        """With these variables, boto3 contacts only this server, and reads none of the user's files."""
        return {
            "AWS_ENDPOINT_URL": self.url,
            "AWS_ENDPOINT_URL_S3": self.url,
            "AWS_ACCESS_KEY_ID": ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "BOTO_CONFIG": os.devnull,
        }

    def start(self):
        credentials = [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}]
        identities = [
            {"name": "test", "credentials": credentials, "actions": ["Admin"]},
            {"name": "anonymous", "actions": [f"Read:{BUCKET}"]},
        ]
        (self.dir / "s3.json").write_text(json.dumps({"identities": identities}))
        ports = [f"-{name}={port}" for name, port in self._ports.items()]
        command = [PROGRAMS / "weed", "server", f"-dir={self.dir}", *OPTIONS.split(), *ports]
        self.process = self.start_process(command, env={"HOME": str(self.dir), "TMPDIR": str(self.dir)})
        self.wait_until_ready(self._is_writable)

    def stop(self, signal_number=None):
        super().stop(signal_number)
        for port in self._ports.values():
            for path in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                path.unlink()

    def _is_writable(self):
        with suppress(BotoCoreError, ClientError):
            with suppress(ClientError):
                self.client.create_bucket(Bucket=BUCKET)
            return self.client.put_object(Bucket=BUCKET, Key="probe", Body=b"probe" * 1000)


class S3Target:
    """`location` is the destination, and `url` is where clients see it."""

    def __init__(self, server, prefix):
        self._client, self.prefix = server.client, prefix
        self.location, self.url = f"s3://{BUCKET}/{prefix}", f"{server.url}/{BUCKET}/{prefix}"

    def list_keys(self):
        pages = self._client.get_paginator("list_objects_v2").paginate(
            Bucket=BUCKET, Prefix=f"{self.prefix}/"
        )
        return {
            each["Key"].removeprefix(f"{self.prefix}/") for page in pages for each in page.get("Contents", ())
        }

    def write(self, key, content):
        self._client.put_object(Bucket=BUCKET, Key=f"{self.prefix}/{key}", Body=content)

    def delete(self, key):
        self._client.delete_object(Bucket=BUCKET, Key=f"{self.prefix}/{key}")
