"""Pruning and copying. A thread is locked meanwhile, so a write comes wholly before or after."""

import secrets
from collections.abc import Callable, Collection, Iterable
from itertools import groupby
from typing import Any, Final

import msgspec
from langgraph.checkpoint.base import ChannelVersions, CheckpointTuple
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from chamvi_store_db.errors import invalid
from chamvi_store_db.integrations.langgraph import history, layout
from chamvi_store_db.integrations.langgraph.layout import Saved
from chamvi_store_db.integrations.langgraph.thread import DELTAS, Thread
from chamvi_store_db.records.streams import KeyRange, StreamEntry
from chamvi_store_db.worker.results import digest

_BATCH_BYTES: Final = 8 * 2**20


def keep_latest(thread: Thread) -> None:
    def latest(checkpoints: list[Saved]) -> Iterable[Saved]:
        return {saved.namespace: saved for saved in reversed(checkpoints)}.values()

    _keep(thread, latest)


def delete_runs(thread: Thread, run_ids: Collection[object]) -> None:
    tags = set(map(layout.run_tag, run_ids)) - {""}
    (entries,) = thread.read(KeyRange(layout.CHECKPOINTS), data=False)
    if keys := {entry.key for entry in entries if entry.tag in tags}:
        _keep(thread, lambda checkpoints: (saved for saved in checkpoints if saved.key not in keys))


def _keep(thread: Thread, choose: Callable[[list[Saved]], Iterable[Saved]]) -> None:
    """Deletes the other checkpoints with their writes, and the end of each chain that none still needs."""
    with thread.store.transaction() as view:
        thread = thread.on(view)
        if not view.streams.lock(thread.stream):
            return
        checkpoints = [saved for page in history.pages(thread, None) for saved in page]
        kept = _with_ancestors(thread, choose(checkpoints), checkpoints)
        gone = [saved for saved in checkpoints if saved.key not in kept]
        links = sorted(
            (link for saved in kept.values() for link in saved.links), key=lambda link: link.length
        )
        ends = {link.chain: link.last_key for link in links}
        chains, *writes = thread.read(KeyRange(layout.CHAINS), *(saved.writes for saved in gone), data=False)
        keys = [entry.key for entry in chains if entry.key > ends.get(entry.key.split("/")[1], "")]
        keys += [saved.key for saved in gone] + [entry.key for part in writes for entry in part]
        if keys:
            thread.change(view.streams.write, delete=keys)
    thread.recent.forget(thread.id)


def _with_ancestors(thread: Thread, chosen: Iterable[Saved], checkpoints: list[Saved]) -> dict[str, Saved]:
    """A `DeltaChannel` is rebuilt from the writes of each ancestor, back to one that has its value."""
    by_id = {(saved.namespace, saved.id): saved for saved in checkpoints}
    kept: dict[str, Saved] = {}
    walked: set[tuple[str, str]] = set()
    for start in chosen:
        kept[start.key] = start
        deltas = thread.serde.loads_typed(start.metadata).get(DELTAS) or {}
        for channel in (
            deltas and deltas.keys() & thread.serde.loads_typed(start.checkpoint)["channel_versions"]
        ):
            saved = start
            while channel not in saved.values and (saved.key, channel) not in walked:
                walked.add((saved.key, channel))
                saved = by_id.get((saved.namespace, saved.parent_id or ""), saved)
                kept[saved.key] = saved
    return kept


def copy(source: Thread, target: Thread) -> None:
    """The chains get new names, since the target may have its own versions of them from an earlier copy."""
    salt = secrets.token_hex(8)

    def moved(entry: StreamEntry) -> StreamEntry:
        if entry.key.startswith(layout.CHAINS):
            _, chain, number = entry.key.split("/")
            return entry._replace(key=f"{layout.CHAINS}{digest(salt, chain)}/{number}")
        if entry.key.startswith(layout.WRITES):
            return entry
        saved, replace = layout.to_saved(entry), msgspec.structs.replace
        for channel, value in saved.values.items():
            if link := value.link:
                saved.values[channel] = replace(value, link=replace(link, chain=digest(salt, link.chain)))
        return entry._replace(data=layout.encode(saved))

    with source.store.transaction() as view:
        source, target = source.on(view), target.on(view)
        if source.id == target.id or not view.streams.lock(source.stream):
            return
        for prefix in (layout.CHECKPOINTS, layout.CHAINS, layout.WRITES):
            after = None
            while page := source.read(KeyRange(prefix, after, limit=history.PAGE))[0]:
                is_large = sum(len(entry.data) for entry in page) > _BATCH_BYTES
                for batch in [[entry] for entry in page] if is_large else [page]:
                    target.change(view.streams.write, list(map(moved, batch)))
                after = page[-1].key
    target.recent.forget(target.id)


def bring(
    thread: Thread, places: Iterable[tuple[str, str]], load: Callable[..., CheckpointTuple | None]
) -> int:
    """Stores those checkpoints of another saver that the thread lacks, each with its writes, oldest first."""
    (entries,) = thread.read(KeyRange(layout.CHECKPOINTS), data=False)
    stored, count = {entry.key for entry in entries}, 0
    for namespace, group in groupby(sorted(places, reverse=True), lambda place: place[0]):  # the root last
        lists = _Lists()
        versions: dict[str | None, ChannelVersions] = {}
        for id in sorted(id for _, id in group if layout.checkpoints_of(namespace) + id not in stored):
            if (theirs := load(thread.config(namespace, id))) is None:
                continue
            checkpoint = theirs.checkpoint.copy()
            checkpoint["channel_values"] = lists.shared(checkpoint["channel_values"])
            checkpoint["channel_versions"] = ours = _spelled(checkpoint["channel_versions"])
            checkpoint["versions_seen"] = {
                node: _spelled(seen) for node, seen in checkpoint["versions_seen"].items()
            }
            parent_id = (
                theirs.parent_config["configurable"]["checkpoint_id"] if theirs.parent_config else None
            )
            tasks: dict[str, list[tuple[str, Any]]] = {}
            for task_id, channel, value in theirs.pending_writes or ():
                tasks.setdefault(task_id, []).append((channel, value))
            pending = [(f"{layout.IMPORTED}{place:09}", *task) for place, task in enumerate(tasks.items())]
            before = versions.get(parent_id, {})
            changed = {
                channel: version for channel, version in ours.items() if before.get(channel) != version
            }
            thread.put(namespace, parent_id, checkpoint, theirs.metadata, changed, pending)
            versions, count = {id: ours}, count + 1
    return count


def _spelled(versions: ChannelVersions) -> ChannelVersions:
    """LangGraph compares these with the saver's own, which are texts."""
    return {
        channel: each if isinstance(each, str) else f"{int(each):032}.0" for channel, each in versions.items()
    }


class _Lists:
    """Puts the objects of the last checkpoint in the place of equal ones, so that they are stored once."""

    def __init__(self) -> None:
        self._dump = JsonPlusSerializer(pickle_fallback=True).dumps_typed  # only to compare
        self._last: dict[str, tuple[list[Any], list[layout.Typed]]] = {}

    def shared(self, values: dict[str, Any]) -> dict[str, Any]:
        values = dict(values)
        for channel, items in values.items():
            if type(items).__name__ == "_TranscriptRef":
                raise invalid(
                    "source", "has a thread with a TranscriptChannel, which this saver cannot store"
                )
            if type(items) is list:
                forms = list(map(self._dump, items))
                old, old_forms = self._last.get(channel, ([], []))
                if forms[: len(old)] == old_forms:
                    items = values[channel] = old + items[len(old) :]
                self._last[channel] = items, forms
        return values
