"""The standard forms of objects that are not plain JSON. Libraries are known by name, and never imported."""

import dataclasses
import functools
from collections import deque
from collections.abc import Callable, Mapping
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from typing import Any, Final
from uuid import UUID

import msgspec

from chamvi_store_db.records.data import MISSING

_EMPTY_CELLS: Final = frozenset({"pandas.NaTType", "pandas.NAType"})
AS_TEXT: Final[dict[type, Callable[[Any], str]]] = {
    datetime: datetime.isoformat,
    date: date.isoformat,
    UUID: str,
    Decimal: str,
}
"""The commonest types that are stored as text, which are looked for first."""


class Unordered(list[Any]):
    """The members of a set, which are sorted once they are plain."""


@functools.lru_cache(1024)
def lineage(kind: type) -> frozenset[str]:
    """For a class and its bases: each package, as "numpy", and each name in it, as "numpy.ndarray"."""
    names = [(str(base.__module__).partition(".")[0], base.__name__) for base in kind.__mro__]
    return frozenset(name for package, title in names for name in (package, f"{package}.{title}"))


def is_a(value: object, name: str) -> bool:
    kind: Any = type(value)
    return name in lineage(kind)


def is_empty_cell(value: object) -> bool:
    kind: Any = type(value)
    return not _EMPTY_CELLS.isdisjoint(lineage(kind))


def is_secret(value: object) -> bool:
    return hasattr(type(value), "get_secret_value")


def simplify(value: Any) -> Any:
    """One step towards plain JSON or bytes, with children as they are. `NotImplemented` if there is none."""
    kind: Any = type(value)
    if kind in AS_TEXT:
        return AS_TEXT[kind](value)
    if names := _own_fields(kind):
        return _fields(value, names)
    if isinstance(value, Enum):
        return NotImplemented if value is MISSING else value.value
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int):
        return int(value)
    if isinstance(value, float):
        return float(value)
    if isinstance(value, list | tuple | deque):
        return list(value)
    if isinstance(value, Mapping):
        return dict(value.items())
    if isinstance(value, set | frozenset):
        return Unordered(value)
    if isinstance(value, bytes | bytearray | memoryview):
        return value if type(value) is bytes else memoryview(value).tobytes()
    if is_empty_cell(value):  # NaT is a datetime
        return None
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, timedelta):
        if getattr(value, "nanoseconds", 0):  # pandas' own
            return _numpy_duration(value.to_timedelta64())  # type: ignore[attr-defined]
        return msgspec.to_builtins(timedelta(value.days, value.seconds, value.microseconds))
    if isinstance(value, UUID | Decimal | PurePath):
        return str(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _fields(value, [field.name for field in dataclasses.fields(value)])
    if is_a(value, "numpy.ndarray"):
        return _numpy_array(value)
    if is_a(value, "numpy.generic"):
        return _numpy_scalar(value)
    return NotImplemented


@functools.lru_cache(1024)
def _own_fields(kind: Any) -> list[str] | None:
    """The fields of a dataclass that is nothing else, and so need not be tried as each other type."""
    is_only_that = _declares_fields(kind) and all(map(_declares_fields, kind.__mro__[:-1]))
    return (
        [field.name for field in dataclasses.fields(kind)]
        if is_only_that and not issubclass(kind, Mapping)
        else None
    )


def _declares_fields(kind: type) -> bool:
    return "__dataclass_fields__" in vars(kind)


def _fields(value: object, names: list[str]) -> dict[str, Any]:
    return {name: getattr(value, name) for name in names if hasattr(value, name)}


def _numpy_array(array: Any) -> Any:
    if array.dtype.kind not in "MmV" or is_a(array, "numpy.MaskedConstant"):
        return array.tolist()
    # `tolist` would turn a time in nanoseconds into a bare integer, in a record too.
    return list(array) if array.ndim else array[()]


def _numpy_scalar(value: Any) -> Any:
    match value.dtype.kind:
        case "M" | "m" if value != value:  # NaT
            return None
        case "M":
            return str(value)
        case "m":
            return _numpy_duration(value)
        case "V" if value.dtype.names:
            return list(value)
        case "f":
            return float(value)
        case "c":
            return NotImplemented
    return value.item()


def _numpy_duration(value: Any) -> Any:
    if isinstance(plain := value.item(), timedelta):
        return simplify(plain)
    sign, unit = "-" * (plain < 0), value.dtype.name.removeprefix("timedelta64")
    if unit in ("[Y]", "[M]"):
        return f"{sign}P{abs(plain)}{unit[1]}"
    if unit != "[ns]":
        return NotImplemented
    if plain % 1000 == 0:
        return simplify(timedelta(microseconds=plain // 1000))
    return f"{sign}PT{abs(plain) // 10**9}.{abs(plain) % 10**9:09}S"
