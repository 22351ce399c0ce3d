"""A client for QEMU's control protocol."""

import json
import socket
from collections.abc import Mapping, Sequence
from pathlib import Path

from rpmsmith_osutil.files import shorten_socket_path
from rpmsmith_worker.errors import BuilderLost


def execute_commands(
    socket_path: Path, commands: Sequence[tuple[str, Mapping[str, object]]], timeout: float
) -> None:
    """Execute each (name, arguments) in order. Errors for a duplicate node or device are ignored."""
    try:
        with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rb") as lines:
            connection.settimeout(timeout)
            with shorten_socket_path(socket_path) as address:
                connection.connect(address)
            for name, arguments in (("qmp_capabilities", {}), *commands):
                connection.sendall(json.dumps({"execute": name, "arguments": arguments}).encode())
                response = {}
                while "return" not in response and "error" not in response:  # skips the greeting and events
                    response = json.loads(lines.readline())
                if "error" in response and not response["error"]["desc"].startswith("Duplicate"):
                    raise BuilderLost(f"QEMU rejects {name}: {response['error']['desc']}")
    except (OSError, ValueError) as error:
        raise BuilderLost(f"QEMU's control socket failed: {error}") from None
