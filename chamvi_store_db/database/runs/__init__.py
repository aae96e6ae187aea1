"""`runs` on PostgreSQL."""

from typing import Any

from sqlalchemy import BigInteger, FromClause, and_, bindparam, false, func, select, true, tuple_
from sqlalchemy.dialects.postgresql import array, insert

from chamvi_store_db import limits
from chamvi_store_db.database.base import DatabaseRepository, scope_gate
from chamvi_store_db.database.execution.executor import Executor
from chamvi_store_db.database.execution.statements import read, variants
from chamvi_store_db.database.runs import key_lines
from chamvi_store_db.database.runs.updates import RUN_COLUMNS, conditional_update
from chamvi_store_db.database.sql import (
    LIMIT,
    OFFSET,
    RUNS,
    Sql,
    count,
    matches,
    param,
    params,
    readables,
    split_total,
    with_total,
)
from chamvi_store_db.repositories.runs import RunQuery, Runs, RunTable
from chamvi_store_db.rows.conversation_checks import unknown_scope
from chamvi_store_db.rows.guards import Change
from chamvi_store_db.rows.runs import RunRow


def insert_shape(row: RunRow) -> tuple[bool, bool]:
    """Whether the run joins a line, and whether it is bound to a conversation."""
    return row["status"] == "queued" and row["concurrency_key"] is not None, bool(
        row["conversation_scope_id"]
    )


def insert_run(joins_line: bool, *where: Sql) -> Any:
    values = params(RUNS)
    values["holds_key"] = false()
    values["in_backlog"] = (
        key_lines.is_backed_up(values["agent"], values["concurrency_key"]) if joins_line else false()
    )
    return insert(RUNS).from_select(list(values), select(*values.values()).where(*where)).returning(RUNS.c.id)


@variants()
def _insert(joins_line: bool, bound: bool) -> Any:
    gate = scope_gate(bound)
    inserted = insert_run(joins_line, *gate).on_conflict_do_nothing(index_elements=["id"]).cte("inserted")
    return select(select(inserted.c.id).exists().label("inserted")).where(*gate)


@variants(reads=True)
def _list(
    equal: tuple[str, ...], statuses: tuple[str, ...], descending: bool, after: bool, total: bool
) -> Any:
    def ordered(source: FromClause) -> list[Sql]:
        return [column.desc() if descending else column for column in (source.c.created_at, source.c.id)]

    # Each listing index leads with the status, so a page merges the first runs of each status.
    status = func.unnest(array(statuses)).table_valued("name").render_derived("status")
    run = RUNS.alias("run")
    where = [run.c.status == status.c.name, *matches(run, *equal)]
    if after:
        here = tuple_(run.c.created_at, run.c.id)
        last = tuple_(param(run.c.created_at, "after_created_at"), param(run.c.id, "after_id"))
        where.append(here < last if descending else here > last)
    reach = bindparam("reach", type_=BigInteger)
    firsts = (
        select(run.c.created_at, run.c.id)
        .where(*where)
        .order_by(*ordered(run))
        .limit(reach)
        .lateral("firsts")
    )
    ids = (
        select(firsts)
        .join_from(status, firsts, true())
        .order_by(*ordered(firsts))
        .limit(LIMIT)
        .offset(OFFSET)
    )
    chosen = ids.subquery("chosen")
    whole = select(RUNS).where(RUNS.c.id == chosen.c.id).limit(1).lateral("whole")  # LIMIT: one lookup each
    page = select(whole).join_from(chosen, whole, true()).subquery("page")
    if total:
        return with_total(
            page, count(RUNS, and_(RUNS.c.status.in_(statuses), *matches(RUNS, *equal))), ordered(page)
        )
    return select(*readables(page)).order_by(*ordered(page))


_GET = read(lambda: select(*RUN_COLUMNS).where(*matches(RUNS, "id")))


class DatabaseRunTable(RunTable):
    def __init__(self, executor: Executor) -> None:
        self._executor = executor

    def insert(self, row: RunRow) -> bool:
        inserted: bool | None = self._executor.value(_insert(*insert_shape(row)), row)
        if inserted is None:
            raise unknown_scope()
        return inserted

    def get(self, id: str | None) -> RunRow | None:
        return self._executor.row(_GET, {"id": id})

    def change(self, id: str | None, change: Change, *, whole: bool = True) -> RunRow | None:
        return self._executor.row(*conditional_update(id, change, whole))


class DatabaseRunRepository(DatabaseRepository, Runs):
    def __init__(self, executor: Executor) -> None:
        super().__init__(executor)
        self._runs = DatabaseRunTable(executor)

    def _list(self, query: RunQuery) -> list[RunRow]:
        return self._search(query, total=False) if query.statuses else []

    def _page(self, query: RunQuery) -> tuple[list[RunRow], int]:
        return split_total(self._search(query, total=True), "id") if query.statuses else ([], 0)

    def _search(self, query: RunQuery, *, total: bool) -> list[RunRow]:
        values: dict[str, object] = {**query.equal, "limit": query.limit, "offset": query.offset}
        values["reach"] = min(query.limit + query.offset, limits.INT64)
        if query.after:
            values["after_created_at"], values["after_id"] = query.after
        statement = _list(tuple(query.equal), query.statuses, query.descending, bool(query.after), total)
        return self._executor.rows(statement, values)
