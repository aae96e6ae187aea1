"""Records that are stored inside JSON columns. Keys are camelCase, and unset fields are left out.

Each record's layout is derived from its annotations, once.
"""

import dataclasses
import functools
import re
import typing
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any, Final, NamedTuple, TypeVar

from chamvi_store_db import limits, values
from chamvi_store_db.errors import invalid
from chamvi_store_db.records.runs import Trigger

T = TypeVar("T")
Write = Callable[[Any, str], Any]
Read = Callable[[Any], Any] | None

# The text fields, in any record, in which a UUID or an integer means its text.
_IDS: Final = frozenset(
    {
        "id",
        "run_id",
        "approval_id",
        "tool_call_id",
        "idempotency_key",
        "concurrency_key",
        "address",
        "slot",
        "artifacts",
    }
)


class _Field(NamedTuple):
    name: str
    key: str
    optional: bool
    default: Any
    write: Write
    read: Read


def encode(record: object, kind: type, field: str) -> str:
    return values.encode(_write(kind, record, field), field)


def encode_trigger(trigger: Any, field: str) -> str:
    """The payload is encoded alone, so that its limits and paths are its own."""
    head = encode(trigger, Trigger, field)
    return f'{head[:-1]},"payload":{values.encode(trigger.payload, f"{field}.payload")}}}'


def decode(text: values.Text, kind: type[T]) -> T:
    record: T = _read(kind, values.decode(text))
    return record


def decode_optional(text: values.Text | None, kind: type[T]) -> T | None:
    return None if text is None else decode(text, kind)


def _write(kind: type, record: object, field: str) -> dict[str, Any]:
    limits.instance(record, kind, field)
    plain = {}
    for name, key, optional, _, write, _ in _layout(kind):
        value = getattr(record, name)
        if not (value is None and optional) and name != "payload":
            plain[key] = write(value, f"{field}.{name}")
    return plain


def _read(kind: type, plain: dict[str, Any]) -> Any:
    """Keys that the record lacks are ignored: adopted rows can hold them."""
    fields = {}
    for name, key, _, default, _, read in _layout(kind):
        value = plain.get(key)
        fields[name] = default if value is None else read(value) if read else value
    return kind(**fields)


@functools.cache
def _layout(kind: type) -> list[_Field]:
    layout = []
    for field in dataclasses.fields(kind):
        key = re.sub("_(.)", lambda match: match[1].upper(), field.name)
        default = None if field.default is dataclasses.MISSING else field.default
        optional = field.default is None
        annotation = typing.get_args(field.type)[0] if optional else field.type
        layout.append(
            _Field(field.name, key, optional, default, *_converters(annotation, field.name in _IDS))
        )
    return layout


def _id(value: object, field: str) -> str:
    """Text is stored whatever it holds, as JSON allows."""
    return (
        limits.string(value, field) if isinstance(value, str) else limits.identifier(value, field, limits.KEY)
    )


def _converters(annotation: Any, is_id: bool) -> tuple[Write, Read]:
    if is_id and annotation is str:
        return _id, None
    if annotation in _SCALARS:
        return _SCALARS[annotation]
    if typing.get_origin(annotation) is not list:
        return functools.partial(_write, annotation), functools.partial(_read, annotation)
    write, read = _converters(typing.get_args(annotation)[0], is_id)

    def write_all(items: object, field: str) -> list[Any]:
        if not isinstance(items, list | tuple):
            raise invalid(field, f"must be a list, not {type(items).__name__}")
        return [write(item, f"{field}[{index}]") for index, item in enumerate(items)]

    return write_all, read and (lambda items: [read(item) for item in items])


_SCALARS: dict[Any, tuple[Write, Read]] = {
    Any: (lambda value, _: value, None),
    str: (limits.string, None),
    bool: (lambda value, field: limits.instance(value, bool, field), None),
    int: (lambda value, field: limits.integer(value, field, limits.INT64), None),
    datetime: (
        lambda value, field: limits.moment(value, field).isoformat().replace("+00:00", "Z"),
        lambda text: datetime.fromisoformat(text).astimezone(UTC),
    ),
}
