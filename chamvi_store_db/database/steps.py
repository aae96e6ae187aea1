"""`steps` on PostgreSQL."""

from typing import Any, Final

from sqlalchemy import FromClause, Select, func, literal, or_, select, true, tuple_
from sqlalchemy.dialects.postgresql import insert

from chamvi_store_db.database.base import DatabaseRepository
from chamvi_store_db.database.calls import locked_runs, numbered
from chamvi_store_db.database.execution.executor import Executor
from chamvi_store_db.database.execution.statements import FIELD, read, write
from chamvi_store_db.database.runs.table import DatabaseRunTable
from chamvi_store_db.database.sql import (
    IDS,
    LIMIT,
    RUNS,
    STEPS,
    Sql,
    array_param,
    matches,
    param,
    readables,
    run_exists,
    unindexed,
)
from chamvi_store_db.database.wakeups import POLL_INTERVAL
from chamvi_store_db.records.runs import UNFINISHED
from chamvi_store_db.repositories.steps import PAGE, Cursor, News, Start, Steps
from chamvi_store_db.repositories.waiting import SharedPoll
from chamvi_store_db.rows.steps import StepRow

_COLUMNS: Final = [column for column in STEPS.c if column.name != "seq"]


def insert_steps(runs: FromClause, has_keys: bool) -> Any:
    """Appends the `steps` that belong to one of the runs, in order. One whose key is taken is left out."""
    fields = (
        func.unnest(array_param(each, f"steps{FIELD}{each.name}")).label(each.name) for each in _COLUMNS
    )
    steps = select(*fields).subquery("step")  # in FROM, unnest would copy the values, and large ones to disk
    source = select(steps).where(unindexed(steps.c.run_id.in_(select(runs.c.id))))  # a join may reorder them
    statement = insert(STEPS).from_select(_COLUMNS, source)
    return statement.on_conflict_do_nothing() if has_keys else statement


def locked_run() -> Select[tuple[str]]:
    """Writing from this row stands in for the foreign key, whose violation would abort a transaction."""
    return (
        select(RUNS.c.id).where(RUNS.c.id == param(STEPS.c.run_id)).with_for_update(read=True, key_share=True)
    )


def _insert() -> Any:
    """The lock lets a run's steps commit in the order of their `seq`, so that a follower misses none."""
    run = locked_runs(False, [])
    return select(run).add_cte(insert_steps(run, True).cte("added"))


def _in_order(run_id: Sql, seq: Sql, *columns: Sql) -> Select[Any]:
    """The run's steps after that one. A range, unlike `=`, keeps the planner off the primary key's order."""
    after = tuple_(STEPS.c.run_id, STEPS.c.seq) > tuple_(run_id, seq), STEPS.c.run_id <= run_id
    return select(*columns).where(*after).order_by(STEPS.c.run_id, STEPS.c.seq)


def _seek() -> Any:
    skipped = _in_order(param(RUNS.c.id), literal(0), STEPS.c.seq).limit(LIMIT).subquery("skipped")
    start = select(
        func.coalesce(func.max(skipped.c.seq), 0).label("seq"), func.count().label("skipped")
    ).subquery("start")
    return select(start).where(run_exists())


def _news() -> Any:
    """For each cursor that has any, its number and its run's status, with each new step or with none."""
    arrays = func.unnest(IDS, array_param(STEPS.c.seq, "seqs"))
    given = arrays.table_valued("id", "seq", with_ordinality="number").render_derived("given")
    run = select(RUNS.c.status).where(RUNS.c.id == given.c.id).limit(1).lateral("run")
    step = _in_order(given.c.id, given.c.seq, *STEPS.c).limit(PAGE).lateral("step")
    is_news = or_(step.c.seq.is_not(None), run.c.status.in_(UNFINISHED).is_not(True))
    joined = given.outerjoin(run, true()).outerjoin(step, true())
    return select(given.c.number, run.c.status, *readables(step)).select_from(joined).where(is_news)


def _list_each() -> Any:
    """A run with no steps gets a row of nulls."""
    calls, step = numbered(), select(STEPS).where(*matches(STEPS, "run_id")).offset(0).lateral("step")
    rows = select(*readables(step, "seq"), calls.c.number).outerjoin_from(calls, step, true())
    return rows.order_by(step.c.step_index, step.c.seq)


_INSERT = write(_insert)
_SEEK = read(_seek)
_NEWS = read(_news)
_LIST_EACH = read(_list_each)
_LIST = read(
    lambda: (
        select(*readables(STEPS, "seq"))
        .where(*matches(STEPS, "run_id"))
        .order_by(STEPS.c.step_index, STEPS.c.seq)
    )
)


def _step_poll(executor: Executor) -> SharedPoll[Cursor, News]:
    def look(cursors: list[Cursor]) -> dict[Cursor, News]:
        params = {"ids": [cursor.run_id for cursor in cursors], "seqs": [cursor.seq for cursor in cursors]}
        news: dict[Cursor, News] = {}
        for row in sorted(executor.rows(_NEWS, params), key=lambda row: row["seq"] or 0):
            steps = news.setdefault(cursors[row["number"] - 1], News([], row["status"])).steps
            steps += [] if row["seq"] is None else [(row["seq"], row)]
        return news

    return SharedPoll(look, POLL_INTERVAL)


class DatabaseStepRepository(DatabaseRepository, Steps):
    def __init__(self, executor: Executor) -> None:
        super().__init__(executor)
        self._runs = DatabaseRunTable(executor)
        self._poll = executor.kept(_step_poll)

    def _insert(self, row: StepRow) -> bool:
        return bool(self._executor.run(_INSERT, {"id": row["run_id"], "steps": [row]}))

    def _list(self, run_id: str | None) -> list[StepRow]:
        return [
            row
            for row in self._executor.shared_rows(_LIST, _LIST_EACH, {"run_id": run_id})
            if row["run_id"] is not None
        ]

    def _seek(self, run_id: str, count: int) -> Start | None:
        row = self._executor.row(_SEEK, {"id": run_id, "limit": count})
        return None if row is None else Start(**row)
