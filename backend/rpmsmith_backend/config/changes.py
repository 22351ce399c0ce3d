"""Which changes of the configuration a running process can apply."""

import dataclasses
from typing import Any

from rpmsmith_backend.config.settings import Config
from rpmsmith_backend.responses import ReloadResult

# A process reads these keys and tables only when it starts.
RESTART_KEYS = {
    *("listen", "host_name", "shared_dir", "results_dir", "results_url", "database_url", "redis_url"),
    *(
        "limits.client_timeout",
        "workers.lease_seconds",
        "signing",
        "bus.config",
        "bus.amqp",
        "bus.stomp",
        "copr",
    ),
    *("private_results_dir", "private_results_url", "pulp"),
}


def merge_configs(current: Config, loaded: Config) -> tuple[Config, ReloadResult]:
    """Return `loaded` with the RESTART_KEYS of `current`, and the names of the keys that differ."""
    result = ReloadResult(applied=[], restart_required=[])

    def merge_table(old_table: Any, new_table: Any, prefix: str) -> Any:
        values = {}
        for field in dataclasses.fields(old_table):
            old, new = getattr(old_table, field.name), getattr(new_table, field.name)
            key = prefix + field.name
            if old == new:
                continue
            if key in RESTART_KEYS:
                result["restart_required"].append(key)
            elif dataclasses.is_dataclass(old):
                values[field.name] = merge_table(old, new, f"{key}.")
            else:
                values[field.name] = new
                result["applied"].append(key)
        return dataclasses.replace(old_table, **values)

    return merge_table(current, loaded, ""), result
