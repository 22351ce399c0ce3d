"""`config`."""

import sys
from argparse import Namespace
from pathlib import Path

import tomli_w

from rpmsmith_backend.copr.config_import import convert_config
from rpmsmith_backend.system.daemon_log import escape_control_characters


def import_config(options: Namespace) -> None:
    bus_directory, pulp_config = (
        Path(path) if path else None for path in (options.msgbuses, options.pulp_config)
    )
    tables, warnings = convert_config(Path(options.file), bus_directory, pulp_config)
    tomli_w.dump(tables, sys.stdout.buffer)
    for warning in warnings:
        print(f"rpmsmith: {escape_control_characters(warning)}", file=sys.stderr)
