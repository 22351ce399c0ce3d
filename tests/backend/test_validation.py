"""The annotations build pydantic's core schemas, whose format may change in a minor release."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import pytest
from pydantic import TypeAdapter, ValidationError

from rpmsmith_backend.validation import (
    Constraint,
    Count,
    File,
    Size,
    Strict,
    Url,
    format_validation_error,
    validate_table,
)


@pytest.mark.parametrize(
    ("source", "constraints", "valid", "invalid"),
    [
        (str, {"pattern": "^a$"}, "a", "b"),
        (str, {"min_length": 1}, "a", ""),
        (list[int], {"max_length": 1}, [1], [1, 2]),
        (dict[str, int], {"max_length": 0}, {}, {"a": 1}),
        (tuple[int, ...], {"min_length": 1}, (1,), ()),
        (int, {"ge": 1}, 1, 0),
        (int, {"le": 1}, 1, 2),
        (int, {"strict": True}, 1, "1"),
        (float, {"gt": 0}, 0.5, 0),
        (float, {"allow_inf_nan": False}, 0.5, float("inf")),
    ],
)
def test_pydantic_enforces_each_constraint(source, constraints, valid, invalid):
    adapter = TypeAdapter(Annotated[source, Constraint(**constraints)])
    assert adapter.validate_python(valid) == valid
    with pytest.raises(ValidationError):
        adapter.validate_python(invalid)


@dataclass
class Example(Strict):
    urls: list[Url]
    count: Count
    size: Size
    path: File


def test_sizes_and_paths_are_converted():
    table = {"urls": [], "count": 1, "size": "2 KiB", "path": "a"}
    assert validate_table(table, Example, Path("/etc")) == Example([], 1, 2048, Path("/etc/a"))


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        (
            {"urls": ["a"], "size": 1, "path": "a", "cuont": 1},
            "urls[0]: should be an http or https URL; count: Field required; cuont: unknown key",
        ),
        (None, "body: Input should be a dictionary or an instance of Example"),
    ],
)
def test_format_validation_error(table, expected):
    with pytest.raises(ValidationError) as raised:
        validate_table(table, Example, Path())
    assert format_validation_error(raised.value, root="body") == expected
