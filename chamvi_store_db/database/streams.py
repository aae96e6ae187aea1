"""`streams` on PostgreSQL.

A change is two statements in one flight. The first locks the fence's run and then the stream's row, which it
creates if need be. The second therefore sees all that earlier holders did. It decides, writes, and drops a
new row that was not needed after all.
"""

from collections.abc import Sequence
from typing import Any, Final, NamedTuple

from sqlalchemy import (
    CTE,
    BigInteger,
    Select,
    Text,
    and_,
    bindparam,
    cast,
    delete,
    false,
    func,
    literal,
    literal_column,
    select,
    true,
    union_all,
    update,
)
from sqlalchemy.dialects.postgresql import ARRAY, insert

from chamvi_store_db.database.base import DatabaseRepository
from chamvi_store_db.database.execution.statements import read, variants, write
from chamvi_store_db.database.sql import (
    ENTRIES,
    LIMIT,
    NOW,
    RUNS,
    STREAM_RECEIPTS,
    STREAMS,
    Sql,
    among,
    array_of,
    array_param,
    each,
    found,
    param,
    readables,
    row_address,
    unindexed,
    upsert,
)
from chamvi_store_db.records.streams import StreamEntry
from chamvi_store_db.repositories.streams import Streams
from chamvi_store_db.rows.streams import APPENDED, WRITE_DIGITS, Span, StreamChange, StreamOutcome, StreamRow

_STREAM: Final = param(STREAMS.c.id, "stream")
_WRITER: Final = param(RUNS.c.id, "writer_id")
_RECEIPT: Final = param(STREAM_RECEIPTS.c.digest, "receipt")
_LOW: Final = param(ENTRIES.c.key, "low")
_HIGH: Final = param(ENTRIES.c.key, "high")
_THIS_STREAM: Final = STREAMS.c.id == _STREAM
_ITS_ENTRIES: Final = ENTRIES.c.stream_id == _STREAM
_FIELDS: Final = StreamEntry._fields
_MANY: Final = 2


class _Shape(NamedTuple):
    """Each count is 0, 1 or `_MANY`. One row goes as plain values, which cost less to send than arrays."""

    kind: str
    fenced: bool
    once: bool
    replaced: int
    kept: int
    required: int
    deletes: bool


def _given(name: str, count: int, *fields: str) -> Any:
    """The rows that `_bind` has put in the parameters."""
    if count == 1:
        return select(
            *(param(ENTRIES.c[field], f"{name}_{field}").label(field) for field in fields)
        ).subquery(name)
    arrays = (array_param(ENTRIES.c[field], f"{name}_{field}") for field in fields)
    return func.unnest(*arrays).table_valued(*fields).render_derived(name)


def _bind(values: dict[str, object], name: str, rows: Sequence[tuple[Any, ...]], *fields: str) -> int:
    if rows:
        columns = rows[0] if len(rows) == 1 else map(list, zip(*rows, strict=True))
        values.update(zip((f"{name}_{field}" for field in fields), columns, strict=True))
    return min(len(rows), _MANY)


def _claim_holds() -> Select[Any]:
    holds = and_(RUNS.c.status == "running", RUNS.c.claim_owner == param(RUNS.c.claim_owner))
    return select(true()).where(RUNS.c.id == _WRITER, unindexed(holds))


@variants()
def _take_turn(fenced: bool) -> Any:
    """A takeover that commits first fails the fence when the lock is granted. One that comes later waits."""
    row = select(_STREAM, param(STREAMS.c.run_id), NOW, literal(0))
    if fenced:
        row = row.where(found(_claim_holds().with_for_update(read=True)))
    statement = insert(STREAMS).from_select(["id", "run_id", "written_at", "writes"], row)
    return statement.on_conflict_do_update(index_elements=["id"], set_={"writes": 0}, where=false())


def _earlier_receipt() -> Select[Any]:
    receipt = STREAM_RECEIPTS.c
    return select(*receipt[_FIELDS]).where(receipt.run_id == _WRITER, receipt.digest == _RECEIPT)


def _verdict(shape: _Shape) -> CTE:
    conditions: list[Sql] = [found(_claim_holds())] if shape.fenced else []
    if shape.once:
        conditions.append(~found(_earlier_receipt().with_only_columns(true())))
    if shape.required:
        wanted = _given("required", shape.required, "key", "tag")
        tag = select(ENTRIES.c.tag).where(_ITS_ENTRIES, ENTRIES.c.key == wanted.c.key).correlate(wanted)
        differs = tag.scalar_subquery().is_distinct_from(wanted.c.tag)
        conditions.append(~select(true()).select_from(wanted).where(differs).exists())
    existed = select(STREAMS.c.writes > 0).where(_THIS_STREAM).scalar_subquery().is_(true())
    facts = and_(true(), *conditions).label("applied"), existed.label("existed")
    return select(*facts).cte("verdict").prefix_with("MATERIALIZED")


def _stored(shape: _Shape, written: CTE) -> list[CTE]:
    def rows(name: str, count: int) -> Select[Any]:
        given = _given(name, count, *_FIELDS)
        key = given.c.key
        if shape.kind == "append":
            key = (
                literal(APPENDED)
                .concat(func.lpad(cast(written.c.writes, Text), WRITE_DIGITS, "0"))
                .concat(key)
            )
        return select(_STREAM, key, given.c.tag, given.c.data).join_from(written, given, true())

    parts: list[CTE] = []
    if shape.replaced:
        parts.append(upsert(ENTRIES, source=rows("replaced", shape.replaced)).cte("replacing"))
    if shape.kept:
        statement = insert(ENTRIES).from_select(list(ENTRIES.c), rows("kept", shape.kept))
        parts.append(statement.on_conflict_do_nothing().cte("adding"))
    return parts


