"""The limits on input, and the checks that enforce them. A message never repeats the value."""

import re
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime, timedelta
from typing import Any, Final, TypeGuard, TypeVar
from uuid import UUID

from chamvi_store_db.errors import invalid

T = TypeVar("T")
S = TypeVar("S", bound=str)
Id = str | int | UUID
"""What a caller may give as an id or a key."""

# Lengths, in characters.
AGENT: Final = 64
FINISH_REASON: Final = 64
ID: Final = 128
NAME: Final = 255
WORKER: Final = 200
STREAM: Final = 384
KEY: Final = 512
SCOPE: Final = 1024
FREE_TEXT: Final = 64 * 2**20

INT32: Final = 2**31 - 1
INT64: Final = 2**63 - 1
LONGEST: Final = timedelta(days=36_525)
VALUE_BYTES: Final = 64 * 2**20
VALUE_DEPTH: Final = 200
INTEGER_DIGITS: Final = 4300
ARTIFACT_BYTES: Final = 256 * 2**20
CALL_BYTES: Final = 256 * 2**20

_SURROGATE = re.compile("[\ud800-\udfff]")


def storable(value: object, most: int = FREE_TEXT) -> TypeGuard[str]:
    """Whether a text column of that length holds `value` unchanged."""
    return (
        isinstance(value, str)
        and len(value) <= most
        and "\0" not in value
        and (value.isascii() or not _SURROGATE.search(value))
    )


def string(value: object, field: str) -> str:
    """Any text, as an exact `str`: the driver would write a `str` enum by its name."""
    return value if type(value) is str else str.__str__(instance(value, str, field))


def text(value: object, field: str, most: int = FREE_TEXT) -> str:
    value = string(value, field)
    if storable(value, most):
        return value
    if len(value) > most:
        raise invalid(field, f"is longer than {most:,} characters")
    raise invalid(field, "must hold no NUL and no lone surrogate")


def optional_text(value: object, field: str, most: int = FREE_TEXT) -> str | None:
    return None if value is None else text(value, field, most)


def spelled(value: object) -> object:
    """A `UUID` or an `int`, given as an id or a key, means its text. Anything else stays as it is."""
    if type(value) is str or isinstance(value, bool):
        return value
    if isinstance(value, int):
        # Python refuses to spell a huge integer, so it gets a text that is also too long for any id.
        return int.__repr__(value) if value.bit_length() < 14_000 else "9" * INTEGER_DIGITS
    return UUID.__str__(value) if isinstance(value, UUID) else value


def spelling(value: object, field: str) -> str:
    """The text of an id or a key, whether or not it could be stored."""
    return string(spelled(value), field)


def identifier(value: object, field: str, most: int) -> str:
    """An id or a key to store."""
    if type(value) is str and len(value) <= most and value.isascii() and "\0" not in value:
        return value
    return text(spelled(value), field, most)


def optional_identifier(value: object, field: str, most: int) -> str | None:
    return None if value is None else identifier(value, field, most)


def lookup(value: object, field: str, most: int) -> str | None:
    """An identifier to search by. One that could not have been stored is `None`, which equals no row."""
    if type(value) is not str:
        value = spelling(value, field)
    return value if storable(value, most) else None


def lookups(values: object, field: str, most: int) -> list[str]:
    """The distinct identifiers of a collection that could have been stored."""
    each = f"each of {field}"
    found = [lookup(value, each, most) for value in several(values, field)]
    return [value for value in dict.fromkeys(found) if value is not None]


def several(values: object, field: str) -> Iterable[Any]:
    if isinstance(values, (str, bytes)) or not isinstance(values, (list, tuple, Iterable)):
        raise invalid(field, f"must be a collection, not {type(values).__name__}")
    return values


def mapping(value: object, field: str) -> Mapping[Any, Any]:
    if not isinstance(value, Mapping):
        raise invalid(field, f"must be a mapping, not {type(value).__name__}")
    return value


def instance(value: object, kind: type[T], field: str) -> T:
    if not isinstance(value, kind):
        raise invalid(field, f"must be of type {kind.__name__}, not {type(value).__name__}")
    return value


def choice(value: object, field: str, choices: tuple[S, ...]) -> S:
    if not isinstance(value, str) or value not in choices:
        raise invalid(field, f"must be one of {', '.join(choices)}")
    return choices[choices.index(value)]


def integer(value: object, field: str, most: int = INT32, *, least: int = 0) -> int:
    if type(value) is int and least <= value <= most:
        return value
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most:
        raise invalid(field, f"must be an integer from {least} to {most:,}")
    return int(value)


def page_size(limit: object) -> int:
    """A `limit` argument, where `None` means every row."""
    return INT64 if limit is None else integer(limit, "limit", INT64)


def moment(value: object, field: str) -> datetime:
    """An aware datetime, in UTC."""
    if type(value) is datetime and value.tzinfo is UTC:
        return value
    value = instance(value, datetime, field)
    if value.utcoffset() is None:
        raise invalid(field, "must be timezone-aware, such as datetime.now(UTC)")
    try:
        value = value.astimezone(UTC)
    except OverflowError:
        raise invalid(field, "must be within the years 1 to 9999 in UTC") from None
    return datetime.combine(value.date(), value.time(), UTC)  # sheds a subclass


def optional_moment(value: object, field: str) -> datetime | None:
    return None if value is None else moment(value, field)


def duration(value: object, field: str, *, zero: bool = False) -> timedelta:
    if not isinstance(value, timedelta):
        raise invalid(
            field, f"must be a timedelta, such as timedelta(seconds=30), not {type(value).__name__}"
        )
    if value.days < 0 or value > LONGEST or not (value or zero):
        raise invalid(field, f"must be {'zero or more' if zero else 'above zero'} and at most 100 years")
    return value


def deadline(now: datetime, span: object, field: str, *, zero: bool = False) -> datetime:
    try:
        return now + duration(span, field, zero=zero)
    except OverflowError:
        raise invalid(field, "must end within the year 9999") from None


def call_size(texts: Iterable[str | bytes | None], field: str, size: int) -> int:
    """Adds to the size of a call that stores many values, which must fit in one message to the server."""
    for value in texts:
        if value:
            size += len(value) if isinstance(value, bytes) or value.isascii() else len(value.encode())
    if size > CALL_BYTES:
        raise invalid(field, f"must take at most {CALL_BYTES // 2**20} MiB as JSON in one call")
    return size


def schema_name(value: object) -> str | None:
    """The `schema=` argument. PostgreSQL would silently cut a longer name, so two could meet."""
    name = optional_text(value, "schema")
    if name is not None and not 0 < len(name.encode()) <= 63:
        raise invalid("schema", "must be 1 to 63 bytes long")
    return name
