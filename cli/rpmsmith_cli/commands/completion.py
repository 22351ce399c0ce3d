"""`completion`."""

from argparse import Namespace

import shtab

from rpmsmith_cli.parser import create_parser


def print_completion(options: Namespace) -> None:
    print(shtab.complete(create_parser(), options.shell))
