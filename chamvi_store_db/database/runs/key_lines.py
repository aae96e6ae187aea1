"""The line for each concurrency key. Only its `first` run has a `due_at`, so a claim never meets the others.

A call that moves a line runs three statements together: `lock`, its own write, and `settle`. The last one
starts after the lock is granted, so it sees what every earlier holder did, and no wake-up is lost. A claim
moves no line: the run that it takes was first, and stays first.
"""

from typing import Any, Final, Literal

from sqlalchemy import CTE, FromClause, Select, and_, delete, or_, select, true, union, update
from sqlalchemy.dialects.postgresql import insert

from chamvi_store_db.database.calls import numbered, of_each, of_first
from chamvi_store_db.database.execution.statements import Statement, variants, write
from chamvi_store_db.database.sql import (
    IDS,
    KEY_LINES,
    NOW,
    RUNS,
    Sql,
    among,
    array_of,
    each,
    found,
    matches,
    param,
    row_address,
    unindexed,
)

Source = Literal["the run's", "the runs'", "the new run's", "the old and the new"]
"""Which lines: by `id`, by `ids`, by `agent` and `concurrency_key`, or by `old_*` and `new_*` of those."""
TOKEN: Final = param(KEY_LINES.c.locked_by, "token")
_NAMES: Final = ("agent", "concurrency_key")


def same_line(one: FromClause, other: FromClause) -> list[Sql]:
    return [one.c[name] == other.c[name] for name in _NAMES]


def given_line(prefix: str = "") -> list[Sql]:
    return [param(RUNS.c[name], prefix + name).label(name) for name in _NAMES]


def _token(many: bool) -> Sql:
    return of_first(TOKEN) if many else TOKEN


def _wanted(source: Source, many: bool = False) -> FromClause:
    """The lines in one order for all callers, who then cannot deadlock on them."""
    run = RUNS.alias("run")
    of_run = select(run.c.agent, run.c.concurrency_key)
    keys: Any
    if source == "the new run's":
        if not many:
            return select(*given_line()).subquery("wanted")
        keys = select(*given_line()).select_from(numbered()).distinct()
    elif source == "the old and the new":
        keys = union(select(*given_line("old_")), select(*given_line("new_")))
    elif source == "the run's" and not many:
        keys = of_run.where(*matches(run, "id"))
    else:
        ids = of_each(param(RUNS.c.id)) if many else IDS
        keys = each(ids, lambda id: of_run.where(run.c.id == id)).distinct()
    line = keys.offset(0).subquery("line")
    return (
        select(line).where(line.c.concurrency_key.is_not(None)).order_by(*line.c).offset(0).subquery("wanted")
    )


@variants()
def lock(source: Source) -> Any:
    """A write, so that a caller whose snapshot is older than the line's last move fails to serialize."""
    wanted, line = _wanted(source), KEY_LINES.alias("line")
    # The upsert alone would not notice that a row which such a snapshot still shows has been deleted.
    not_deleted = select(true()).where(*same_line(line, wanted)).with_for_update(key_share=True)
    return _marked(select(*wanted.c, TOKEN).where(not_deleted.scalar_subquery().is_not(False)))


@variants()
def try_lock(source: Source, many: bool) -> Any:
    """`lock` for a claim or a batch, which passes over a line rather than wait for it."""
    wanted, line = _wanted(source, many), KEY_LINES.alias("line")
    stored = select(true()).where(*same_line(line, wanted))
    is_free = found(stored.with_for_update(key_share=True, skip_locked=True))
    return _marked(
        select(*wanted.c, _token(many)).where(
            is_free | ~found(stored) if source == "the new run's" else is_free
        )
    )


def _marked(rows: Select[Any]) -> Any:
    statement = insert(KEY_LINES).from_select(list(KEY_LINES.c), rows)
    return statement.on_conflict_do_update(
        index_elements=_NAMES, set_={"locked_by": statement.excluded.locked_by}
    )


