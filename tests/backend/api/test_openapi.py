"""The API conforms to its OpenAPI document, and no request causes an internal error."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.daemon import CHROOT
from tests.support.http_daemon import HttpDaemonHarness
from tests.support.specs import render_spec

# Existing rows for most requests, and no parameter that delays a response.
SCHEMATHESIS_CONFIG = """
[parameters]
"query.wait" = 0
"query.follow" = false
"path.build_id" = 1
"path.chroot" = "{chroot}"
"body.upload" = "{upload}"
"body.project" = "acme/tools"

[[operations]]
include-tag = "projects"
parameters = {{ "path.owner" = "acme", "path.name" = "tools" }}

# Otherwise it would find its own token in the list, and revoke it.
[[operations]]
include-operation-id = "revoke_token"
parameters = {{ "path.name" = "admin" }}
"""


@pytest.mark.slow
def test_schemathesis_finds_nothing(tmp_path):
    with HttpDaemonHarness(tmp_path / "daemon") as http_daemon:
        http_daemon.start().build(render_spec())
        http_daemon.stop()
        http_daemon.configure(workers={"slots": 0})  # so that the requested deletions do not run
        http_daemon.start()
        token = http_daemon.client.create_token("fuzzer", [])["secret"]
        ((upload,),) = http_daemon.execute_sql("SELECT upload FROM builds")
        (tmp_path / "schemathesis.toml").write_text(SCHEMATHESIS_CONFIG.format(chroot=CHROOT, upload=upload))
        result = subprocess.run(
            [
                *(
                    Path(sys.executable).with_name("schemathesis"),
                    "run",
                    f"{http_daemon.url}/api/v1/openapi.json",
                ),
                *("--header", f"Authorization: Bearer {token}", "--checks=all", "--no-color"),
                *("--phases=coverage,fuzzing", "--max-examples=5", "--generation-deterministic"),
                "--exclude-operation-id=stream_events",  # its response never ends
                "--exclude-checks=positive_data_acceptance",  # a schema cannot say which uploads exist
            ],
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stdout + result.stderr
        assert "Authentication failed" not in result.stdout
        assert "Traceback" not in http_daemon.read_daemon_log()


def test_every_write_is_documented_as_needing_a_token_and_needs_one(workerless_daemon):
    paths = workerless_daemon.get("/api/v1/openapi.json").json()["paths"]
    writes = [(method, path) for path in paths for method in paths[path] if method != "get"]
    assert len(writes) > 10
    for method, path in writes:
        assert paths[path][method]["security"] == [{"HTTPBearer": []}], path
        concrete_path = path.removeprefix("/api/v1").format_map(PathParameters())
        for header in ("", "Bearer wrong", "Basic YTpi"):
            response = workerless_daemon.call_api(method.upper(), concrete_path, {}, Authorization=header)
            assert (response.status, response.headers["WWW-Authenticate"]) == (401, "Bearer"), path


class PathParameters(dict):
    def __missing__(self, name):
        return 1


def test_renamed_handlers_keep_their_operation_ids(workerless_daemon):
    paths = workerless_daemon.get("/api/v1/openapi.json").json()["paths"]
    operation_ids = {operation["operationId"] for path in paths.values() for operation in path.values()}
    expected = {"upload", "submit", "cancel", "retry", "delete", "status", "drain", "resume"}
    assert operation_ids >= expected | {"task_log", "daemon_log"}
