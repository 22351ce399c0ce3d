"""Sources at URLs, and their cache."""

import gzip
import os
import threading
from base64 import b64encode
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import unquote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rpmsmith_backend.errors import BadRequest
from rpmsmith_cli.sources.download_cache import DownloadCache
from rpmsmith_cli.sources.downloads import encode_url
from tests.support.mirror import Status, Truncate

LOGIN = f"Basic {b64encode(b'user:s3cr/t').decode()}"


class Server(HTTPServer):
    """Responds to a path with the status, headers and body in `responses`, and records the requests."""

    def __init__(self, responses):
        super().__init__(("127.0.0.1", 0), Handler)
        self.responses, self.requests = responses, []
        self.address = f"127.0.0.1:{self.server_port}"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.headers)
        status, headers, body = self.server.responses.get(self.path, (404, {}, b""))
        is_current = "ETag" in headers and headers["ETag"] == self.headers["If-None-Match"]
        self.send_response(304 if is_current else status)
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(b"" if is_current else body)

    def log_message(self, *_):
        pass


@pytest.fixture
def start_server():
    with ExitStack() as stack:

        def start(responses):
            server = stack.enter_context(Server(responses))
            threading.Thread(target=server.serve_forever, args=(0.01,)).start()
            stack.callback(server.shutdown)
            return server

        yield start


@pytest.fixture
def fetch(tmp_path):
    return lambda url: DownloadCache(tmp_path).fetch(url).read_bytes()


@pytest.mark.parametrize(
    ("path", "sent_path"),
    [
        ("/café/data.txt", "/caf%C3%A9/data.txt"),
        ("/files/v1%2fdata.txt", "/files/v1%2fdata.txt"),
        ("/a b/100%/[x]+~.txt", "/a%20b/100%25/%5Bx%5D+~.txt"),
        ("/get?file=é&v=1#/data.txt", "/get?file=%C3%A9&v=1"),
    ],
)
def test_a_url_is_encoded_once_and_the_client_names_itself(start_server, fetch, path, sent_path):
    server = start_server({sent_path: (200, {}, b"data")})
    assert fetch(f"http://{server.address}{path}") == b"data"
    assert server.requests[0]["User-Agent"].startswith("rpmsmith/")


@given(st.text(st.characters(exclude_categories=["Cs", "Cc"], exclude_characters="%#?")))
def test_encoding_keeps_the_path_and_is_idempotent(path):
    url = encode_url(f"http://bücher.example/{path}x")
    assert (url.netloc, unquote(url.path)) == ("xn--bcher-kva.example", f"/{path}x")
    assert url.geturl().isascii() and encode_url(url.geturl()) == url


def test_a_password_is_sent_only_to_its_origin_and_never_printed(start_server, fetch, capsys):
    other = start_server({"/c": (200, {}, b"data")})
    redirects = {"/a": "/b", "/b": f"http://{other.address}/c"}
    server = start_server({path: (302, {"Location": target}, b"") for path, target in redirects.items()})
    assert fetch(f"http://user:s3cr%2Ft@{server.address}/a") == b"data"
    assert [each["Authorization"] for each in server.requests + other.requests] == [LOGIN, LOGIN, None]
    for url in (
        "user:s3cr%2Ft@{}/absent?token=s3cr",
        "user:s3cr/t@{}/a",
        "user:s3cr#t@{}/a",
        "user:s3cr@[{}/a",
    ):
        with pytest.raises(BadRequest, match="cannot download http://") as error:
            fetch(f"http://{url.format(server.address)}")
        assert "s3cr" not in str(error.value)
    assert "s3cr" not in capsys.readouterr().err


def test_netrc_supplies_the_password_of_a_named_host(start_server, fetch, tmp_path):
    server = start_server({"/a": (200, {}, b"data")})
    for entry in ("machine 127.0.0.1", "default"):
        (tmp_path / "netrc").write_text(f"{entry} login user password s3cr/t\n")
        fetch(f"http://{server.address}/a")
    assert [each["Authorization"] for each in server.requests] == [LOGIN, None]


def test_a_content_encoding_is_not_decoded(start_server, fetch):
    body = gzip.compress(b"tar")
    server = start_server({"/a.tar.gz": (200, {"Content-Encoding": "gzip"}, body)})
    assert fetch(f"http://{server.address}/a.tar.gz") == body


def test_a_redirect_cannot_read_a_local_file(start_server, fetch, tmp_path):
    (tmp_path / "secret").write_text("secret")
    server = start_server({"/a": (302, {"Location": (tmp_path / "secret").as_uri()}, b"")})
    with pytest.raises(BadRequest, match="HTTP Error 302"):
        fetch(f"http://{server.address}/a")


def test_a_cached_file_is_downloaded_again_only_if_it_has_changed(start_server, fetch, capsys):
    server = start_server({"/a": (200, {"ETag": '"1"'}, b"one")})
    url = f"http://{server.address}/a"
    assert [fetch(url), fetch(url)] == [b"one", b"one"]
    assert capsys.readouterr().err.count("Downloading") == 1
    server.responses["/a"] = (200, {"ETag": '"2"'}, b"two")
    assert fetch(url) == b"two"
    server.responses["/a"] = (503, {}, b"")
    assert fetch(url) == b"two"
    assert "503: Service Unavailable; using the cached copy" in capsys.readouterr().err
    del server.responses["/a"]
    with pytest.raises(BadRequest, match="HTTP Error 404"):
        fetch(url)


def test_a_corrupt_or_old_cache_entry_is_dropped(start_server, fetch, tmp_path):
    server = start_server({"/a": (200, {"ETag": '"1"'}, b"one")})
    DownloadCache(tmp_path).fetch(f"http://{server.address}/a").write_text("corrupt")
    assert fetch(f"http://{server.address}/a") == b"one"
    entries = list((tmp_path / "cache/rpmsmith/sources").iterdir())
    for path in entries:
        os.utime(path, (0, 0))
    DownloadCache(tmp_path)
    assert [path.exists() for path in entries] == [False, False]


def test_transient_failures_are_retried_and_a_truncated_file_is_not_kept(site, fetch):
    for name in "abc":
        (site.directory / name).write_text("0123456789")
    site.set_fault("/a", Status(503), count=2)
    site.set_fault("/b", Truncate(), count=1)
    site.set_fault("/c", Truncate())
    assert fetch(f"{site.url}/a") == fetch(f"{site.url}/b") == b"0123456789"
    with pytest.raises(BadRequest, match="truncated after 5 bytes"):
        fetch(f"{site.url}/c")


def test_a_user_without_a_home_directory_can_download(site, fetch, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", os.devnull)
    (site.directory / "a").write_text("data")
    assert fetch(f"{site.url}/a") == b"data"
