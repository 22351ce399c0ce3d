"""`audit`."""

import time
from argparse import Namespace
from itertools import islice

from rpmsmith_backend.system.daemon_log import escape_control_characters
from rpmsmith_cli.connection import create_client
from rpmsmith_cli.display import print_json, print_table


def list_entries(options: Namespace) -> None:
    newest = islice(create_client(options).list_audit_entries(options.project), max(0, options.limit))
    entries = list(newest)[::-1]
    if options.json:
        print_json(entries)
        return
    rows = (
        (
            time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(entry["time"])),
            entry["token"] or "(local)",
            entry["operation"],
            entry["project"] or "",
            entry["outcome"] + (f" ({entry['status']})" if entry["status"] else ""),
            escape_control_characters(entry["target"]),
        )
        for entry in entries
    )
    print_table(("TIME", "TOKEN", "OPERATION", "PROJECT", "OUTCOME", "TARGET"), rows)
