"""/results/, as the daemon serves it, and as nginx does with the example configuration."""

import gzip
import os
import threading
from pathlib import Path

import pytest

from tests.backend.api.nginx import Nginx
from tests.support.clients import install_packages
from tests.support.daemon import CHROOT
from tests.support.polling import wait_until
from tests.support.specs import GATED, render_spec

TEXT = b"first line\nsecond line\n"


@pytest.fixture(scope="module")
def nginx(http_daemon):
    with Nginx(http_daemon) as nginx:
        yield nginx


@pytest.fixture(params=["http_daemon", "nginx"])
def server(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def directory_url(http_daemon):
    directory = http_daemon.state / "results/files/here"
    (directory / ".private").mkdir(parents=True, exist_ok=True)
    for name in ("plain.log", "a.rpm", "index.html", "image.svg", "code.js", ".private/x", "<b>é #.txt"):
        (directory / name).write_bytes(TEXT)
    (directory / "packed.log.gz").write_bytes(gzip.compress(TEXT))
    return "/results/files/here"


def test_dnf_installs_over_http(finished_build, tmp_path):
    repo_file = finished_build["tasks"][0]["repo_file"]
    assert "baseurl=http://127.0.0.1" in Path(repo_file).read_text()
    assert (install_packages(repo_file, tmp_path, "hello") / "opt/hello/content").exists()


@pytest.mark.parametrize("name", ["a.rpm", "plain.log"])
def test_ranges(server, directory_url, name):
    response = server.get(f"{directory_url}/{name}", Range="bytes=6-9")
    assert (response.status, response.headers["Content-Range"], response.body) == (
        206,
        "bytes 6-9/23",
        b"line",
    )
    assert server.get(f"{directory_url}/{name}", Range="bytes=-5").body == b"line\n"
    assert server.get(f"{directory_url}/{name}", Range="bytes=99-").status == 416


def test_a_conditional_request_gets_304_until_the_file_changes(http_daemon, directory_url):
    url = f"{directory_url}/changing.rpm"
    path = http_daemon.state / url.lstrip("/")
    path.write_bytes(TEXT)
    original, headers = path.stat(), http_daemon.get(url).headers
    conditions = {"If-None-Match": headers["ETag"], "If-Modified-Since": headers["Last-Modified"]}
    for name, value in conditions.items():
        response = http_daemon.get(url, **{name: value})
        assert (response.status, response.body, response.headers["ETag"]) == (304, b"", headers["ETag"])

    def replace_with_same_size_and_mtime():
        path.write_bytes(TEXT.upper())
        os.utime(path, ns=(original.st_atime_ns, original.st_mtime_ns))
        return int(path.stat().st_ctime) > original.st_ctime

    wait_until(replace_with_same_size_and_mtime)
    for name, value in conditions.items():
        assert http_daemon.get(url, **{name: value}).body == TEXT.upper()


def test_metadata_that_changes_within_a_second_never_gets_304(http_daemon, directory_url):
    url, headers = f"{directory_url}/repomd.xml", {}
    for content in (b"1", b"2", b"3", b"4"):
        (http_daemon.state / url.lstrip("/")).write_bytes(content)
        response = http_daemon.get(url, **headers)
        assert response.body == content
        headers = {"If-Modified-Since": response.headers["Last-Modified"]}


def test_a_compressed_log_is_served_under_both_names(server, directory_url):
    assert server.get(f"{directory_url}/packed.log").body == TEXT
    assert gzip.decompress(server.get(f"{directory_url}/packed.log.gz").body) == TEXT
    for name in ("packed.log", "packed.log.gz"):
        response = server.get(f"{directory_url}/{name}", Accept_Encoding="gzip, br")
        assert (response.headers.get_content_type(), response.headers["Content-Encoding"]) == (
            "text/plain",
            "gzip",
        )
        assert gzip.decompress(response.body) == TEXT


@pytest.mark.parametrize("name", ["index.html", "image.svg", "code.js"])
def test_headers_forbid_active_content(server, directory_url, name):
    headers = server.get(f"{directory_url}/{name}").headers
    assert headers.get_content_type() == "application/octet-stream"
    assert headers["X-Content-Type-Options"] == "nosniff"
    assert headers["Content-Security-Policy"].startswith("default-src 'none'; sandbox")


def test_a_listing_escapes_names_and_omits_hidden_files(server, directory_url):
    listing = server.get(f"{directory_url}/").body.decode()
    assert "&lt;b&gt;é #.txt" in listing
    assert "%3Cb%3E%C3%A9%20%23.txt" in listing
    assert ".private" not in listing
    assert server.get(directory_url).headers["Location"].endswith("/here/")


@pytest.mark.parametrize(
    "path",
    [
        "files/here/.private/x",
        "../api-token",
        "%2e%2e/api-token",
        "..%2fapi-token",
        "a%00",
        "files/here/a.rpm/x",
        "files/here/none.log",
        "x" * 5000,
    ],
    ids=lambda path: path[:30],
)
def test_hidden_and_invalid_paths_are_not_served(server, directory_url, path):
    assert server.get(f"/results/{path}").status in (400, 404)


def test_the_daemon_follows_no_link_out_of_the_tree(http_daemon, directory_url):
    directory = http_daemon.state / directory_url.lstrip("/")
    for name in ("link", "link.log.gz"):
        (directory / name).symlink_to(http_daemon.state / "api-token")
    (directory / "loop").symlink_to("loop")
    os.mkfifo(directory / "fifo")
    for name in ("link", "link.log", "loop", "fifo"):
        assert http_daemon.get(f"{directory_url}/{name}", Accept_Encoding="gzip").status == 404


def test_a_log_is_served_while_it_grows_and_is_compressed(http_daemon, directory_url):
    path, stop = http_daemon.state / directory_url.lstrip("/") / "busy.log", threading.Event()
    path.write_bytes(TEXT)
    Path(f"{path}.gz").write_bytes(gzip.compress(TEXT))

    def append_and_delete():
        while not stop.is_set():
            with path.open("ab", buffering=0) as file:
                for _ in range(50):
                    file.write(b"x")
            path.unlink()

    (thread := threading.Thread(target=append_and_delete)).start()
    try:
        statuses = {
            http_daemon.get(f"{directory_url}/busy.log", Accept_Encoding="gzip").status for _ in range(150)
        }
    finally:
        stop.set()
        thread.join()
    assert statuses == {200}


def test_the_client_works_through_nginx(http_daemon, nginx, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(nginx.dir / "cert.pem"))
    client = nginx.create_client(http_daemon.token)
    assert client.upload([bytes(2**20)] * 3)["size"] == 3 * 2**20
    build_id, received = http_daemon.submit(render_spec(build=GATED), "api/proxied"), b""
    for chunk in client.log(build_id, CHROOT, "builder", follow=True):
        if b"\nat the gate\n" in (received := received + chunk) and b"through" not in chunk:
            http_daemon.open_gate()  # reached only if nginx does not buffer the response
    assert client.build(build_id)["state"] == "succeeded"
    assert (nginx.get("/healthz").status, nginx.get("/metrics").status) == (200, 403)


def test_nginx_blocks_the_metrics_below_a_path_prefix(http_daemon):
    with Nginx(http_daemon, "/rpmsmith") as nginx:
        assert nginx.get("/rpmsmith/healthz").status == 200
        for path in ("metrics", "/metrics", "metrics%0A", "%6detrics?a", "results/../metrics"):
            assert nginx.get(f"/rpmsmith/{path}").status == 403, path
        assert nginx.get("/rpmsmith/api/v1/projects/acme/metrics").status != 403
