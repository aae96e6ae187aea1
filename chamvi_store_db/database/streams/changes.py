"""The statements that change a stream. Each locks the fence's run, and then the stream's row.

A statement that waited for that row does not see what the holder did, so there are three ways:

- `blind` adds entries with no condition, so it needs to see nothing.
- `hopeful` writes only if the row's count of writes is still the one that it saw. Otherwise `locked` follows.
- `locked` comes after `take_turn`, in one flight. That creates the row if need be, and this drops it again
  if it was not needed after all.

A batch is hopeful too, but passes over a row that is locked.
"""

from typing import Any, Final, Literal, NamedTuple

from sqlalchemy import (
    CTE,
    Delete,
    FromClause,
    Select,
    Text,
    and_,
    cast,
    delete,
    false,
    func,
    literal,
    null,
    select,
    true,
    union_all,
    update,
)
from sqlalchemy.dialects.postgresql import insert

from chamvi_store_db.database.calls import numbered
from chamvi_store_db.database.execution.statements import variants
from chamvi_store_db.database.sql import (
    ENTRIES,
    NOW,
    RUNS,
    STREAM_RECEIPTS,
    STREAMS,
    Sql,
    found,
    looked_up,
    param,
    unindexed,
    upsert,
)
from chamvi_store_db.database.streams.rows import Entries, Form, Rows
from chamvi_store_db.records.streams import StreamEntry
from chamvi_store_db.rows.streams import APPENDED, WRITE_DIGITS

Way = Literal["blind", "hopeful", "locked"]

REPLACED: Final = Entries("replaced")
KEPT: Final = Entries("kept")
REQUIRED: Final = Rows("required", key=Text, tag=Text)
DELETED: Final = Rows("deleted", key=Text)
PARTS: Final = REPLACED, KEPT, REQUIRED, DELETED
_FIELDS: Final = StreamEntry._fields
STREAM: Final = param(STREAMS.c.id, "stream")
_WRITER: Final = param(RUNS.c.id, "writer_id")
_RECEIPT: Final = param(STREAM_RECEIPTS.c.digest, "receipt")
_THIS_STREAM: Final = STREAMS.c.id == STREAM
_ENTRY: Final = ENTRIES.alias("entry")
_PLACES: Final = select(_ENTRY.c.stream_id, _ENTRY.c.key).where(_ENTRY.c.stream_id == STREAM)
_WRITES: Final = select(STREAMS.c.writes).where(_THIS_STREAM).correlate(None)


class Shape(NamedTuple):
    kind: str
    fenced: bool
    once: bool
    form: Form
    parts: tuple[Rows, ...]


def _run(skip_locked: bool = False) -> Select[Any]:
    """A takeover that commits first is seen when the lock is granted. One that comes later waits."""
    run = select(RUNS.c.status, RUNS.c.claim_owner).where(RUNS.c.id == _WRITER)
    return run.with_for_update(read=True, skip_locked=skip_locked)


def _claim_holds(run: FromClause) -> Sql:
    holds = unindexed(run.c.status == "running"), run.c.claim_owner == param(RUNS.c.claim_owner)
    return select(true()).select_from(run).where(*holds).correlate(None).exists()


def _is_met(shape: Shape) -> list[Sql]:
    if REQUIRED not in shape.parts:
        return []
    wanted = REQUIRED.table(shape.form)
    tag = select(ENTRIES.c.tag).where(ENTRIES.c.stream_id == STREAM, ENTRIES.c.key == wanted.c.key)
    differs = tag.correlate(wanted).scalar_subquery().is_distinct_from(wanted.c.tag)
    return [~found(select(true()).select_from(wanted).where(differs))]


def _new_stream(fenced: bool, writes: Sql) -> Any:
    return select(STREAM, param(STREAMS.c.run_id), _WRITER if fenced else null(), NOW, writes)


def _upsert(fenced: bool, rows: Select[Any], *, if_unchanged: bool = False) -> Any:
    """Creates each stream, or counts a write of it."""
    statement = insert(STREAMS).from_select(list(STREAMS.c), rows)
    new, writes = statement.excluded, STREAMS.c.writes + 1
    columns = {"writes": writes, "written_at": new.written_at} | (
        {"writer_id": new.writer_id} if fenced else {}
    )
    return statement.on_conflict_do_update(
        index_elements=["id"], set_=columns, where=writes == new.writes if if_unchanged else None
    )


@variants()
def take_turn(fenced: bool) -> Any:
    row = _new_stream(fenced, literal(0)).where(*([_claim_holds(_run().cte("run"))] if fenced else []))
    statement = insert(STREAMS).from_select(list(STREAMS.c), row)
    return statement.on_conflict_do_update(index_elements=["id"], set_={"writes": 0}, where=false())


def _earlier_receipt() -> Select[Any]:
    receipt = STREAM_RECEIPTS.c
    return select(*receipt[_FIELDS]).where(receipt.run_id == _WRITER, receipt.digest == _RECEIPT)


def _verdict(shape: Shape, way: Way, run: CTE) -> CTE:
    conditions = [_claim_holds(run)] if shape.fenced else []
    if shape.once:
        conditions.append(~found(_earlier_receipt().with_only_columns(true())))
    conditions += _is_met(shape)
    seen = literal(0) if way == "blind" else _WRITES.scalar_subquery()
    facts = and_(true(), *conditions).label("applies"), func.coalesce(seen, 0).label("seen")
    return select(*facts).cte("verdict").prefix_with("MATERIALIZED")


