"""Reads of many checkpoints of a thread, a page at a time."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Final

from langgraph.checkpoint.base import CheckpointTuple, DeltaChannelHistory

from chamvi_store_db.integrations.langgraph import layout
from chamvi_store_db.integrations.langgraph.layout import Saved
from chamvi_store_db.integrations.langgraph.thread import Thread, is_whole
from chamvi_store_db.records.streams import KeyRange

PAGE: Final = 50


def pages(
    thread: Thread, namespace: str | None, id: str | None = None, before: str | None = None, first: int = PAGE
) -> Iterator[list[Saved]]:
    """The checkpoints of that namespace, or of all, the newest first."""
    prefix = layout.CHECKPOINTS if namespace is None else layout.checkpoints_of(namespace)
    if namespace is not None and not id:
        cursor, size = before and prefix + before, first
        while page := thread.read(KeyRange(prefix, before=cursor, limit=size), order="desc")[0]:
            yield list(map(layout.to_saved, page))
            if len(page) < size:
                break
            cursor, size = page[-1].key, PAGE
        return
    (entries,) = thread.read(
        KeyRange(prefix) if namespace is None else layout.exactly(f"{prefix}{id}"), data=False
    )
    ids = sorted(((layout.id_in(entry.key), entry.key) for entry in entries), reverse=True)
    keys = [key for each, key in ids if (not id or each == id) and (not before or each < before)]
    for start in range(0, len(keys), PAGE):
        found = thread.read(*map(layout.exactly, keys[start : start + PAGE]))
        yield [layout.to_saved(entry) for part in found for entry in part]


def listed(
    thread: Thread, found: Iterator[list[Saved]], filter: Mapping[str, Any], limit: int | None
) -> Iterator[CheckpointTuple]:
    """Each is built only when it is asked for, since a page shares the entries of its lists."""

    def is_wanted(saved: Saved) -> bool:
        metadata = thread.serde.loads_typed(saved.metadata) if filter else {}
        return all(metadata.get(key) == value for key, value in filter.items())

    for page in found:
        wanted = [saved for saved in page if is_wanted(saved)]
        while wanted:
            part, wanted = wanted[:limit], wanted[limit:] if limit else []
            writes, chains = thread.parts(part, (link for saved in part for link in saved.links))
            for saved, pending in zip(part, writes, strict=True):
                if is_whole(saved.links, chains):
                    yield thread.build(saved, pending, chains)
                elif again := thread.get(saved.namespace, saved.id):
                    yield again


def _ancestors(thread: Thread, namespace: str, id: str | None) -> Iterator[Saved]:
    """A parent is nearly always among the checkpoints just before its child."""
    start, prefix = thread.find(namespace, id), layout.checkpoints_of(namespace)
    near: dict[str, Saved] = {}
    parent_id = start and start.parent_id
    while parent_id:
        if parent_id not in near:
            (page,) = thread.read(
                KeyRange(prefix, before=f"{prefix}{parent_id}\x01", limit=PAGE * 4), order="desc"
            )
            near = {saved.id: saved for saved in map(layout.to_saved, page)}
        if (parent := near.get(parent_id)) is None:
            return
        yield parent
        parent_id = parent.parent_id


def delta_history(
    thread: Thread, namespace: str, id: str | None, channels: Sequence[str]
) -> dict[str, DeltaChannelHistory]:
    """For each channel, its value in the nearest ancestor that has one, and the writes since."""
    path: list[Saved] = []
    seeds: dict[str, int] = {}
    for saved in _ancestors(thread, namespace, id) if channels else ():
        seeds = {channel: len(path) for channel in channels if channel in saved.values} | seeds
        path.append(saved)
        if seeds.keys() >= set(channels):
            break
    values = {channel: path[depth].values[channel] for channel, depth in seeds.items()}
    links = [value.link for value in values.values() if value.link]
    writes, chains = thread.parts(path, links)
    # A prune between the reads would leave writes out in silence.
    if path and not (is_whole(links, chains) and thread.find(namespace, path[-1].id)):
        raise thread.damaged(path[-1])
    result: dict[str, DeltaChannelHistory] = {}
    for channel in channels:
        since = reversed(writes[: seeds.get(channel, len(path)) + 1])
        result[channel] = {
            "writes": thread.pending(w for part in since for w in part if w.channel == channel)
        }
        if channel in values:
            result[channel]["seed"] = thread.value(values[channel], chains)
    return result
