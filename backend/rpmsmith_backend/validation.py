"""Constraints for plain dataclasses. pydantic enforces them, and is imported only when validating."""

import dataclasses
import difflib
import os
import tomllib
import typing
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, ClassVar

from rpmsmith_backend.errors import BadRequest

# By pydantic's error type. They name TOML's types, where pydantic's messages name Python's.
TOML_MESSAGES = {
    "tuple_type": "should be a list: values in [square brackets], or tables in [[double brackets]]",
    "dataclass_type": "should be a table",
    "dict_type": "should be a table",
    "path_type": "should be a path in quotes",
    "byte_size": 'should be a size, such as 1000 or "2 GiB"',
    "missing": "this key is missing",
}
UNKNOWN_KEY = "unexpected_keyword_argument"
MAX_REPORTED_ERRORS = 20


class Strict:
    """Base class of a dataclass that rejects unknown keys."""

    __pydantic_config__: ClassVar[dict[str, Any]] = {"extra": "forbid"}


class Constraint:
    """For `Annotated`: pattern, min_length, max_length, ge, le. `message` replaces pydantic's own."""

    def __init__(self, *, message: str = "", **constraints: object) -> None:
        self.message, self.constraints = message, constraints

    def __get_pydantic_core_schema__(self, source: type, handler: Callable[[type], Any]) -> Any:
        from pydantic_core.core_schema import custom_error_schema

        schema: Any = {**handler(source), **self.constraints}
        if not self.message:
            return schema
        return custom_error_schema(schema, "constraint", custom_error_message=self.message)


class ByteSizeAnnotation:
    """A number of bytes that may be written as "2 GiB"."""

    def __get_pydantic_core_schema__(self, source: type, handler: Any) -> Any:
        from pydantic import ByteSize

        return handler.generate_schema(ByteSize)


class RelativePath:
    """A path that is resolved against the directory of the file that contains it."""

    def __get_pydantic_core_schema__(self, source: type, handler: Callable[[type], Any]) -> Any:
        from pydantic_core.core_schema import with_info_wrap_validator_function

        def resolve_path(text: object, parse: Callable[[object], Path], info: Any) -> Path:
            if text == "":  # it would resolve to the file's own directory
                raise ValueError("is empty: name a path, or omit the key")
            return Path(info.context, os.path.expanduser(parse(text)))

        return with_info_wrap_validator_function(resolve_path, handler(source))


class ParsedBy:
    """A value that `parse(value, directory)` converts. `directory` is the base of relative paths."""

    def __init__(self, parse: Callable[[Any, Path], object]) -> None:
        self.parse = parse

    def __get_pydantic_core_schema__(self, source: type, handler: object) -> Any:
        from pydantic_core.core_schema import with_info_plain_validator_function

        return with_info_plain_validator_function(lambda value, info: self.parse(value, info.context))


Count = Annotated[int, Constraint(ge=1)]
Seconds = Annotated[float, Constraint(gt=0, allow_inf_nan=False)]
Size = Annotated[int, ByteSizeAnnotation()]
File = Annotated[Path, RelativePath()]
Url = Annotated[str, Constraint(pattern="^https?://[^ ]+$", message="should be an http or https URL")]


def validate_table[T](table: object, schema: type[T], directory: Path) -> T:
    """Convert `table` to `schema`, with paths relative to `directory`. Raise pydantic's ValidationError."""
    from pydantic import TypeAdapter

    return TypeAdapter(schema).validate_python(table, context=directory)


def read_toml[T](path: Path, schema: type[T]) -> T:
    """Load `path` as the dataclass `schema`, or raise BadRequest with one line per error."""
    from pydantic import ValidationError

    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        return validate_table(table, schema, path.absolute().parent)
    except OSError as error:
        raise BadRequest(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise BadRequest(f"{path}: not UTF-8 text; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise BadRequest(f"{path}: {error}") from None
    except ValidationError as error:
        raise BadRequest(format_validation_error(error, toml_file=(path, schema))) from None


def format_validation_error(error: Any, *, root: str = "", toml_file: tuple[Path, type] | None = None) -> str:
    """Format pydantic's or FastAPI's validation `error` as "key.path: message; ...".

    `root` is the key path for an error of the whole value. With `toml_file`, a path and its schema, each
    error gets a line that starts with the path, names TOML's types, and suggests a key for an unknown one.
    """
    from pydantic import ValidationError

    lines = []
    for detail in error.errors():
        # FastAPI's locations start with "body", "query" or "path".
        location = detail["loc"] if isinstance(error, ValidationError) else detail["loc"][1:]
        message = detail["msg"].removeprefix("Value error, ")
        if detail["type"] == UNKNOWN_KEY:
            message = "unknown key" + (_suggest_key(location, toml_file[1]) if toml_file else "")
        elif toml_file:
            message = TOML_MESSAGES.get(detail["type"], message)
        key_path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location)
        lines.append(f"{key_path.lstrip('.')[:200] or root}: {message}".removeprefix(": "))
    if toml_file:
        return "\n".join(f"{toml_file[0]}: {line}" for line in lines)
    return "; ".join(lines[:MAX_REPORTED_ERRORS])


def list_keys(schema: Any, prefix: str = "") -> Iterator[str]:
    """Yield the dotted key paths of a dataclass, of its fields, and of its subclasses in its module."""
    if not dataclasses.is_dataclass(schema):
        for argument in typing.get_args(schema):
            yield from list_keys(argument, prefix)
        return
    for field in dataclasses.fields(schema):
        yield prefix + field.name
        yield from list_keys(field.type, f"{prefix}{field.name}.")
    subclasses: list[type] = typing.cast(type, schema).__subclasses__()
    for subclass in subclasses:
        if subclass.__module__ == schema.__module__:
            yield from list_keys(subclass, prefix)


def _suggest_key(location: tuple[int | str, ...], schema: type) -> str:
    unknown_key = ".".join(part for part in location if isinstance(part, str)).lower()
    known_keys = list(list_keys(schema))
    in_other_table = [key for key in known_keys if key.rpartition(".")[2] == unknown_key.rpartition(".")[2]]
    candidates = in_other_table or difflib.get_close_matches(unknown_key, known_keys, n=1)
    return f"; did you mean {candidates[0]}?" if candidates else ""