def _written(shape: Shape, way: Way, applies: Sql, seen: Sql) -> CTE:
    columns: dict[str, Any] = {"writes": STREAMS.c.writes + 1, "written_at": NOW}
    columns |= {"writer_id": _WRITER} if shape.fenced else {}
    statement: Any = update(STREAMS).where(_THIS_STREAM, applies).values(columns)
    if way == "blind":
        statement = _upsert(shape.fenced, _new_stream(shape.fenced, literal(1)).where(applies))
    elif way == "hopeful":
        statement = statement.where(STREAMS.c.writes == seen)
    elif REPLACED not in shape.parts and KEPT not in shape.parts:
        statement = statement.where(seen > 0)
    written: CTE = statement.returning(STREAMS.c.writes).cte("written")
    return written


def _entry_writes(shape: Shape, written: CTE) -> list[CTE]:
    def rows(part: Rows) -> Select[Any]:
        entry = part.table(shape.form)
        key = entry.c.key
        if shape.kind == "append":
            key = (
                literal(APPENDED)
                .concat(func.lpad(cast(written.c.writes, Text), WRITE_DIGITS, "0"))
                .concat(key)
            )
        return select(STREAM, key, entry.c.tag, entry.c.data).join_from(written, entry, true())

    parts: list[CTE] = []
    if REPLACED in shape.parts:
        parts.append(upsert(ENTRIES, source=rows(REPLACED)).cte("replacing"))
    if KEPT in shape.parts:
        statement = insert(ENTRIES).from_select(list(ENTRIES.c), rows(KEPT))
        parts.append(statement.on_conflict_do_nothing().cte("adding"))
    if DELETED in shape.parts:
        keys = DELETED.table(shape.form)
        place = _PLACES.where(_ENTRY.c.key == keys.c.key).limit(1).lateral("place")
        places = select(place).select_from(written.join(keys, true()).join(place, true()))
        parts.append(_removal(places).cte("removed"))
    return parts


def _removal(places: Select[Any]) -> Delete:
    doomed = places.offset(0).subquery("doomed")
    return delete(ENTRIES).where(
        looked_up(ENTRIES.c.stream_id, doomed.c.stream_id),
        ENTRIES.c.key.between(doomed.c.key, doomed.c.key),  # unlike `=`, it invites no merge join
    )


def _popped(written: CTE) -> CTE:
    removal = _removal(_PLACES.order_by(_ENTRY.c.key.desc()).limit(1)).where(select(written).exists())
    return removal.returning(*ENTRIES.c[_FIELDS]).cte("removed")


@variants()
def apply(shape: Shape, way: Way) -> Any:
    """Gives `applies`, `seen` and `is_written`, then any entry that is popped, and then the fence's run."""
    run = _run().cte("run")
    verdict = _verdict(shape, way, run)
    applies, seen = (select(fact).correlate(None).scalar_subquery() for fact in verdict.c)
    parts: list[CTE] = []
    is_written: Sql = false()
    removed = None
    if shape.kind != "delete":
        written = _written(shape, way, applies, seen)
        is_written, parts = select(written).exists(), _entry_writes(shape, written)
        if shape.kind == "pop":
            parts.append(removed := _popped(written))
    if way == "locked":
        unwanted = (applies | (seen == 0),) if shape.kind == "delete" else (seen == 0, ~is_written)
        parts.append(delete(STREAMS).where(_THIS_STREAM, *unwanted).cte("dropped"))
    result = select(verdict, is_written.label("is_written"))
    receipt, names = (
        select(_WRITER, _RECEIPT).select_from(verdict).where(verdict.c.applies),
        ["run_id", "digest"],
    )
    if removed is not None:
        popped = union_all(
            select(removed), *([_earlier_receipt().where(~applies)] if shape.once else [])
        ).subquery()
        result = result.add_columns(popped).outerjoin_from(verdict, popped, true())
        receipt, names = receipt.add_columns(removed).outerjoin(removed, true()), [*names, *_FIELDS]
    if shape.once:
        parts.append(insert(STREAM_RECEIPTS).from_select(names, receipt).cte("noted"))
    if shape.fenced:
        result = result.add_columns(run).outerjoin_from(verdict, run, true())
    return result.add_cte(*parts)


@variants()
def apply_each(kind: str, fenced: bool) -> Any:
    """For a batch of changes that add entries. It gives the number of each that it has applied.

    Each has every part, even if that is empty, so that all can share one statement.
    """
    shape = Shape(kind, fenced, False, "json", PARTS if kind == "write" else (KEPT,))
    calls = numbered()
    seen = _WRITES.scalar_subquery()
    locked = _WRITES.with_for_update(key_share=True, skip_locked=True).scalar_subquery()
    fence = [_claim_holds(_run(skip_locked=True).lateral("run"))] if shape.fenced else []
    facts = select(calls.c.number, STREAM.label("id"), seen.label("seen"), locked.label("locked"))
    ready = facts.where(*fence, *_is_met(shape)).cte("ready").prefix_with("MATERIALIZED")
    rows = (
        _new_stream(shape.fenced, func.coalesce(ready.c.seen, 0) + 1)
        .where(ready.c.seen.is_not_distinct_from(ready.c.locked))
        .order_by(ready.c.id)  # so that two batches that create the same streams do not deadlock
    )
    counted = (
        _upsert(shape.fenced, rows, if_unchanged=True)
        .returning(STREAMS.c.id, STREAMS.c.writes)
        .cte("counted")
    )
    written = select(counted.c.writes, ready.c.number).where(counted.c.id == ready.c.id).cte("written")
    return select(written.c.number).add_cte(*_entry_writes(shape, written))
