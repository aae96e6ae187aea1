"""`store.streams`."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any

from chamvi_store_db import limits
from chamvi_store_db.errors import invalid
from chamvi_store_db.limits import Id
from chamvi_store_db.records.runs import Order, Run
from chamvi_store_db.records.streams import KeyRange, Stream, StreamEntry
from chamvi_store_db.repositories.base import Repository
from chamvi_store_db.repositories.queue.transitions import claim_of, owned_by
from chamvi_store_db.rows import streams as rows
from chamvi_store_db.rows.guards import passes, refusal
from chamvi_store_db.rows.streams import Span, StreamChange, StreamOutcome, StreamRow


def _lookup(stream: object) -> str | None:
    return limits.lookup(stream, "stream", limits.STREAM)


class Streams(Repository):
    """Named sets of entries in the order of their keys, for what outlives a run and is not JSON.

    Each change is all or nothing, and changes to one stream take turns. These options mean the same in all:

    - `fence` is a run that `queue.claim_next` gave. If that claim no longer holds, the call raises
      `InvalidRunStateError` and changes nothing.
    - `once` needs `fence`, and is a name of any length for this change. When the same run, under any claim,
      gives that name for that stream again, nothing changes. That lasts for as long as the run is stored,
      even if the entries or the stream have been deleted since.
    - `run_id` counts when the call creates the stream, which is then deleted with that run.
    """

    def write(
        self,
        stream: Id,
        entries: Iterable[StreamEntry] = (),
        *,
        if_absent: Iterable[StreamEntry] = (),
        delete: Iterable[str] = (),
        requires: Mapping[str, str | None] | None = None,
        fence: Run | None = None,
        once: Id | None = None,
        run_id: Id | None = None,
    ) -> bool:
        """Stores `entries` over any with their keys, adds `if_absent` where none is, and deletes keys.

        `requires` gives the tag that each of some keys must have, or `None` for a key that must not exist.
        The result is `False`, with nothing changed, if one of them differs or `once` was used before.
        """
        replaced, kept = (
            rows.checked_entries(entries, "entries"),
            rows.checked_entries(if_absent, "if_absent"),
        )
        size = rows.checked_size(replaced + kept, "entries")
        deleted = limits.lookups(delete, "delete", limits.NAME)
        keys = deleted + [entry.key for entry in replaced + kept]
        if len(set(keys)) < len(keys):
            raise invalid("entries", "must not repeat a key, nor share one with if_absent or delete")
        required = [
            (limits.identifier(key, "a key of requires", limits.NAME), limits.optional_text(tag, "requires"))
            for key, tag in limits.mapping({} if requires is None else requires, "requires").items()
        ]
        parts = {"replaced": replaced, "kept": kept, "deleted": deleted, "required": required}
        return self._changed("write", stream, fence, once, run_id, size=size, **parts).applied

    def append(
        self,
        stream: Id,
        items: Iterable[bytes],
        *,
        tag: str = "",
        fence: Run | None = None,
        once: Id | None = None,
        run_id: Id | None = None,
    ) -> bool:
        """Stores the items side by side, under keys that follow those of every earlier append.

        `False`, with nothing stored, if `once` was used before.
        """
        entries = rows.appended_entries(items, tag)
        size = rows.checked_size(entries, "items")
        return self._changed("append", stream, fence, once, run_id, kept=entries, size=size).applied

    def pop(self, stream: Id, *, fence: Run | None = None, once: Id | None = None) -> StreamEntry | None:
        """Removes the entry with the last key, and gives it. A repeat of `once` gives the same again."""
        return self._changed("pop", stream, fence, once).popped

    def delete(self, stream: Id, *, fence: Run | None = None, once: Id | None = None) -> bool:
        """Deletes the stream with all its entries. `False` if it is unknown, or `once` was used before."""
        outcome = self._changed("delete", stream, fence, once)
        return outcome.applied and outcome.existed

    def find(
        self,
        stream: Id,
        *,
        prefix: str = "",
        after: str | None = None,
        before: str | None = None,
        limit: int | None = None,
        order: Order = "asc",
        data: bool = True,
    ) -> list[StreamEntry]:
        """The entries by key, between two keys that are not included. An unknown stream has none.

        `order="desc", limit=n` gives the latest n, newest first. With `data=False`, each `data` is empty.
        """
        return self.find_ranges(stream, [KeyRange(prefix, after, before, limit)], order=order, data=data)[0]

    def find_ranges(
        self, stream: Id, ranges: Iterable[KeyRange], *, order: Order = "asc", data: bool = True
    ) -> list[list[StreamEntry]]:
        """What `find` gives for each range, all as of one moment."""
        spans = [rows.span(keys) for keys in limits.several(ranges, "ranges")]
        descending = limits.choice(order, "order", ("asc", "desc")) == "desc"
        return self._read(_lookup(stream), spans, descending, bool(data)) if spans else []

    def find_items(self, stream: Id, *, limit: int | None = None) -> list[bytes]:
        """Only the data of the entries, by key, as `append` took it. With a limit, that of the last ones."""
        return self._latest(_lookup(stream), limits.page_size(limit))[::-1]

    def find_streams(
        self, *, prefix: str = "", after: str | None = None, limit: int | None = None
    ) -> list[Stream]:
        """The streams by id. For the next page, give the last id as `after`."""
        return [rows.to_stream(row) for row in self._list(rows.span(KeyRange(prefix, after, None, limit)))]

    def lock(self, stream: Id) -> bool:
        """In a transaction, holds off every other change to the stream until the end. `False` if unknown."""
        return self._lock(_lookup(stream))

    def _changed(
        self,
        kind: Any,
        stream: Id,
        fence: Run | None,
        once: Id | None,
        run_id: Id | None = None,
        **parts: Any,
    ) -> StreamOutcome:
        id = limits.identifier(stream, "stream", limits.STREAM)
        claim = None if fence is None else claim_of(fence)
        if once is not None and claim is None:
            raise invalid("once", "needs fence, the run that makes the change")
        receipt = None if once is None else rows.receipt(id, once)
        owner = limits.optional_identifier(run_id, "run_id", limits.ID)
        outcome = self._change(StreamChange(kind, id, self._now(), claim, receipt, owner, **parts))
        if claim and not (outcome.run and passes(outcome.run, owned_by(claim[1]))):
            raise refusal(claim[0], owned_by(claim[1]), outcome.run)
        return outcome

    @abstractmethod
    def _change(self, change: StreamChange) -> StreamOutcome:
        """Applies it if the fence holds, its receipt is new and its requirements are met.

        Only a change that brings entries creates the stream.
        """

    @abstractmethod
    def _read(
        self, stream: str | None, spans: list[Span], descending: bool, data: bool
    ) -> list[list[StreamEntry]]: ...

    @abstractmethod
    def _latest(self, stream: str | None, limit: int) -> list[bytes]:
        """The last one first."""

    @abstractmethod
    def _list(self, ids: Span) -> list[StreamRow]: ...

    @abstractmethod
    def _lock(self, stream: str | None) -> bool: ...
