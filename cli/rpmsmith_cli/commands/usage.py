"""`usage`."""

from argparse import Namespace

from rpmsmith_backend.formatting import format_duration, format_size
from rpmsmith_cli.connection import create_client
from rpmsmith_cli.display import print_json, print_table


def show_usage(options: Namespace) -> None:
    rows = create_client(options).list_usage(options.by)
    if options.json:
        print_json(rows)
        return
    print_table(
        (options.by.upper(), "DISK", "BUILDER TIME", "TASKS"),
        (
            (
                row["project"] or row["owner"],
                format_size(row["disk_bytes"]) + " (measuring)" * row["measuring"],
                format_duration(row["builder_seconds"]),
                row["tasks"],
            )
            for row in sorted(rows, key=lambda row: -row["disk_bytes"])
        ),
    )
