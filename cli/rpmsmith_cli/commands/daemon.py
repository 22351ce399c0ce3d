"""`serve` and `worker`."""

import dataclasses
from argparse import Namespace
from functools import partial

from rpmsmith_backend.config.installation import Installation
from rpmsmith_backend.config.settings import Config, load_config
from rpmsmith_backend.daemon import main
from rpmsmith_backend.daemon.reloading import ConfigSource
from rpmsmith_cli.connection import (
    get_config_file,
    get_effective_config_file,
    load_installation,
    require_own_state_dir,
)


def run_daemon(options: Namespace) -> None:
    config_file = get_effective_config_file(options) if options.on_demand else get_config_file(options)

    def load_with_options() -> Config:
        config = load_config(config_file)
        return dataclasses.replace(config, listen=options.listen or config.listen)

    config = load_with_options()
    installation = Installation(require_own_state_dir(options), config)
    main.run_daemon(installation, ConfigSource(config_file, load_with_options), on_demand=options.on_demand)


def run_workers(options: Namespace) -> None:
    installation, config_file = load_installation(options, serving=True), get_effective_config_file(options)
    main.run_workers(installation, ConfigSource(config_file, partial(load_config, config_file)))
