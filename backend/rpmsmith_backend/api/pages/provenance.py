"""Reads the parts of a result directory's in-toto statement that a build's page shows."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pydantic import AliasPath, BaseModel, Field, ValidationError

from rpmsmith_backend.layout import PROVENANCE, PROVENANCE_SIGNATURE

MAX_STATEMENT_SIZE = 2**20  # about 3,000 packages; a larger statement is only linked


class Dependency(BaseModel):
    name: str = ""
    uri: str = ""
    digest: dict[str, str] = {}
    role: str = Field("", validation_alias=AliasPath("annotations", "role"))
    repository: str | None = Field(None, validation_alias=AliasPath("annotations", "repository"))
    variants: list[str] = Field([], validation_alias=AliasPath("annotations", "variants"))


class Statement(BaseModel):
    dependencies: list[Dependency] = Field(
        validation_alias=AliasPath("predicate", "buildDefinition", "resolvedDependencies")
    )


class Provenance(NamedTuple):
    files: list[Path]
    sources: list[Dependency]
    build_root: list[Dependency]


def read_provenance(result_dir: Path) -> Provenance | None:
    dependencies = []
    try:
        with (result_dir / PROVENANCE).open("rb") as file, suppress(ValidationError):
            dependencies = Statement.model_validate_json(file.read(MAX_STATEMENT_SIZE)).dependencies
    except FileNotFoundError:
        return None
    return Provenance(
        [result_dir / PROVENANCE, result_dir / PROVENANCE_SIGNATURE],
        [each for each in dependencies if each.role != "build-root"],
        [each for each in dependencies if each.role == "build-root"],
    )