def is_mine(member: FromClause, many: bool = False) -> Sql:
    line = KEY_LINES.alias("line")
    return select(line.c.locked_by).where(*same_line(line, member)).correlate_except(
        line
    ).scalar_subquery() == _token(many)


def around(source: Source, statements: list[Statement[Any]], many: bool) -> list[Statement[Any]]:
    """The statements of a write that moves those lines."""
    return [try_lock(source, True) if many else lock(source), *statements, settle(source, many)]


def is_locked(many: bool = False) -> Sql:
    """Whether `lock` got this run's line. It did not if the run changed its key in between."""
    return or_(RUNS.c.concurrency_key.is_(None), is_mine(RUNS, many))


def front(line: FromClause, place: str | None) -> Any:
    """Of the line's runs in that place, or in any: active before queued, and then the first to arrive."""
    run = RUNS.alias("member")
    queued = run.c.status == "queued"
    placed = run.c.key_place.is_not(None) if place is None else run.c.key_place == place
    return (
        select(run.c.id, queued.label("queued"), run.c.arrival)
        .where(*same_line(run, line), placed)
        .order_by(run.c.key_place, queued, run.c.arrival)
        .limit(1)
        .correlate_except(run)
    )


def _placed(ids: Select[Any], place: str, *where: Sql) -> CTE:
    moved = update(RUNS).where(among(RUNS.c.id, array_of(ids)), *where).values(key_place=place)
    return moved.returning(RUNS.c.id).cte(f"now_{place}")


@variants()
def settle(source: Source, many: bool = False) -> Any:
    """Makes the right run the first of each locked line, and drops the row of a line that is empty."""
    wanted = _wanted(source, many)
    first, best = front(wanted, "first").lateral("first"), front(wanted, "behind").lateral("best")
    outranked = and_(first.c.queued, or_(~best.c.queued, best.c.arrival < first.c.arrival))
    facts = first.c.id.label("first_id"), best.c.id.label("best_id"), outranked.label("outranked")
    is_empty = ~found(front(wanted, None).with_only_columns(true()))
    lines = (
        select(wanted, *facts, is_empty.label("is_empty"))
        .select_from(wanted.outerjoin(first, true()).outerjoin(best, true()))
        .where(is_mine(wanted, many))
        .cte("lines")
    )
    # A claim takes no line's lock. If one has just started the first run, that run keeps its key.
    demoted = _placed(
        select(lines.c.first_id).where(lines.c.outranked), "behind", unindexed(RUNS.c.status == "queued")
    )
    is_free = or_(lines.c.first_id.is_(None), among(lines.c.first_id, array_of(select(demoted))))
    promoted = _placed(select(lines.c.best_id).where(is_free), "first")
    line = KEY_LINES.alias("line")
    address = select(row_address(line)).where(*same_line(line, lines)).correlate(lines).scalar_subquery()
    empty = array_of(select(address).select_from(lines).where(lines.c.is_empty))
    return delete(KEY_LINES).where(among(row_address(KEY_LINES), empty)).add_cte(promoted)


def _admit() -> Any:
    """Also locks each line's first run if that is queued, or `settle` might have to wait for it."""
    run, rival = RUNS.alias("run"), RUNS.alias("rival")
    first = front(run, "first").lateral("first")
    lockable = (
        select(true()).where(rival.c.id == first.c.id).with_for_update(key_share=True, skip_locked=True)
    )
    can_settle = (
        select(or_(~first.c.queued, found(lockable.correlate(first)))).scalar_subquery().is_not(False)
    )
    come = unindexed(and_(run.c.key_place == "later", run.c.available_at <= NOW))
    ready = (
        select(run.c.id)
        .where(come, is_mine(run), can_settle)
        .with_for_update(of=run, key_share=True, skip_locked=True)
    )
    ids = array_of(each(IDS, lambda id: ready.where(run.c.id == id)))
    return update(RUNS).where(among(RUNS.c.id, ids)).values(key_place="behind").returning(RUNS.c.id)


ADMIT: Final = write(_admit)
"""Lets those of `ids` that were for later, and whose time has come, join their lines. It never waits."""
