"""How a thread lies in its stream. Every later release must read this.

| Key | Holds |
|---|---|
| `c/<namespace>/<checkpoint id>` | A `Saved`. Its tag stands for the `run_id` in the metadata |
| `w/<checkpoint>/<task>/<index>` | A `Write` |
| `v/<chain>/<number>` | A large value, or the items that one checkpoint added to a list |
| `m/<call>` | The id of the latest checkpoint of one call of `run_graph` |
| `n/<call>/<task>` | A node that has ended, until it is also a step of the run |

Names go into keys as digests, so that no separator or length can confuse two. Whatever a graph has made is
serialised by the saver's `serde`, and kept with its type.
"""

from typing import Any, Final

import msgspec

from chamvi_store_db.records.streams import KeyRange, StreamEntry
from chamvi_store_db.worker.results import digest

STREAM_PREFIX: Final = "langgraph/"
CHECKPOINTS: Final = "c/"
WRITES: Final = "w/"
CHAINS: Final = "v/"
IMPORTED: Final = "#"
"""Begins the path that an imported task gets, since no saver gives out the real one."""

Typed = tuple[str, bytes]


class Link(msgspec.Struct, frozen=True, array_like=True):
    """The first `length` entries of a chain. A chain grows, and is cut, only at its end."""

    chain: str
    length: int
    tag: str
    """That of its last entry: a random word, a space and the data's type. No other entry ever has it."""
    is_list: bool

    @property
    def last_key(self) -> str:
        return f"{CHAINS}{self.chain}/{self.length:010}"

    @property
    def keys(self) -> KeyRange:
        return KeyRange(f"{CHAINS}{self.chain}/", limit=self.length)


class Value(msgspec.Struct, frozen=True, array_like=True):
    """A channel's value in one checkpoint. A small one is kept in place."""

    version: Any
    small: Typed | None = None
    link: Link | None = None


class Saved(msgspec.Struct, frozen=True, array_like=True):
    namespace: str
    id: str
    parent_id: str | None
    checkpoint: Typed
    """Without its `channel_values`."""
    metadata: Typed
    values: dict[str, Value]

    @property
    def key(self) -> str:
        return checkpoints_of(self.namespace) + self.id

    @property
    def links(self) -> list[Link]:
        return [value.link for value in self.values.values() if value.link]

    @property
    def writes(self) -> KeyRange:
        return KeyRange(writes_of(self.namespace, self.id))


class Write(msgspec.Struct, frozen=True, array_like=True):
    task_path: str
    task_id: str
    index: int
    channel: str
    value: Typed


encode: Final = msgspec.msgpack.Encoder().encode
_saved: Final = msgspec.msgpack.Decoder(Saved).decode
_write: Final = msgspec.msgpack.Decoder(Write).decode


def to_saved(entry: StreamEntry) -> Saved:
    return _saved(entry.data)


def to_writes(entries: list[StreamEntry]) -> list[Write]:
    """A task that was imported in mid-work keeps its place when it goes on."""
    writes = [_write(entry.data) for entry in entries]
    places = {write.task_id: write.task_path for write in writes if write.task_path.startswith(IMPORTED)}
    return sorted(
        writes, key=lambda write: (places.get(write.task_id, write.task_path), write.task_id, write.index)
    )


def checkpoints_of(namespace: str) -> str:
    return f"{CHECKPOINTS}{namespace and digest(namespace)}/"


def id_in(key: str) -> str:
    return key.split("/", 2)[2]


def writes_of(namespace: str, checkpoint_id: str) -> str:
    return f"{WRITES}{digest(namespace, checkpoint_id)}/"


def run_tag(run_id: object) -> str:
    return "" if run_id is None else digest(str(run_id))


def exactly(key: str) -> KeyRange:
    return KeyRange(key, before=key + "\x01")
