"""The client with invalid URLs and tokens, and examples/frontend.py."""

import subprocess
import sys

import pytest

from rpmsmith_backend.errors import BadRequest, NotFound, Unavailable
from rpmsmith_cli.client import Client
from tests.support.daemon import CHROOT, ROOT
from tests.support.polling import find_free_port
from tests.support.specs import render_spec


@pytest.mark.parametrize(
    "url", ["127.0.0.1:80", "ftp://127.0.0.1", "http://", "http://[", "http://127.0.0.1:x"]
)
def test_a_malformed_url_is_rejected(url):
    with pytest.raises(BadRequest, match="not an http or https URL"):
        Client(url)


def test_a_malformed_token_is_rejected_without_being_printed(workerless_daemon):
    with pytest.raises(BadRequest, match=r"^a token is one word") as raised:
        workerless_daemon.create_client("secret\nmore")
    assert "secret" not in str(raised.value)


def test_a_refused_connection_is_not_retried():
    with pytest.raises(Unavailable, match="cannot reach the daemon"):
        Client(f"http://127.0.0.1:{find_free_port()}", patience=10**6).overview()


def test_a_url_that_is_not_the_api_is_rejected(workerless_daemon):
    (workerless_daemon.state / "results/api/v1/status").mkdir(parents=True)
    client = Client(f"{workerless_daemon.url}/results")
    with pytest.raises(BadRequest, match="redirects to"):
        client.overview()
    with pytest.raises(BadRequest, match="is not rpmsmith's API"):
        client.call("GET", "/status/")


def test_api_errors_keep_their_class_and_message(workerless_daemon):
    with pytest.raises(NotFound, match=r"^there is no build 123456$"):
        Client(f"{workerless_daemon.url}/").build(123456)


def test_the_example_frontend_builds(http_daemon, tmp_path):
    (tmp_path / "hello.spec").write_text(render_spec())
    env = {"RPMSMITH_URL": http_daemon.url, "RPMSMITH_TOKEN": http_daemon.token}
    argv = [sys.executable, ROOT / "examples/frontend.py", "api/example", tmp_path / "hello.spec"]
    result = subprocess.run(argv, env=env, capture_output=True, text=True, check=True)
    assert result.stdout.startswith(f"{CHROOT} succeeded {http_daemon.url}/results/api/example/")
    assert "Wrote: " in result.stderr
