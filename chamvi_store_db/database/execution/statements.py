"""Statements: built from the models on first use, and compiled once."""

import functools
import re
from collections.abc import Callable, Iterable
from operator import itemgetter
from typing import Any, Final, Generic, NamedTuple, TypeVar

from psycopg.adapt import PyFormat
from sqlalchemy import BindParameter
from sqlalchemy.dialects.postgresql.psycopg import PGCompiler_psycopg, PGDialect_psycopg

from chamvi_store_db.database.execution.arrays import PACKERS, Packer

R = TypeVar("R")

_SCHEMA: Final = "chamvi_schema_placeholder"
_PLACEHOLDER: Final = re.compile(rf"%\((\w+)\)s|{_SCHEMA}\.")
_CAST: Final = re.compile(r"%\((\w+)\)s(?:::(\w+(?: WITH TIME ZONE)?(?:\[\])?))?")
# For the other types, the binary form depends on more than the Python value, or saves nothing.
_SENT_IN_BINARY: Final = ("BYTEA", "JSON", "INTERVAL", "TIMESTAMP WITH TIME ZONE", *PACKERS)
NUMBERS: Final = "numbers"
"""The parameter that makes a statement one for many calls. See `database/calls.py`."""
FIELD: Final = "__"
"""The parameter `steps__kind` is an array: the `kind` of each row in the `steps` of each call."""


class _Compiler(PGCompiler_psycopg):
    """Parameters are named and cast. Constants are inlined, so that partial indexes serve cached plans."""

    def visit_bindparam(self, bindparam: BindParameter[Any], **kw: Any) -> str:  # type: ignore[override]
        if bindparam.required:
            return f"%({bindparam.key})s::{bindparam.type.compile(self.dialect)}"
        return super().visit_bindparam(bindparam, **kw | {"literal_binds": True})  # type: ignore[no-any-return,no-untyped-call]

    def for_update_clause(self, select: Any, **kw: Any) -> Any:
        kw.pop("ashint", None)  # SQLAlchemy 2.0.36 passes it twice for FOR UPDATE OF in a LATERAL
        return super().for_update_clause(select, **kw)  # type: ignore[no-untyped-call]


class _Dialect(PGDialect_psycopg):
    statement_compiler = _Compiler


_DIALECT: Final = _Dialect(paramstyle="pyformat")  # type: ignore[no-untyped-call]


class Compiled(NamedTuple):
    text: bytes
    """With `$1` parameters."""
    parameters: tuple[str, ...]
    formats: list[int]
    dump_formats: tuple[PyFormat, ...]
    arrays: tuple[tuple[int, Packer], ...]
    """The positions of the parameters that are arrays."""
    fields: tuple[tuple[int, Callable[[Any], Any]], ...]
    """The positions of those that are a `FIELD` of some rows."""


class Statement(Generic[R]):
    """A statement that is not built until it first runs. One that only reads can be retried.

    `R` is the typed row that names its result's columns.
    """

    def __init__(self, build: Callable[[], Any], *, reads: bool = False) -> None:
        self._build = build
        self.reads = reads

    @functools.cached_property
    def template(self) -> tuple[str, tuple[str, ...]]:
        query = self._build()
        text = query.compile(
            dialect=_DIALECT, schema_translate_map={None: _SCHEMA}, render_schema_translate=True
        ).string
        if f"%({NUMBERS})s" in text:
            text = _CAST.sub(_of_each_call, text)
        return text, tuple(query.exported_columns.keys())

    def named(self, rows: Iterable[tuple[Any, ...]]) -> list[R]:
        columns = self.template[1]
        return [dict(zip(columns, row, strict=True)) for row in rows]  # type: ignore[misc]


def _of_each_call(parameter: re.Match[str]) -> str:
    name, cast = parameter.groups()
    if name == NUMBERS or FIELD in name:
        return parameter[0]
    value = f"(%({name})s::TEXT[])[number]::{cast}" if cast.endswith("[]") else f"({parameter[0]}[])[number]"
    # As the whole of an UPDATE's `column=value`, a subscript crashes Citus 13.2, and its cast is refused.
    return f"(SELECT {value})" if parameter.string[parameter.start() - 1] == "=" else value


def read(build: Callable[[], Any]) -> Statement[Any]:
    return Statement(build, reads=True)


def write(build: Callable[[], Any]) -> Statement[Any]:
    return Statement(build)


def variants(*, reads: bool = False) -> Callable[[Callable[..., Any]], Callable[..., Statement[Any]]]:
    """Makes a builder give one statement for each shape. Its arguments must never hold users' text."""

    def decorate(build: Callable[..., Any]) -> Callable[..., Statement[Any]]:
        return functools.lru_cache(512)(lambda *shape: Statement(lambda: build(*shape), reads=reads))

    return decorate


def qualified(schema: str | None, name: str) -> str:
    """A name of the store's own, in that schema."""
    return name if schema is None else '"' + schema.replace('"', '""') + '".' + name


@functools.lru_cache(8192)
def compiled(statement: Statement[Any], schema: str | None) -> Compiled:
    text = statement.template[0]
    prefix = qualified(schema, "")
    numbers: dict[str, int] = {}
    numbered = _PLACEHOLDER.sub(
        lambda match: f"${numbers.setdefault(match[1], len(numbers) + 1)}" if match[1] else prefix, text
    )
    casts: dict[str, str] = {}
    for name, cast in _CAST.findall(text):
        casts[name] = cast if casts.get(name, cast) == cast else ""
    binary = [casts[name] in _SENT_IN_BINARY for name in numbers]
    return Compiled(
        numbered.encode(),
        tuple(name.partition(FIELD)[0] for name in numbers),
        list(map(int, binary)),
        tuple(PyFormat.BINARY if each else PyFormat.TEXT for each in binary),
        tuple((index, PACKERS[casts[name]]) for index, name in enumerate(numbers) if casts[name] in PACKERS),
        tuple(
            (index, itemgetter(name.partition(FIELD)[2]))
            for index, name in enumerate(numbers)
            if FIELD in name
        ),
    )
