"""Searching names for what a user has typed."""

import re
from typing import Any

from sqlalchemy import ColumnElement, SQLColumnExpression, and_, or_
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement


class _CaseInsensitiveLike(FunctionElement[bool]):
    """On SQLite, `ilike` calls lower() for each row, which is slow, and which its LIKE does not need."""

    inherit_cache = True


@compiles(_CaseInsensitiveLike)
def _compile_like(element: _CaseInsensitiveLike, compiler: SQLCompiler, **options: Any) -> str:
    column, pattern = (compiler.process(each, **options) for each in element.clauses)
    return f"({column} {'LIKE' if compiler.dialect.name == 'sqlite' else 'ILIKE'} {pattern} ESCAPE '!')"


def match_substring(
    column: SQLColumnExpression[str] | SQLColumnExpression[str | None], text: str
) -> ColumnElement[bool]:
    """Ignores letter case. SQL does so only for ASCII, so other text is tried in four capitalizations."""
    escaped = re.sub("[!%_]", r"!\g<0>", text)
    if text.isascii():
        return _CaseInsensitiveLike(column, f"%{escaped}%")
    spellings = {escaped, escaped.lower(), escaped.upper(), escaped.title()}
    # One comparison with wildcards rejects most rows.
    outline = re.sub(r"[^\x00-\x7f]+", "_%", escaped)
    return and_(
        _CaseInsensitiveLike(column, f"%{outline}%"),
        or_(*(_CaseInsensitiveLike(column, f"%{each}%") for each in sorted(spellings))),
    )
