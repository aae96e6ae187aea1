"""The statements that change a stream. Each locks the fence's run, and then the stream's row.

A statement that waited for that row does not see what the holder did, so there are three ways:

- `blind` adds entries with no condition, so it needs to see nothing.
- `hopeful` writes only if the row's count of writes is still the one that it saw. Otherwise `locked` follows.
- `locked` comes after `take_turn`, in one flight. That creates the row if need be, and this drops it again
  if it was not needed after all.
"""

from typing import Any, Final, Literal, NamedTuple

from sqlalchemy import (
    CTE,
    LargeBinary,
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
from sqlalchemy.dialects.postgresql import Insert, insert

from chamvi_store_db.database.execution.statements import variants
from chamvi_store_db.database.sql import (
    ENTRIES,
    NOW,
    RUNS,
    STREAM_RECEIPTS,
    STREAMS,
    Sql,
    array_param,
    each,
    found,
    looked_up,
    param,
    upsert,
)
from chamvi_store_db.database.streams.rows import given
from chamvi_store_db.rows.streams import APPENDED, WRITE_DIGITS

Way = Literal["blind", "hopeful", "locked"]

ENTRY: Final = {"key": Text, "data": LargeBinary, "tag": Text}
REQUIREMENT: Final = {"key": Text, "tag": Text}
STREAM: Final = param(STREAMS.c.id, "stream")
_WRITER: Final = param(RUNS.c.id, "writer_id")
_RECEIPT: Final = param(STREAM_RECEIPTS.c.digest, "receipt")
_THIS_STREAM: Final = STREAMS.c.id == STREAM


class Shape(NamedTuple):
    kind: str
    fenced: bool
    once: bool
    replaced: int
    kept: int
    required: int
    deletes: bool


def _run() -> CTE:
    """A takeover that commits first is seen when the lock is granted. One that comes later waits."""
    return (
        select(RUNS.c.status, RUNS.c.claim_owner)
        .where(RUNS.c.id == _WRITER)
        .with_for_update(read=True)
        .cte("run")
    )


def _claim_holds(run: CTE) -> Sql:
    holds = run.c.status == "running", run.c.claim_owner == param(RUNS.c.claim_owner)
    return select(true()).select_from(run).where(*holds).correlate(None).exists()


def _new_stream(fenced: bool, writes: int, *where: Sql) -> Insert:
    row = select(STREAM, param(STREAMS.c.run_id), _WRITER if fenced else null(), NOW, literal(writes))
    return insert(STREAMS).from_select(list(STREAMS.c), row.where(*where))


@variants()
def take_turn(fenced: bool) -> Any:
    statement = _new_stream(fenced, 0, *([_claim_holds(_run())] if fenced else []))
    return statement.on_conflict_do_update(index_elements=["id"], set_={"writes": 0}, where=false())


def _earlier_receipt() -> Select[Any]:
    receipt = STREAM_RECEIPTS.c
    return select(*receipt[tuple(ENTRY)]).where(receipt.run_id == _WRITER, receipt.digest == _RECEIPT)


def _verdict(shape: Shape, way: Way, run: CTE) -> CTE:
    conditions = [_claim_holds(run)] if shape.fenced else []
    if shape.once:
        conditions.append(~found(_earlier_receipt().with_only_columns(true())))
    if shape.required:
        wanted = given("required", REQUIREMENT, shape.required)
        tag = select(ENTRIES.c.tag).where(ENTRIES.c.stream_id == STREAM, ENTRIES.c.key == wanted.c.key)
        differs = tag.correlate(wanted).scalar_subquery().is_distinct_from(wanted.c.tag)
        conditions.append(~select(true()).select_from(wanted).where(differs).exists())
    seen = literal(0) if way == "blind" else select(STREAMS.c.writes).where(_THIS_STREAM).scalar_subquery()
    facts = and_(true(), *conditions).label("applies"), func.coalesce(seen, 0).label("seen")
    return select(*facts).cte("verdict").prefix_with("MATERIALIZED")


def _written(shape: Shape, way: Way, applies: Sql, seen: Sql) -> CTE:
    columns: dict[str, Any] = {"writes": STREAMS.c.writes + 1, "written_at": NOW}
    columns |= {"writer_id": _WRITER} if shape.fenced else {}
    statement: Any = update(STREAMS).where(_THIS_STREAM, applies).values(columns)
    if way == "blind":
        statement = _new_stream(shape.fenced, 1, applies).on_conflict_do_update(
            index_elements=["id"], set_=columns
        )
    elif way == "hopeful":
        statement = statement.where(STREAMS.c.writes == seen)
    elif not (shape.replaced or shape.kept):
        statement = statement.where(seen > 0)
    written: CTE = statement.returning(STREAMS.c.writes).cte("written")
    return written


def _stored(shape: Shape, written: CTE) -> list[CTE]:
    def rows(name: str, count: int) -> Select[Any]:
        entry = given(name, ENTRY, count)
        key = entry.c.key
        if shape.kind == "append":
            key = (
                literal(APPENDED)
                .concat(func.lpad(cast(written.c.writes, Text), WRITE_DIGITS, "0"))
                .concat(key)
            )
        return select(STREAM, key, entry.c.tag, entry.c.data).join_from(written, entry, true())

    parts: list[CTE] = []
    if shape.replaced:
        parts.append(upsert(ENTRIES, source=rows("replaced", shape.replaced)).cte("replacing"))
    if shape.kept:
        statement = insert(ENTRIES).from_select(list(ENTRIES.c), rows("kept", shape.kept))
        parts.append(statement.on_conflict_do_nothing().cte("adding"))
    return parts


def _removal(shape: Shape, written: CTE) -> CTE:
    """Of the keys to delete, or else of the last entry."""
    entry = ENTRIES.alias("entry")
    place = select(entry.c.stream_id, entry.c.key).where(entry.c.stream_id == STREAM)
    if shape.deletes:
        places = each(array_param(entry.c.key, "deleted"), lambda key: place.where(entry.c.key == key))
    else:
        places = place.order_by(entry.c.key.desc()).limit(1)
    doomed = places.offset(0).subquery("doomed")
    removal = delete(ENTRIES).where(
        looked_up(ENTRIES.c.stream_id, doomed.c.stream_id),
        ENTRIES.c.key.between(doomed.c.key, doomed.c.key),  # unlike `=`, it invites no merge join
        select(written).exists(),
    )
    return (removal if shape.deletes else removal.returning(*ENTRIES.c[tuple(ENTRY)])).cte("removed")


@variants()
def apply(shape: Shape, way: Way) -> Any:
    """Gives `applies`, `seen` and `is_written`, then any entry that is popped, and then the fence's run."""
    run = _run()
    verdict = _verdict(shape, way, run)
    applies, seen = (select(fact).correlate(None).scalar_subquery() for fact in verdict.c)
    parts: list[CTE] = []
    is_written: Sql = false()
    removed = None
    if shape.kind != "delete":
        written = _written(shape, way, applies, seen)
        is_written, parts = select(written).exists(), _stored(shape, written)
        if shape.deletes or shape.kind == "pop":
            parts.append(removed := _removal(shape, written))
    if way == "locked":
        unwanted = (applies | (seen == 0),) if shape.kind == "delete" else (seen == 0, ~is_written)
        parts.append(delete(STREAMS).where(_THIS_STREAM, *unwanted).cte("dropped"))
    result = select(verdict, is_written.label("is_written"))
    receipt, names = (
        select(_WRITER, _RECEIPT).select_from(verdict).where(verdict.c.applies),
        ["run_id", "digest"],
    )
    if removed is not None and shape.kind == "pop":
        popped = union_all(
            select(removed), *([_earlier_receipt().where(~applies)] if shape.once else [])
        ).subquery()
        result = result.add_columns(popped).outerjoin_from(verdict, popped, true())
        receipt, names = receipt.add_columns(removed).outerjoin(removed, true()), [*names, *ENTRY]
    if shape.once:
        parts.append(insert(STREAM_RECEIPTS).from_select(names, receipt).cte("noted"))
    if shape.fenced:
        result = result.add_columns(run).outerjoin_from(verdict, run, true())
    return result.add_cte(*parts)
