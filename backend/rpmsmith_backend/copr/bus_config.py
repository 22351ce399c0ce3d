"""Copr's message bus files. Copr runs them as Python; here only their literal assignments are read."""

import ast
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from rpmsmith_backend.config.brokers import DEFAULT_BROKER, Bus
from rpmsmith_backend.errors import BadRequest
from rpmsmith_backend.validation import format_validation_error, validate_table

MAX_BYTES = 2**20
USED_NAMES = ("bus_type", "toml_config", "hosts", "host", "port", "auth", "cacert", "destination")
COMPUTED = object()


def read_text(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise BadRequest(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise BadRequest(f"{path}: not UTF-8 text; save it as UTF-8") from None
    if len(text) > MAX_BYTES:
        raise BadRequest(f"{path}: larger than 1 MiB")
    return text


def convert_buses(directory: Path | None, default_directory: Path, notes: list[str]) -> dict[str, Any]:
    """Return the table `[bus]` for the files in `directory`."""
    if directory and not directory.is_dir():
        raise BadRequest(f"{directory} is not a directory")
    table: dict[str, Any] = {}
    for path in sorted((directory or default_directory).glob("*.conf")):
        try:
            extended_table = _add_bus(table, path, notes)
            validate_table(extended_table, Bus, path.absolute().parent)
        except ValidationError as error:
            notes.append(f"not imported: the bus {path} ({format_validation_error(error)})")
        except ValueError as error:
            notes.append(f"not imported: the bus {path} ({error})")
        else:
            table = extended_table
    if not table:
        notes.append(
            f"{directory or default_directory} has no usable bus, so messages will be recorded but not sent"
        )
    return table


def _add_bus(table: dict[str, Any], path: Path, notes: list[str]) -> dict[str, Any]:
    values = _read_literal_assignments(path)
    if computed_names := [name for name in USED_NAMES if values.get(name) is COMPUTED]:
        raise ValueError(f"its {computed_names[0]} is not a literal, and the file is not run")
    name = re.sub("[^A-Za-z0-9_.-]", "_", path.stem)[:60]
    name += "-bus" * (name == DEFAULT_BROKER)
    match values:
        case {"bus_type": "fedora-messaging", "toml_config": str(config)} if "config" not in table:
            return {**table, "config": config}
        case {"bus_type": "fedora-messaging", "toml_config": str(config)}:
            return {**table, "amqp": [*table.get("amqp", ()), {"name": name, "config": config}]}
        case {"bus_type": "stomp"}:
            broker = {"name": name, **_convert_stomp(values, path, notes)}
            return {**table, "stomp": [*table.get("stomp", ()), broker]}
        case {"bus_type": str(bus_type)} if bus_type != "fedora-messaging":
            raise ValueError(f"its type is {bus_type}, and only fedora-messaging and stomp are supported")
    raise ValueError("its bus_type or toml_config is missing, or the file is not valid Python")


def _convert_stomp(values: dict[str, Any], path: Path, notes: list[str]) -> dict[str, Any]:
    """Copr's consumers fail on a topic that they do not know, so the broker gets only Copr's."""
    try:
        auth, pairs = dict(values.get("auth") or {}), list(values.get("hosts") or ())
        pairs += [(values["host"], values["port"])] if values.get("host") else []
        hosts = [f"{host}:{int(port)}" for host, port in pairs]
    except TypeError, ValueError, KeyError, OverflowError:
        raise ValueError("its hosts are not pairs of a host and a port, or its auth is not a dict") from None
    if auth.keys() & {"ssl_key", "ssl_crt"}:
        notes.append(f"{path}: Copr ignores ssl_key and ssl_crt; to use them, set key_file and cert_file")
    table = {"topics": "copr", "hosts": hosts, "destination": values.get("destination") or "/default"}
    table |= {key: auth.get(key) for key in ("username", "password", "cert_file", "key_file")}
    table["ca_file"] = values.get("cacert")
    return {key: value for key, value in table.items() if value not in (None, "")}


def _read_literal_assignments(path: Path) -> dict[str, Any]:
    """A name that any other kind of statement mentions may be changed by it, so its value is COMPUTED."""
    try:
        statements = ast.parse(read_text(path)).body
    except SyntaxError, ValueError, RecursionError, MemoryError:
        return {}
    values: dict[str, Any] = {}
    for statement in statements:
        values |= {node.id: COMPUTED for node in ast.walk(statement) if isinstance(node, ast.Name)}
        match statement:
            case ast.Assign(targets=[ast.Name(id=name)], value=value):
                with suppress(ValueError, TypeError, RecursionError, MemoryError):
                    values[name] = ast.literal_eval(value)
    return values
