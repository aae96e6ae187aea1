"""A `Change` as a conditional UPDATE. Changes of one shape share a statement."""

from typing import Any, NamedTuple

from sqlalchemy import Text, and_, bindparam, case, false, func, literal, null, or_, select, update

from chamvi_store_db.database.base import scope_gate
from chamvi_store_db.database.calls import CALL_COUNT, locked_runs, row_of
from chamvi_store_db.database.execution.statements import variants
from chamvi_store_db.database.runs import key_lines
from chamvi_store_db.database.runs.results import RESULT_BYTES, RETURNED, bounded_columns
from chamvi_store_db.database.sql import NOW, RUNS, Sql, matches, param, params, unindexed
from chamvi_store_db.records.runs import TERMINAL
from chamvi_store_db.repositories.run_table import Ties
from chamvi_store_db.rows.guards import Change, Condition, Guard, Operator


class Shape(NamedTuple):
    """A change without its values. Statuses are few, so they stay in the guard."""

    guard: Guard
    columns: tuple[str, ...]
    moves: bool
    is_retry: bool
    binds_scope: bool


def bind(change: Change, params: dict[str, object]) -> Shape:
    """Moves the change's values into `params`, and gives the rest. A guard compares each column only once."""
    params.update(change.columns, now=change.now)
    guard: list[Condition] = []
    for column, operator, value in change.guard:
        if operator != "in":
            params[f"if_{column}"], value = value, None
        guard.append((column, operator, value))
    binds_scope = bool(change.columns.get("conversation_scope_id"))
    return Shape(tuple(guard), tuple(sorted(change.columns)), change.moves, change.is_retry, binds_scope)


def guarded(guard: Guard) -> list[Sql]:
    """An UPDATE that waits for its row tests these again on what the holder left."""
    return [unindexed(_condition(*each)) for each in guard]


def conditions(shape: Shape) -> list[Sql]:
    return guarded(shape.guard) + scope_gate(shape.binds_scope)


def _condition(name: str, operator: Operator, statuses: Any) -> Sql:
    column = RUNS.c[name]
    value = param(column, f"if_{name}")
    match operator:
        case "is":
            return column == value
        case "same as":
            return column.is_not_distinct_from(value)
        case "in":
            return column.in_(statuses) if statuses else column.is_(None)
        case "not true":
            return column.is_not(True)
        case "after":
            return column > value
        case "unset or after":
            return or_(column.is_(None), column > value)
        case "unset or by":
            return or_(column.is_(None), column <= value)
        case "unset or holds":
            return or_(column.is_(None), column.contains(value))
        case "idle at":
            return or_(RUNS.c.status != "running", column.is_(None), column <= value)


def leased() -> dict[str, Sql]:
    """The columns that a new end of the lease sets."""
    floor, expires_at = RUNS.c.claim_floor, param(RUNS.c.claim_expires_at)
    return {
        "claim_expires_at": expires_at,
        "claim_floor": case((floor - NOW >= expires_at - floor, floor), else_=expires_at),
        "claim_lapsed": false(),
    }


def assignments(shape: Shape) -> dict[str, Sql]:
    """The change's columns, and those that follow from them."""
    run, values = RUNS.c, params(RUNS, shape.columns)
    if "claim_expires_at" in values:
        values |= leased()
    if shape.is_retry:
        values["retries"] = run.retries + 1
    if shape.moves:
        agent, key, status, available_at = (
            values.get(name, run[name]) for name in ("agent", "concurrency_key", "status", "available_at")
        )
        keeps_key = and_(run.key_place == "first", agent == run.agent, key == run.concurrency_key)
        values["key_place"] = case(
            (or_(key.is_(None), status.in_(TERMINAL)), null()),
            (and_(status != "queued", keeps_key), "first"),
            (and_(status == "queued", available_at > NOW), "later"),
            else_="behind",
        )
    return values


def _allowed(shape: Shape, ties: Ties, many: bool = False) -> list[Sql]:
    """A change that can move others is refused for a tie that the statements around it do not look after."""
    where = conditions(shape)
    if shape.moves:
        where.append(key_lines.is_locked(many) if ties.keyed else unindexed(RUNS.c.concurrency_key.is_(None)))
        where += [] if ties.awaited else [~RUNS.c.awaited]
    return where


@variants()
def change_run(shape: Shape, ties: Ties, many: bool) -> Any:
    statement = update(RUNS).values(assignments(shape))
    if not many:
        statement = statement.where(*matches(RUNS, "id"), *_allowed(shape, ties))
        return select(*bounded_columns(statement.returning(*RETURNED).cte("changed")))
    runs, share = locked_runs(True, _allowed(shape, ties, True)), literal(RESULT_BYTES).op("/")(CALL_COUNT)
    changed = statement.where(row_of(RUNS, runs)).returning(*RETURNED, runs.c.number).cte("changed")
    return select(*bounded_columns(changed, share), changed.c.number)


@variants()
def change_claim(shape: Shape) -> Any:
    return (
        update(RUNS)
        .where(*matches(RUNS, "id"), *conditions(shape))
        .values(assignments(shape))
        .returning(RUNS.c.id)
    )


@variants()
def arrive_anew(shape: Shape, ties: Ties) -> Any:
    """Goes before a change that queues the run. Citus draws the number on its coordinator only from a CTE."""
    was_not_queued = unindexed(RUNS.c.status != "queued")
    drawn = select(func.nextval(bindparam("arrivals", type_=Text)).label("arrival")).cte("drawn")
    return (
        update(RUNS)
        .where(*matches(RUNS, "id"), *_allowed(shape, ties), was_not_queued)
        .values(arrival=select(drawn).scalar_subquery())
    )
