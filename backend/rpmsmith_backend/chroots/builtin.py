"""The built-in chroots, expanded from `distributions.toml`, whose header describes the format."""

import tomllib
from collections.abc import Iterator, Mapping
from functools import cache
from itertools import product
from pathlib import Path
from types import MappingProxyType
from typing import Any

from rpmsmith_backend.chroots.definition import ChrootDefinition

DISTRIBUTIONS_PATH = Path(__file__).with_name("distributions.toml")
KEY_DIRECTORY = Path(__file__).with_name("keys")
DEFAULT_ARCHITECTURES = ("x86_64", "aarch64", "ppc64le", "s390x")

type Table = Mapping[str, Any]


@cache
def load_builtin_chroots() -> Mapping[str, ChrootDefinition]:
    """Return the definitions by chroot name. The tests validate them, so pydantic is not imported."""
    tables = tomllib.loads(DISTRIBUTIONS_PATH.read_text(encoding="utf-8"))
    definitions = {}
    for distribution, table in tables.items():
        architectures = table.get("architectures", DEFAULT_ARCHITECTURES)
        for release, architecture in product(table.get("releases", ()), architectures):
            selected_tables = list(_select_tables(tables, table, release, architecture))
            if f"{release}-{architecture}" in _concatenate_lists(selected_tables, "exclude"):
                continue
            name = f"{distribution}-{release}-{architecture}"
            definitions[name] = ChrootDefinition(
                name=name,
                repos=[
                    _substitute_variables(location, release, architecture)
                    for location in _concatenate_lists(selected_tables, "repos")
                ],
                gpgkeys=[
                    _read_key(_substitute_variables(stem, release, architecture))
                    for stem in _concatenate_lists(selected_tables, "keys")
                ],
                base=_concatenate_lists(selected_tables, "base"),
                defines=dict(item for entry in selected_tables for item in entry.get("defines", {}).items()),
            )
    return MappingProxyType(definitions)


def _select_tables(tables: Table, table: Table, release: str, architecture: str) -> Iterator[Table]:
    """Yield, recursively, the tables that `table` includes, `table` itself, and its matching conditionals."""
    for included_name in table.get("include", ()):
        yield from _select_tables(tables, tables[included_name], release, architecture)
    yield table
    for conditional in table.get("conditional", ()):
        matches_release = release in conditional.get("releases", [release])
        if matches_release and architecture in conditional.get("architectures", [architecture]):
            yield from _select_tables(tables, conditional, release, architecture)


def _concatenate_lists(tables: list[Table], key: str) -> list[str]:
    return [value for table in tables for value in table.get(key, ())]


def _substitute_variables(template: str, release: str, architecture: str) -> str:
    return template.replace("$releasever", release).replace("$basearch", architecture)


@cache
def _read_key(stem: str) -> str:
    return (KEY_DIRECTORY / f"{stem}.asc").read_text(encoding="utf-8")
