"""Lists in PostgreSQL's binary form of an array. psycopg builds that several times slower."""

import struct
from collections.abc import Callable, Sequence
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


def _packer(kind: str, other: Callable[[Any], Any] | None = None) -> Packer:
    oid = postgres.types[kind].oid
    convert: Callable[[Any], Any] = other or ADAPTERS.get_dumper_by_oid(oid, Format.BINARY)(object).dump

    def pack(values: Sequence[Any]) -> bytes:
        parts = [_header(1, 1, oid, len(values), 1)]
        for value in values:
            if value is None:
                parts.append(_NULL)
            else:
                given = type(value)
                data = value.encode() if given is str else value if given is bytes else convert(value)
                parts += _length(len(data)), data
        return b"".join(parts)

    return pack


PACKERS: Final[dict[str, Packer]] = {
    "TEXT[]": _packer("text", _as_bytes),
    "JSON[]": _packer("json", _as_bytes),
    "BYTEA[]": _packer("bytea", _as_bytes),
    "BOOLEAN[]": _packer("bool"),
    "SMALLINT[]": _packer("int2"),
    "INTEGER[]": _packer("int4"),
    "BIGINT[]": _packer("int8"),
    "TIMESTAMP WITH TIME ZONE[]": _packer("timestamptz"),
}
"""By the cast of the parameter."""
