"""A proxy's response is never mistaken for the frontend's."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from rpmsmith_backend.config.settings import Copr
from rpmsmith_backend.copr.frontend import VERSION_HEADER, FrontendClient, FrontendError, RequestRejectedError


class Proxy(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.respond(301, {"Location": "/moved/"})

    def do_GET(self):
        if self.path == "/moved/":
            self.respond(405, {VERSION_HEADER: "9"})
        else:
            self.respond(200, {"Content-Length": "100"}, b"<comps>")

    def respond(self, status, headers, body=b""):
        self.send_response(status)
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture
def frontend():
    with HTTPServer(("127.0.0.1", 0), Proxy) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        yield FrontendClient(Copr(f"http://127.0.0.1:{server.server_port}", "password"))
        server.shutdown()


def test_a_redirected_update_is_not_a_permanent_rejection(frontend):
    with pytest.raises(FrontendError, match=r"check copr\.frontend_url") as caught:
        frontend.post("starting_build", {})
    assert not isinstance(caught.value, RequestRejectedError)
    assert not frontend.is_healthy()


def test_a_truncated_download_is_an_outage(frontend):
    with pytest.raises(FrontendError, match="is truncated"):
        frontend.download("/comps/")