def _removal(addresses: Select[Any], applied: Sql) -> Any:
    return delete(ENTRIES).where(among(row_address(ENTRIES), array_of(addresses)), applied)


@variants()
def _apply(shape: _Shape) -> Any:
    verdict, entry = _verdict(shape), ENTRIES.alias("entry")
    applied, existed = (select(fact).correlate(None).scalar_subquery() for fact in verdict.c)
    adds = bool(shape.replaced or shape.kept)
    parts: list[CTE] = []
    if shape.kind == "delete":
        unwanted: Sql = applied | ~existed
    else:
        unwanted = ~existed & ~applied if adds else ~existed
        columns = {"writes": STREAMS.c.writes + 1, "written_at": NOW}
        columns |= {"writer_id": _WRITER} if shape.fenced else {}
        touch = update(STREAMS).where(_THIS_STREAM, applied, true() if adds else existed).values(columns)
        written = touch.returning(STREAMS.c.writes).cte("written")
        parts += [written, *_stored(shape, written)]
    parts.append(delete(STREAMS).where(_THIS_STREAM, unwanted).cte("dropped"))

    address = (
        select(row_address(entry).label("address")).select_from(entry).where(entry.c.stream_id == _STREAM)
    )
    if shape.deletes:
        addresses = each(array_param(entry.c.key, "deleted"), lambda key: address.where(entry.c.key == key))
        parts.append(_removal(addresses, applied).cte("removed"))
    result = select(verdict)
    taken: Any = None
    if shape.kind == "pop":
        last = address.order_by(entry.c.key.desc()).limit(1)
        taken = popped = _removal(last, applied).returning(*ENTRIES.c[_FIELDS]).cte("popped")
        if shape.once:
            popped = union_all(select(taken), _earlier_receipt().where(~applied)).subquery("either")
        result = select(verdict, popped).outerjoin_from(verdict, popped, true())
    if shape.once:
        receipt = select(_WRITER, _RECEIPT).select_from(verdict).where(verdict.c.applied)
        names = ["run_id", "digest"]
        if taken is not None:
            receipt, names = receipt.add_columns(taken).outerjoin(taken, true()), [*names, *_FIELDS]
        parts.append(insert(STREAM_RECEIPTS).from_select(names, receipt).cte("noted"))
    if shape.fenced:
        run = select(RUNS.c.status, RUNS.c.claim_owner).where(RUNS.c.id == _WRITER).subquery("run")
        result = result.add_columns(run).outerjoin_from(verdict, run, true())
    return result.add_cte(*parts)


@variants(reads=True)
def _read(several: bool, descending: bool, data: bool) -> Any:
    def entries(low: Sql, high: Sql, limit: Any) -> Select[Any]:
        key = ENTRIES.c.key
        return (
            select(key, ENTRIES.c.data if data else literal_column("''::bytea").label("data"), ENTRIES.c.tag)
            .where(_ITS_ENTRIES, key >= low, key < high)
            .order_by(key.desc() if descending else key)
            .limit(limit)
        )

    if not several:
        return entries(_LOW, _HIGH, LIMIT)
    arrays = (array_param(ENTRIES.c.key, name) for name in ("low", "high"))
    spans = (
        func.unnest(*arrays, bindparam("limit", type_=ARRAY(BigInteger)))
        .table_valued("low", "high", "most", with_ordinality="number")
        .render_derived("span")
    )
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
_LOCK = write(lambda: select(STREAMS.c.id).where(_THIS_STREAM).with_for_update(key_share=True))


class DatabaseStreams(DatabaseRepository, Streams):
    def _change(self, change: StreamChange) -> StreamOutcome:
        writer_id, owner = change.claim or (None, None)
        values: dict[str, object] = {**change._asdict(), "writer_id": writer_id, "claim_owner": owner}
        shape = _Shape(
            change.kind,
            change.claim is not None,
            change.receipt is not None,
            _bind(values, "replaced", change.replaced, *_FIELDS),
            _bind(values, "kept", change.kept, *_FIELDS),
            _bind(values, "required", change.required, "key", "tag"),
            bool(change.deleted),
        )
        _, (row,) = self._executor.run_together((_take_turn(shape.fenced), values), (_apply(shape), values))
        popped = StreamEntry(*row[2:5]) if change.kind == "pop" and row[2] is not None else None
        run = {"status": row[-2], "claim_owner": row[-1]} if shape.fenced and row[-2] else None
        return StreamOutcome(row[0], row[1], popped, run)

    def _read(
        self, stream: str | None, spans: list[Span], descending: bool, data: bool
    ) -> list[list[StreamEntry]]:
        statement = _read(len(spans) > 1, descending, data)
        if len(spans) == 1:
            rows = self._executor.run(statement, {"stream": stream, **spans[0]._asdict()})
            return [list(map(StreamEntry._make, rows))]
        columns = dict(zip(Span._fields, map(list, zip(*spans, strict=True)), strict=True))
        parts: list[list[StreamEntry]] = [[] for _ in spans]
        for number, *entry in self._executor.run(statement, {"stream": stream, **columns}):
            parts[number - 1].append(StreamEntry._make(entry))
        return [sorted(part, reverse=descending) for part in parts]  # the server would sort the data too

    def _list(self, ids: Span) -> list[StreamRow]:
        return self._executor.rows(_LIST, ids._asdict())

    def _lock(self, stream: str | None) -> bool:
        return bool(self._executor.run(_LOCK, {"stream": stream}))
