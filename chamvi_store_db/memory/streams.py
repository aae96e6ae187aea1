"""`streams` in memory."""

from bisect import bisect_left
from itertools import islice

from chamvi_store_db.memory.base import MemoryRepository, locked
from chamvi_store_db.memory.stream_data import StreamData
from chamvi_store_db.records.streams import StreamEntry
from chamvi_store_db.repositories.queue.transitions import owned_by
from chamvi_store_db.repositories.streams import Streams
from chamvi_store_db.rows.guards import passes
from chamvi_store_db.rows.streams import APPENDED, WRITE_DIGITS, Span, StreamChange, StreamOutcome, StreamRow


def _within(keys: list[str], span: Span, descending: bool = False) -> list[str]:
    start, end = bisect_left(keys, span.low), bisect_left(keys, span.high)
    if descending:
        return keys[max(start, end - span.limit) : end][::-1]
    return keys[start : min(end, start + span.limit)]


class MemoryStreams(MemoryRepository, Streams):
    @locked
    def _change(self, change: StreamChange) -> StreamOutcome:
        data, run = self._data, None
        stream = data.streams.get(change.stream)
        existed, receipt = stream is not None, None
        if change.claim:
            row = data.runs.rows.get(change.claim[0])
            run = None if row is None else {"status": row["status"], "claim_owner": row["claim_owner"]}
            if run is None or not passes(run, owned_by(change.claim[1])):
                return StreamOutcome(False, existed, None, run)
            receipt = change.receipt and (change.claim[0], change.receipt)
        if receipt and receipt in data.stream_receipts:
            return StreamOutcome(False, existed, data.stream_receipts[receipt], run)
        for key, tag in change.required:
            entry = stream and stream.entries.get(key)
            if tag != (entry.tag if entry else None):
                return StreamOutcome(False, existed, None, run)
        popped = None
        if change.kind == "delete":
            data.streams.pop(change.stream, None)
        elif stream or change.replaced or change.kept:
            stream = data.streams.setdefault(change.stream, StreamData(change.run_id, change.now))
            popped = self._apply(stream, change)
        if receipt:
            data.stream_receipts[receipt] = popped
        return StreamOutcome(True, existed, popped, run)

    def _apply(self, stream: StreamData, change: StreamChange) -> StreamEntry | None:
        undo = self._data.undo
        stream.writes, stream.written_at = stream.writes + 1, change.now
        if change.claim:
            stream.writer_id = change.claim[0]
        start = f"{APPENDED}{stream.writes:0{WRITE_DIGITS}}" if change.kind == "append" else ""
        kept = (entry._replace(key=start + entry.key) for entry in change.kept)
        for entry in sorted([*change.replaced, *(each for each in kept if each.key not in stream.entries)]):
            stream.put(entry.key, entry, undo)
        popped = stream.entries[stream.keys[-1]] if change.kind == "pop" and stream.keys else None
        for key in [popped.key] if popped else sorted(change.deleted, reverse=True):
            stream.put(key, None, undo)
        return popped

    @locked
    def _read(
        self, stream: str | None, spans: list[Span], descending: bool, data: bool
    ) -> list[list[StreamEntry]]:
        if (stored := self._data.streams.get(stream)) is None:
            return [[] for _ in spans]
        parts = [[stored.entries[key] for key in _within(stored.keys, span, descending)] for span in spans]
        return parts if data else [[entry._replace(data=b"") for entry in part] for part in parts]

    @locked
    def _latest(self, stream: str | None, limit: int) -> list[bytes]:
        if (stored := self._data.streams.get(stream)) is None:
            return []
        return [stored.entries[key].data for key in islice(reversed(stored.keys), limit)]

    @locked
    def _list(self, ids: Span) -> list[StreamRow]:
        streams = self._data.streams
        return [
            {"id": id, "run_id": streams[id].run_id, "written_at": streams[id].written_at}
            for id in _within(sorted(streams), ids)
        ]

    @locked
    def _lock(self, stream: str | None) -> bool:
        return stream in self._data.streams
