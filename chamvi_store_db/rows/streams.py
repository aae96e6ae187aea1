"""Streams as rows, and the checked form of a call that reads or changes one."""

import hashlib
import sys
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any, Final, Literal, NamedTuple, TypedDict

from chamvi_store_db import limits
from chamvi_store_db.errors import invalid
from chamvi_store_db.records.streams import KeyRange, Stream, StreamEntry
from chamvi_store_db.rows.times import utc

APPENDED: Final = "#"
"""An appended entry's key is this, the number of the stream's write, and its place in that write."""
WRITE_DIGITS: Final = 16
_LAST: Final = chr(sys.maxunicode)


class StreamRow(TypedDict):
    id: str
    run_id: str | None
    written_at: datetime


class Span(NamedTuple):
    """The first `limit` keys from `low` up to, but without, `high`."""

    low: str
    high: str
    limit: int


class StreamChange(NamedTuple):
    kind: Literal["write", "append", "pop", "delete"]
    stream: str
    now: datetime
    claim: tuple[str, str] | None
    """The id of the run whose fence it is behind, and the owner of the claim."""
    receipt: bytes | None
    run_id: str | None = None
    replaced: Sequence[StreamEntry] = ()
    kept: Sequence[StreamEntry] = ()
    deleted: Sequence[str] = ()
    required: Sequence[tuple[str, str | None]] = ()
    size: int = 0
    """The bytes of its entries."""


class StreamOutcome(NamedTuple):
    applied: bool
    existed: bool = True
    """It counts only for a deletion."""
    popped: StreamEntry | None = None
    run: Mapping[str, Any] | None = None
    """The status and the claim's owner that the fence saw."""


def to_stream(row: StreamRow) -> Stream:
    return Stream(row["id"], row["run_id"], utc(row["written_at"]))


def receipt(stream: str, once: object) -> bytes:
    text = f"{stream}\0{limits.spelling(once, 'once')}"
    return hashlib.sha256(text.encode("utf-8", "surrogatepass")).digest()


def _data(data: Any, field: str) -> bytes:
    if type(data) is bytes and len(data) <= limits.VALUE_BYTES:
        return data
    if not isinstance(data, bytes | bytearray | memoryview):
        raise invalid(field, f"must be bytes, not {type(data).__name__}")
    if memoryview(data).nbytes > limits.VALUE_BYTES:
        raise invalid(field, f"is larger than {limits.VALUE_BYTES // 2**20} MiB")
    return bytes(data)


def checked_entries(entries: object, field: str) -> list[StreamEntry]:
    checked = []
    for index, entry in enumerate(limits.several(entries, field)):
        name = f"{field}[{index}]"
        key, data, tag = limits.instance(entry, StreamEntry, name)
        key = limits.identifier(key, f"{name}.key", limits.NAME)
        if key.startswith(APPENDED):
            raise invalid(f"{name}.key", f"must not begin with {APPENDED}, which marks what `append` stores")
        checked.append(StreamEntry(key, _data(data, f"{name}.data"), limits.text(tag, f"{name}.tag")))
    return checked


def appended_entries(items: object, tag: object) -> list[StreamEntry]:
    """Each key is only the end of the one that is stored."""
    text = limits.text(tag, "tag")
    return [
        StreamEntry(f".{index:09}", _data(data, f"items[{index}]"), text)
        for index, data in enumerate(limits.several(items, "items"))
    ]


def checked_size(entries: Iterable[StreamEntry], field: str) -> int:
    size = sum([len(data) + len(key.encode()) + len(tag.encode()) for key, data, tag in entries])
    if size > limits.CALL_BYTES:
        raise invalid(field, f"must take at most {limits.CALL_BYTES // 2**20} MiB in one call")
    return size


def _past(prefix: str) -> str:
    """The first text, by code point, that follows every key or id with this prefix."""
    if not (stem := prefix.rstrip(_LAST)):
        return _LAST * (limits.STREAM + 1)
    return stem[:-1] + ("\ue000" if stem[-1] == "\ud7ff" else chr(ord(stem[-1]) + 1))


def span(keys: KeyRange) -> Span:
    prefix, after, before, limit = limits.instance(keys, KeyRange, "each of ranges")
    low = limits.text(prefix, "prefix")
    high = _past(low)
    if after is not None:
        low = max(low, limits.text(after, "after") + "\x01")  # no key holds NUL
    if before is not None:
        high = min(high, limits.text(before, "before"))
    return Span(low, high, limits.page_size(limit))
