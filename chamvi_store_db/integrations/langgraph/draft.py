"""A checkpoint on its way into a stream."""

import secrets
from collections.abc import Iterable
from typing import Any, Final

from langgraph.checkpoint.base import WRITES_IDX_MAP, ChannelVersions, Checkpoint
from langgraph.checkpoint.serde.base import SerializerProtocol

from chamvi_store_db.integrations.langgraph import layout
from chamvi_store_db.integrations.langgraph.items import Items
from chamvi_store_db.integrations.langgraph.layout import Link, Saved, Value, Write
from chamvi_store_db.integrations.langgraph.recent import Head
from chamvi_store_db.records.streams import StreamEntry
from chamvi_store_db.worker.results import digest

_SMALL: Final = 200
"""A value of more bytes is stored once, and not in each checkpoint that has it."""


class Draft:
    """The arguments of one `streams.write`."""

    def __init__(self, serde: SerializerProtocol) -> None:
        self._serde = serde
        self.entries: dict[str, StreamEntry] = {}
        self.if_absent: dict[str, StreamEntry] = {}
        self.requires: dict[str, str | None] = {}
        self.delete: list[str] = []
        self.lists: dict[str, Items] = {}
        """What is worth remembering once this is stored."""

    @property
    def size(self) -> int:
        return sum(len(entry.data) for part in (self.entries, self.if_absent) for entry in part.values())

    def after(self, earlier: "Iterable[Draft]") -> "Draft":
        """One draft with the effect of those, which hold only entries, and then of this."""
        whole = Draft(self._serde)
        whole.requires, whole.delete = self.requires, self.delete
        for draft in (*earlier, self):
            whole.entries |= draft.entries
            whole.if_absent = draft.if_absent | whole.if_absent
        return whole

    def add(self, entry: StreamEntry) -> None:
        self.entries[entry.key] = entry

    def add_writes(
        self, prefix: str, writes: Iterable[tuple[str, Any]], task_id: str, task_path: str
    ) -> None:
        prefix += digest(task_id)
        for place, (channel, value) in enumerate(writes):
            index = WRITES_IDX_MAP.get(channel, place)
            write = Write(task_path, task_id, index, channel, self._serde.dumps_typed(value))
            entry = StreamEntry(f"{prefix}/{index}", layout.encode(write))
            if index < 0:
                self.add(entry)
            else:
                self.if_absent[entry.key] = entry

    def add_values(
        self, checkpoint: Checkpoint, changed: ChannelVersions, parent: Saved | None, heads: list[Head]
    ) -> dict[str, Value]:
        """A channel that has not changed keeps the parent's value."""
        given, values = checkpoint["channel_values"], {}
        for channel, version in checkpoint["channel_versions"].items():
            old = parent.values.get(channel) if parent and channel not in changed else None
            if old and old.version == version:
                values[channel] = old
                if link := old.link:
                    self.requires[link.last_key] = link.tag
                    self.lists.update((channel, each) for each in _held(heads, channel) if each.link == link)
            elif channel in given and type(items := given[channel]) is list and items:
                values[channel] = Value(
                    version, link=self._list(channel, items.copy(), _held(heads, channel))
                )
            elif channel in given:
                kind, data = small = self._serde.dumps_typed(given[channel])
                is_small = len(data) <= _SMALL
                values[channel] = (
                    Value(version, small)
                    if is_small
                    else Value(version, link=self._link(None, kind, data, False))
                )
        return values

    def _list(self, channel: str, items: list[Any], held: list[Items]) -> Link:
        """Stores only what follows a list that is stored, if no item of that has been touched since."""
        known = next((each for each in held if each.starts(items, each.count)), None) or Items()
        if link := known.link:
            self.requires[link.last_key] = link.tag
        is_tracked = True
        if link is None or known.count < len(items):
            # A node may be editing the items, so what is serialised is the copy of what was remembered.
            tracker, added = known.add(items[known.count :])
            kind, data = self._serde.dumps_typed(added)
            known.link = link = self._link(link, kind, data, True)
            known.count, known.size, is_tracked = len(items), known.size + len(data), tracker is not None
        if is_tracked:
            self.lists[channel] = known
        return link

    def _link(self, base: Link | None, kind: str, data: bytes, is_list: bool) -> Link:
        word = secrets.token_hex(8)
        chain, length = (base.chain, base.length) if base else (word, 0)
        link = Link(chain, length + 1, f"{word} {kind}", is_list)
        if base:
            self.requires[link.last_key] = None  # or a fork has extended it
        self.if_absent[link.last_key] = StreamEntry(link.last_key, data, link.tag)
        return link


def _held(heads: list[Head], channel: str) -> list[Items]:
    return [head.lists[channel] for head in heads if channel in head.lists]
