"""What lets one builder make a statement for a lone call, and for `many` calls at once.

In a statement for many, each parameter stands for the value of the call whose `number` is in scope. So each
part of it selects from rows that have that column, and it returns a row for each call served, with it last.
"""

from typing import Any, Final

from sqlalchemy import CTE, FromClause, Integer, Select, Table, bindparam, func, select, true
from sqlalchemy.dialects.postgresql import ARRAY

from chamvi_store_db.database.execution.statements import NUMBERS
from chamvi_store_db.database.sql import RUNS, Sql, array_of, looked_up, matches, param, row_address

_NUMBERS: Final = bindparam(NUMBERS, type_=ARRAY(Integer))
CALL_COUNT: Final = func.cardinality(_NUMBERS)


def numbered() -> FromClause:
    """A row for each call."""
    return func.unnest(_NUMBERS).table_valued("number").render_derived("call")


def of_each(value: Sql) -> Sql:
    """A parameter of all the calls, as an array."""
    return array_of(select(value).select_from(numbered()))


def of_first(value: Sql) -> Sql:
    """The first call's parameter, for one that may stand for them all."""
    return select(value).select_from(numbered()).limit(1).scalar_subquery()


def for_each_call(lookup: Select[Any]) -> Select[Any]:
    """A read of one row, for many calls."""
    calls, row = numbered(), lookup.limit(1).lateral("found")
    return select(row, calls.c.number).join_from(calls, row, true())


def number(rows: FromClause) -> list[Sql]:
    return [rows.c.number] if "number" in rows.c else []


def locked_runs(many: bool, where: list[Sql], *columns: Sql) -> CTE:
    """The run of each call, locked for an update, where the conditions hold.

    A lone call waits for the lock. A batch passes over a run that is locked, or has just been changed.
    """
    run = select(RUNS.c.id, *columns).where(*where)
    if not many:
        return run.where(*matches(RUNS, "id")).with_for_update(key_share=True).cte("run")
    address, calls = row_address(RUNS).label("address"), numbered()
    seen = select(address).where(*matches(RUNS, "id")).limit(1).lateral("seen")
    locked = (
        run.add_columns(address)
        .where(address == seen.c.address)
        .with_for_update(key_share=True, skip_locked=True)
        .correlate(seen)
        .lateral("locked")
    )
    joined = calls.join(seen, true()).join(locked, locked.c.address == seen.c.address)
    return (
        select(*(locked.c[column.name] for column in run.selected_columns), calls.c.number)
        .select_from(joined)
        .cte("run")
    )


def row_of(table: Table, runs: FromClause) -> Sql:
    """Joins an UPDATE to the row that each of `locked_runs` has in the table.

    It looks each row up, since a plain join could be planned, while the table is small, as a scan of it.
    """
    key: Sql = next(iter(table.primary_key))
    if not number(runs):
        return (key == param(key)) & runs.c.id.is_not(None)  # which puts them in the statement's FROM
    return looked_up(key, runs.c.id)
