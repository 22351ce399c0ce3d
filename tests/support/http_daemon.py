"""A daemon that listens on loopback, and plain HTTP to it."""

import http.client
import json
from contextlib import closing
from typing import NamedTuple

from rpmsmith_cli.client import Client
from tests.support.daemon import DaemonHarness
from tests.support.polling import find_free_port


class Response(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    def json(self):
        return json.loads(self.body)


def send_request(connection, method, path, body=None, **headers):
    """Send `path` without normalizing it, and return the response without decoding its body."""
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    if isinstance(body, dict):
        body, headers["Content-Type"] = json.dumps(body), "application/json"
    with closing(connection):
        connection.request(method, path, body, headers)
        response = connection.getresponse()
        return Response(response.status, response.headers, response.read())


class HttpDaemonHarness(DaemonHarness):
    def __init__(self, directory, **config):
        self.port = find_free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        super().__init__(directory, listen=f":{self.port}", results_url=f"{self.url}/results", **config)

    @property
    def token(self):
        return (self.state / "api-token").read_text().strip()

    def create_client(self, token=None):
        return Client(self.url, token)

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)

    def get(self, path, **headers):
        return send_request(self.connect(), "GET", path, **headers)

    def call_api(self, method, path, body=None, **headers):
        """Send an API request with the operator's token."""
        headers = {"Authorization": f"Bearer {self.token}", **headers}
        return send_request(self.connect(), method, f"/api/v1{path}", body, **headers)
