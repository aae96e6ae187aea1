"""Records that are stored inside JSON columns. Keys are camelCase, and unset fields are left out.

Each record's layout is derived from its annotations, once.
"""

import dataclasses
import functools
import re
import typing
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from typing import Any, Final, TypeVar

import msgspec

from chamvi_store_db import limits, values
from chamvi_store_db.errors import invalid
from chamvi_store_db.records.runs import Trigger, TriggerParent, Usage
from chamvi_store_db.rows.building import builder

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


def encode(record: object, kind: type, field: str) -> str:
    if kind is Usage and type(record) is Usage:  # on every turn, and as a rule two small numbers
        given, made = record.input_tokens, record.output_tokens
        if type(given) is type(made) is int and 0 <= given <= limits.INT64 and 0 <= made <= limits.INT64:
            return f'{{"inputTokens":{given},"outputTokens":{made}}}'
    return values.encode(_write(kind, record, field), field)


def encode_trigger(trigger: Any, field: str) -> str:
    """The payload is encoded alone, so that its limits and paths are its own."""
    head = values.encode(_write(Trigger, trigger, field), field)
    return f'{head[:-1]},"payload":{values.encode(trigger.payload, f"{field}.payload")}}}'


class _Submitted(msgspec.Struct, rename="camel", omit_defaults=True, kw_only=True):
    """The stored form of a `Trigger` that `submit` makes."""

    id: str
    agent: str
    trigger: str
    channel: str
    received_at: datetime
    idempotency_key: str | None = None
    concurrency_key: str | None = None
    address: str | None = None
    parent: dict[str, Any] | None = None
    traceparent: str | None = None
    payload: msgspec.Raw


def encode_submitted(payload: object, field: str, parent: TriggerParent | None, **checked: Any) -> bytes:
    """A quicker `encode_trigger`, for a trigger whose other fields are checked already."""
    text = msgspec.Raw(values.encode_bytes(payload, field))
    origin = None if parent is None else _write(TriggerParent, parent, "trigger.parent")
    return values.dump(_Submitted(trigger="submit", channel="queue", parent=origin, payload=text, **checked))


def decode(text: values.Text, kind: type[T]) -> T:
    return _reader(kind)(values.decode(text))  # type: ignore[arg-type,no-any-return]


@functools.lru_cache(64)
def decode_usage(text: values.Text) -> Usage:
    """Most runs that are read have none yet."""
    return decode(text, Usage)


def decode_optional(text: values.Text | None, kind: type[T]) -> T | None:
    return None if text is None else decode(text, kind)


def _write(kind: type, record: object, field: str) -> dict[str, Any]:
    if type(record) is not kind:
        limits.instance(record, kind, field)
    plain = {}
    for name, key, optional, as_is, write in _written_fields(kind):
        value = getattr(record, name)
        if type(value) is as_is:
            plain[key] = value
        elif value is not None or not optional:
            plain[key] = write(value, f"{field}.{name}")
    return plain


@functools.cache
def _written_fields(kind: type) -> list[tuple[str, str, bool, type | None, Write]]:
    """Each one's name, key, whether it is optional, the type that needs no check, and its writer."""
    return [
        (field.name, key, field.default is None, str if annotation is str else None, write)
        for field, key, annotation, write, _ in _layout(kind)
        if field.name != "payload"
    ]


@functools.cache
def _reader(kind: type[Any]) -> Callable[[dict[str, Any]], Any]:
    """Keys that the record lacks are ignored: adopted rows can hold them."""
    build, keys, special = builder(kind), [], []
    for index, (field, key, _, _, read) in enumerate(_layout(kind)):
        keys.append(key)
        default = None if field.default is dataclasses.MISSING else field.default
        if read or default is not None:
            special.append((index, default, read))

    def read_record(plain: dict[str, Any]) -> Any:
        found = [*map(plain.get, keys)]
        for index, default, read in special:
            if found[index] is None:
                found[index] = default
            elif read:
                found[index] = read(found[index])
        return build(*found)

    return read_record


def _layout(kind: type) -> Iterator[tuple[dataclasses.Field[Any], str, Any, Write, Read]]:
    """Each field with its key, its type if it is set, its writer and its reader."""
    for field in dataclasses.fields(kind):
        key = re.sub("_(.)", lambda match: match[1].upper(), field.name)
        annotation = typing.get_args(field.type)[0] if field.default is None else field.type
        yield field, key, annotation, *_converters(annotation, field.name in _IDS)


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
        return functools.partial(_write, annotation), _reader(annotation)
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
        lambda value, field: msgspec.to_builtins(limits.moment(value, field)),  # ISO 8601, ending in Z
        lambda text: datetime.fromisoformat(text).astimezone(UTC),
    ),
}
