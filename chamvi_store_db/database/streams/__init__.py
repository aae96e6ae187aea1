"""`streams` on PostgreSQL."""

from typing import Any, Final

from sqlalchemy import BigInteger, Text, literal_column, select, true

from chamvi_store_db.database.base import DatabaseRepository
from chamvi_store_db.database.execution.statements import read, variants, write
from chamvi_store_db.database.sql import ENTRIES, LIMIT, STREAMS, param, readables
from chamvi_store_db.database.streams.changes import ENTRY, REQUIREMENT, STREAM, Shape, Way, apply, take_turn
from chamvi_store_db.database.streams.rows import bind, given
from chamvi_store_db.records.streams import StreamEntry
from chamvi_store_db.repositories.streams import Streams
from chamvi_store_db.rows.streams import Span, StreamChange, StreamOutcome, StreamRow

_LOW: Final = param(ENTRIES.c.key, "low")
_HIGH: Final = param(ENTRIES.c.key, "high")
_SPAN: Final = {"number": BigInteger, "low": Text, "high": Text, "most": BigInteger}


@variants(reads=True)
def _read(count: int, descending: bool, data: bool) -> Any:
    def entries(low: Any, high: Any, limit: Any) -> Any:
        key = ENTRIES.c.key
        return (
            select(key, ENTRIES.c.data if data else literal_column("''::bytea").label("data"), ENTRIES.c.tag)
            .where(ENTRIES.c.stream_id == STREAM, key >= low, key < high)
            .order_by(key.desc() if descending else key)
            .limit(limit)
        )

    if count == 1:
        return entries(_LOW, _HIGH, LIMIT)
    spans = given("span", _SPAN, count)
    part = entries(spans.c.low, spans.c.high, spans.c.most).lateral("part")
    return select(spans.c.number, part).join_from(spans, part, true())


_LIST = read(
    lambda: (
        select(*readables(STREAMS, "writes", "writer_id"))
        .where(STREAMS.c.id >= _LOW, STREAMS.c.id < _HIGH)
        .order_by(STREAMS.c.id)
        .limit(LIMIT)
    )
)
_LOCK = write(lambda: select(STREAMS.c.id).where(STREAMS.c.id == STREAM).with_for_update(key_share=True))


def _way(change: StreamChange) -> Way:
    if change.receipt is not None:
        return "locked"
    if any(tag is not None for _, tag in change.required):  # so the stream has a row to count on
        return "hopeful"
    return (
        "blind" if (change.replaced or change.kept) and not (change.required or change.deleted) else "locked"
    )


class DatabaseStreams(DatabaseRepository, Streams):
    def _change(self, change: StreamChange) -> StreamOutcome:
        writer_id, owner = change.claim or (None, None)
        values: dict[str, object] = {**change._asdict(), "writer_id": writer_id, "claim_owner": owner}
        shape = Shape(
            change.kind,
            change.claim is not None,
            change.receipt is not None,
            bind(values, "replaced", ENTRY, change.replaced),
            bind(values, "kept", ENTRY, change.kept),
            bind(values, "required", REQUIREMENT, change.required),
            bool(change.deleted),
        )
        way = _way(change)
        row = None if way == "locked" else self._executor.run(apply(shape, way), values)[0]
        if row is None or (row[0] and not row[2]):
            calls = (take_turn(shape.fenced), values), (apply(shape, "locked"), values)
            row = self._executor.run_together(*calls)[1][0]
        popped = StreamEntry(*row[3:6]) if change.kind == "pop" and row[3] is not None else None
        run = {"status": row[-2], "claim_owner": row[-1]} if shape.fenced and row[-2] else None
        return StreamOutcome(row[0], row[1] > 0, popped, run)

    def _read(
        self, stream: str | None, spans: list[Span], descending: bool, data: bool
    ) -> list[list[StreamEntry]]:
        if len(spans) == 1:
            rows = self._executor.run(_read(1, descending, data), {"stream": stream, **spans[0]._asdict()})
            return [list(map(StreamEntry._make, rows))]
        values: dict[str, object] = {"stream": stream}
        count = bind(values, "span", _SPAN, [(number, *span) for number, span in enumerate(spans)])
        parts: list[list[StreamEntry]] = [[] for _ in spans]
        for number, *entry in self._executor.run(_read(count, descending, data), values):
            parts[number].append(StreamEntry._make(entry))
        return [sorted(part, reverse=descending) for part in parts]  # the server would sort the data too

    def _list(self, ids: Span) -> list[StreamRow]:
        return self._executor.rows(_LIST, ids._asdict())

    def _lock(self, stream: str | None) -> bool:
        return bool(self._executor.run(_LOCK, {"stream": stream}))
