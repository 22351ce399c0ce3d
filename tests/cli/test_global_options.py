"""`--version`, credentials in `--url`, and a missing state directory."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib.metadata import version

import pytest

from rpmsmith_backend.errors import BadRequest
from rpmsmith_cli.client import Client
from rpmsmith_cli.parser import create_parser
from tests.support.daemon import CHROOT
from tests.support.polling import find_free_port


class HeaderEchoHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(dict(self.headers)).encode())

    def log_message(self, *_):
        pass


def test_the_version_is_printed(create_daemon):
    assert create_daemon().run_cli("--version").stdout == f"rpmsmith {version('rpmsmith')}\n"


@pytest.mark.parametrize("token", ["token", None])
def test_a_urls_password_is_sent_as_basic_authentication(token):
    with HTTPServer(("127.0.0.1", 0), HeaderEchoHandler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        host = f"127.0.0.1:{server.server_port}"
        client = Client(f"http://me:p%40ss%2F:w@{host}/prefix", token)
        headers = client.call("GET", "/status")
    assert headers["Authorization"] == f"Basic {base64.b64encode(b'me:p@ss/:w').decode()}"
    assert (headers.get("X-Rpmsmith-Token"), headers["Host"]) == (token, host)
    assert client.address == f"http://{host}/prefix"


def test_no_error_prints_a_urls_password(create_daemon):
    daemon, host = create_daemon(), f"127.0.0.1:{find_free_port()}"
    url = f"http://me:secret@{host}"
    for status, *arguments in (
        (1, "status", "--url", url),
        (2, "key", "list", "--url", url),
        (2, "status", f"--ulr={url}"),
    ):
        message = daemon.run_cli(*arguments, status=status).stderr
        assert host in message and "secret" not in message
    for malformed in (f"me:secret@{host}", f"http://me:secret#@{host}", f"http://localhost:1/secret@{host}"):
        with pytest.raises(BadRequest, match="percent-encode") as raised:
            Client(malformed)
        assert "secret" not in str(raised.value)


@pytest.mark.parametrize("command", ["status", "key list", "prune --dry-run --days 1", "reload"])
def test_a_read_only_command_reports_a_missing_state_directory(create_daemon, tmp_path, command):
    result = create_daemon().run_cli(*command.split(), "--state-dir", tmp_path / "new/state", status=2)
    assert "there is no state directory" in result.stderr and not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    "command",
    ["logs", "events", "builders", "usage", "project list", "token list", "key export -p a/b", "backup file"],
)
def test_the_other_read_only_commands_are_declared_so(command):
    assert create_parser().parse_args(command.split()).creates_state is False


@pytest.mark.parametrize(("command", "expected"), [("chroot list", CHROOT), ("doctor", "ready to build")])
def test_a_command_for_new_users_leaves_no_state_directory(create_daemon, tmp_path, command, expected):
    (home := tmp_path / "home").mkdir()
    assert expected in create_daemon().run_cli(*command.split(), "--state-dir", home / "a/state").stdout
    assert list(home.iterdir()) == []


@pytest.mark.parametrize(
    "command",
    [
        "repo dir",
        "--state-dir repo status",
        "--url=u --config build repo dir",
        "build -p a/b repo",
        "add -p a/b a.rpm",
        "project check a/b",
    ],
)
def test_a_parser_for_given_arguments_equals_the_whole_parser(command):
    arguments = command.split()
    assert create_parser(arguments).parse_args(arguments) == create_parser().parse_args(arguments)
