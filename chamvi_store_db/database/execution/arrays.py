"""Lists in PostgreSQL's binary form of an array. psycopg builds that several times slower."""

import struct
from collections.abc import Callable, Sequence
from types import NoneType
from typing import Any, Final

from psycopg import postgres
from psycopg.adapt import AdaptersMap, PyFormat, Transformer
from psycopg.pq import Format
from psycopg.types.array import register_all_arrays

Packer = Callable[[Sequence[Any]], bytes]


def _default_adapters() -> AdaptersMap:
    """psycopg's own dumpers and loaders, without any that the application has registered."""
    adapters = AdaptersMap()
    postgres.register_default_types(adapters.types)
    postgres.register_default_adapters(adapters)
    register_all_arrays(adapters)
    return adapters


ADAPTERS: Final = _default_adapters()
dump: Final = Transformer(ADAPTERS).dump_sequence
_header: Final = struct.Struct("!iiIii").pack
_length: Final = struct.Struct("!i").pack
_NULL: Final = _length(-1)


def _as_bytes(value: Any) -> Any:
    """Arrays cannot nest, so a list inside one goes as its text."""
    if isinstance(value, str):
        return value.encode()
    return dump([value], [PyFormat.TEXT])[0] if isinstance(value, list) else value


def _packer(kind: str, *, is_text: bool = False) -> Packer:
    """Its loops are all in C, unless the list mixes nulls or types."""
    oid = postgres.types[kind].oid
    convert: Callable[[Any], Any] = (
        _as_bytes if is_text else ADAPTERS.get_dumper_by_oid(oid, Format.BINARY)(object).dump
    )

    def pack(values: Sequence[Any]) -> bytes:
        count, kinds = len(values), set(map(type, values))
        parts: list[Any] = [_header(1, 1, oid, count, 1), *[_NULL, b""] * count]
        if NoneType not in kinds:
            data = (
                values if kinds == {bytes} else list(map(str.encode if kinds == {str} else convert, values))
            )
            parts[1::2], parts[2::2] = map(_length, map(len, data)), data
        elif len(kinds) > 1:
            for index, value in enumerate(values):
                if value is not None:
                    parts[2 * index + 1 : 2 * index + 3] = _length(len(item := convert(value))), item
        return b"".join(parts)

    return pack


PACKERS: Final[dict[str, Packer]] = {
    "TEXT[]": _packer("text", is_text=True),
    "JSON[]": _packer("json", is_text=True),
    "BYTEA[]": _packer("bytea", is_text=True),
    "BOOLEAN[]": _packer("bool"),
    "SMALLINT[]": _packer("int2"),
    "INTEGER[]": _packer("int4"),
    "BIGINT[]": _packer("int8"),
    "TIMESTAMP WITH TIME ZONE[]": _packer("timestamptz"),
}
"""By the cast of the parameter."""
