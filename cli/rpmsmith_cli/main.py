"""The `rpmsmith` command. A command's module is imported only when it runs."""

import gc
import os
import signal
import sys
from argparse import Namespace
from io import TextIOWrapper
from pkgutil import resolve_name
from typing import cast

from rpmsmith_backend.errors import BadRequest, RpmsmithError
from rpmsmith_cli.parser import create_parser


def main() -> None:
    gc.disable()  # imports create no garbage, and frozen objects are not traversed again, even at exit
    parser = create_parser(sys.argv[1:])
    options, extra_arguments = parser.parse_known_args(
        namespace=Namespace(state_dir=None, config=None, url=None)
    )
    if extra_arguments and (
        "files" not in options or any(argument.startswith("-") for argument in extra_arguments)
    ):
        from rpmsmith_osutil.urls import remove_credentials

        parser.error(f"unrecognized arguments: {' '.join(map(remove_credentials, extra_arguments))}")
    if extra_arguments:  # argparse stops collecting `files` at the first option
        options.files += extra_arguments
    os.umask(0o022)  # the results tree is world-readable; private directories set their own mode
    cast(TextIOWrapper, sys.stdout).reconfigure(errors="backslashreplace")
    try:
        run_handler = resolve_name(f"rpmsmith_cli.commands.{options.handler}")
        gc.freeze()
        gc.enable()
        status = run_handler(options)
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 128 + signal.SIGPIPE
    except (RpmsmithError, OSError) as error:
        from rpmsmith_backend.system.daemon_log import escape_control_characters

        print(f"rpmsmith: {escape_control_characters(str(error))}", file=sys.stderr)
        status = 2 if isinstance(error, BadRequest) else 1
    except KeyboardInterrupt:
        status = 128 + signal.SIGINT
    sys.exit(status)


if __name__ == "__main__":
    main()
