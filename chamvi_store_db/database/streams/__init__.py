"""`streams` on PostgreSQL."""

from functools import partial
from typing import Any, Final

from sqlalchemy import BigInteger, Text, literal_column, select, true

from chamvi_store_db.database.base import DatabaseRepository
from chamvi_store_db.database.execution.batches import Call
from chamvi_store_db.database.execution.commands import ONE_WRITE
from chamvi_store_db.database.execution.statements import read, variants, write
from chamvi_store_db.database.sql import ENTRIES, LIMIT, STREAMS, param, readables
from chamvi_store_db.database.streams.changes import PARTS, STREAM, Shape, Way, apply, apply_each, take_turn
from chamvi_store_db.database.streams.rows import Form, Params, Rows
from chamvi_store_db.records.streams import StreamEntry
from chamvi_store_db.repositories.streams import Streams
from chamvi_store_db.rows.streams import Span, StreamChange, StreamOutcome, StreamRow

_LOW: Final = param(ENTRIES.c.key, "low")
_HIGH: Final = param(ENTRIES.c.key, "high")
_SPAN: Final = Rows("span", number=BigInteger, low=Text, high=Text, most=BigInteger)
_NO_ROWS: Final = {name: value for part in PARTS for name, value in part.bind((), "json").items()}
_to_entry: Final = partial(tuple.__new__, StreamEntry)
"""`StreamEntry._make`, at a third of its cost."""


@variants(reads=True)
def _read(several: bool, descending: bool, data: bool) -> Any:
    def entries(low: Any, high: Any, limit: Any) -> Any:
        key = ENTRIES.c.key
        return (
            select(key, ENTRIES.c.data if data else literal_column("''::bytea").label("data"), ENTRIES.c.tag)
            .where(ENTRIES.c.stream_id == STREAM, key >= low, key < high)
            .order_by(key.desc() if descending else key)
            .limit(limit)
        )

    if not several:
        return entries(_LOW, _HIGH, LIMIT)
    spans = _SPAN.table("json")
    part = entries(spans.c.low, spans.c.high, spans.c.most).lateral("part")
    return select(part, spans.c.number).join_from(spans, part, true())


_LATEST = read(
    lambda: (
        select(ENTRIES.c.data)
        .where(ENTRIES.c.stream_id == STREAM)
        .order_by(ENTRIES.c.key.desc())
        .limit(LIMIT)
    )
)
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
    for _, tag in change.required:
        if tag is not None:  # so the stream has a row to count on
            return "hopeful"
    return (
        "blind" if (change.replaced or change.kept) and not (change.required or change.deleted) else "locked"
    )


class DatabaseStreams(DatabaseRepository, Streams):
    def _change(self, change: StreamChange) -> StreamOutcome:
        writer_id, owner = change.claim or (None, None)
        values = _NO_ROWS | {
            "stream": change.stream,
            "now": change.now,
            "run_id": change.run_id,
            "receipt": change.receipt,
            "writer_id": writer_id,
            "claim_owner": owner,
        }
        form: Form = "json" if change.size <= ONE_WRITE else "arrays"
        given = change.replaced, change.kept, change.required, list(zip(change.deleted))
        parts = []
        for part, rows in zip(PARTS, given, strict=True):
            if rows:
                values |= part.bind(rows, form)
                parts.append(part)
        alone = partial(self._change_alone, change, form, parts, values)
        if form == "arrays" or change.receipt or not (change.replaced or change.kept):
            return alone()
        batch = apply_each(change.kind, change.claim is not None)
        outcome = self._executor.run_grouped(batch, Call(values, (change.stream,)), alone)
        return (
            outcome
            if isinstance(outcome, StreamOutcome)
            else StreamOutcome(True, run={"status": "running", "claim_owner": owner})
        )

    def _change_alone(
        self, change: StreamChange, form: Form, parts: list[Rows], values: Params
    ) -> StreamOutcome:
        shape = Shape(change.kind, change.claim is not None, change.receipt is not None, form, tuple(parts))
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
            ((low, high, limit),) = spans
            bounds = {"stream": stream, "low": low, "high": high, "limit": limit}
            return [list(map(_to_entry, self._executor.run(_read(False, descending, data), bounds)))]
        values = _SPAN.bind([(number, *span) for number, span in enumerate(spans)], "json")
        parts: list[list[StreamEntry]] = [[] for _ in spans]
        for row in self._executor.run(_read(True, descending, data), values | {"stream": stream}):
            parts[row[3]].append(_to_entry(row[:3]))
        return [sorted(part, reverse=descending) for part in parts]  # the server would sort the data too

    def _latest(self, stream: str | None, limit: int) -> list[bytes]:
        return [data for (data,) in self._executor.run(_LATEST, {"stream": stream, "limit": limit})]

    def _list(self, ids: Span) -> list[StreamRow]:
        return self._executor.rows(_LIST, ids._asdict())

    def _lock(self, stream: str | None) -> bool:
        return bool(self._executor.run(_LOCK, {"stream": stream}))
