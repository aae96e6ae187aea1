"""The records of `store.streams`."""

from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple


class StreamEntry(NamedTuple):
    """`tag` is a text of the writer's choice, which can be read, or required, without the data."""

    key: str
    data: bytes
    tag: str = ""


class KeyRange(NamedTuple):
    """The keys that begin with `prefix`, and lie between `after` and `before`. Neither bound is included."""

    prefix: str = ""
    after: str | None = None
    before: str | None = None
    limit: int | None = None


@dataclass(frozen=True, slots=True)
class Stream:
    id: str
    run_id: str | None
    """The run that it is deleted with."""
    written_at: datetime
