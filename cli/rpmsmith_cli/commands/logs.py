"""`logs`."""

import codecs
import json
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator
from typing import Literal

from rpmsmith_backend.errors import BadRequest
from rpmsmith_backend.system.daemon_log import format_text
from rpmsmith_cli.arguments import select_tasks
from rpmsmith_cli.client import Client
from rpmsmith_cli.connection import create_client
from rpmsmith_cli.display import escape_log_text


def show_logs(options: Namespace) -> None:
    client = create_client(options)
    if options.id is None:
        if options.builder:
            raise BadRequest("--builder needs a build's ID")
        _write_log(_stream_daemon_log(client, options))
        return
    if options.json:
        raise BadRequest("--json is for the daemon's log: omit the ID")
    chroots = [task["chroot"] for task in select_tasks(client.build(options.id), options.chroot)]
    for chroot in chroots:
        if len(chroots) > 1:
            print(f"==> {chroot}", flush=True)
        name: Literal["backend", "builder"] = "builder" if options.builder else "backend"
        if not _write_log(client.log(options.id, chroot, name, follow=options.follow)):
            print(f"Build {options.id} has no {name} log for {chroot}", file=sys.stderr)


def _write_log(chunks: Iterable[bytes]) -> bool:
    """Write `chunks` to stdout, with control characters escaped on a terminal.

    Return whether there were any.
    """
    has_output = False
    if sys.stdout.isatty():
        chunks = map(escape_log_text, codecs.iterdecode(chunks, "utf-8", "replace"))
    for chunk in chunks:
        sys.stdout.buffer.write(chunk)
        sys.stdout.buffer.flush()
        has_output = True
    return has_output


def _stream_daemon_log(client: Client, options: Namespace) -> Iterator[bytes]:
    tail = 4096 if options.follow else 2**20
    for entry in client.read_daemon_log(
        options.project, options.chroot, options.level, tail=tail, follow=options.follow
    ):
        yield f"{json.dumps(entry) if options.json else format_text(entry)}\n".encode()
