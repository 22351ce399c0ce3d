"""A TOML file that describes the variants of one build. Its paths are relative to it."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from rpmsmith_backend.request import Macro, Word
from rpmsmith_backend.validation import File, ParsedBy, Strict

REMOTE_PATTERN = re.compile(r"(?i)[a-z][a-z0-9+]*://|[\w.-]+@[\w.-]+:|[\w.-]+:[^#]*\.git(#|$)")


def is_manifest(location: str) -> bool:
    return (
        location.lower().endswith(".toml")
        and not REMOTE_PATTERN.match(location)
        and not os.path.isdir(location)
    )


def _parse_location(value: object, directory: Path) -> Path | str:
    if not isinstance(value, str) or not value:
        raise ValueError("should be a path or a URL")
    return value if REMOTE_PATTERN.match(value) else directory / os.path.expanduser(value)


@dataclass(frozen=True)
class InputTree(Strict):
    path: File
    macro: Macro | None = None
    at: str | None = None

    def __post_init__(self) -> None:
        if not self.macro and not self.at:
            raise ValueError("set `macro`, or an absolute path in `at`")


@dataclass(frozen=True)
class ManifestVariant(Strict):
    spec: Annotated[Path | str, ParsedBy(_parse_location)]  # a file, a directory or a URL
    name: Word | None = None
    sources: File | None = None
    defines: dict[Macro, str] = field(default_factory=dict)
    inputs: tuple[InputTree, ...] = ()


@dataclass(frozen=True)
class Manifest(Strict):
    """`sources`, `defines` and `inputs` apply to every variant."""

    variants: tuple[ManifestVariant, ...]
    name: str | None = None
    binary_only: bool = False
    chain: bool = False
    sources: File | None = None
    defines: dict[Macro, str] = field(default_factory=dict)
    inputs: tuple[InputTree, ...] = ()

    def __post_init__(self) -> None:
        if not self.variants:
            raise ValueError("variants: list at least one")

    def resolve_variants(self) -> list[ManifestVariant]:
        return [
            ManifestVariant(
                variant.spec,
                variant.name,
                variant.sources or self.sources,
                self.defines | variant.defines,
                self.inputs + variant.inputs,
            )
            for variant in self.variants
        ]
