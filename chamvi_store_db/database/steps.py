"""`steps` on PostgreSQL."""

from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import Any, Final

from sqlalchemy import FromClause, Select, func, literal, or_, select, true, tuple_, union_all
from sqlalchemy.dialects.postgresql import insert

from chamvi_store_db.database.base import DatabaseRepository
from chamvi_store_db.database.calls import locked_runs, numbered
from chamvi_store_db.database.execution.executor import Executor
from chamvi_store_db.database.execution.statements import read, write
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
)
from chamvi_store_db.database.wakeups import POLL_INTERVAL
from chamvi_store_db.records.runs import UNFINISHED
from chamvi_store_db.repositories.steps import PAGE, Cursor, News, Start, Steps
from chamvi_store_db.repositories.waiting import SharedPoll
from chamvi_store_db.rows.steps import StepRow

_COLUMNS: Final = [column for column in STEPS.c if column.name not in ("seq", "run_id")]
# Up to this many steps go as plain parameters, which are much cheaper to send than arrays.
FEW_STEPS: Final = 8
_NAMES: Final = [[f"step{n}_{column.name}" for column in _COLUMNS] for n in range(FEW_STEPS)]
_values_of: Final = itemgetter(*(column.name for column in _COLUMNS))


def bind_steps(steps: Sequence[Mapping[str, object]], params: dict[str, object]) -> int:
    """Adds the steps to `params`, and gives their shape for `insert_steps`."""
    if len(steps) > FEW_STEPS:
        params |= {f"step_{column.name}": [step[column.name] for step in steps] for column in _COLUMNS}
        return FEW_STEPS + 1
    for step, names in zip(steps, _NAMES, strict=False):
        params.update(zip(names, _values_of(step), strict=False))
    return len(steps)


def insert_steps(shape: int, runs: FromClause, has_keys: bool) -> Any:
    """Appends to each of the runs its call's steps, in order. One whose key is taken is left out."""
    steps: FromClause
    if shape > FEW_STEPS:
        arrays = func.unnest(*(array_param(column, f"step_{column.name}") for column in _COLUMNS))
        steps = arrays.table_valued(*(column.name for column in _COLUMNS)).render_derived("step")
    else:
        rows = [
            select(
                *(
                    param(column, name).label(column.name)
                    for column, name in zip(_COLUMNS, names, strict=True)
                )
            )
            for names in _NAMES[:shape]
        ]
        steps = union_all(*rows).lateral("step")
    source = select(runs.c.id, steps).join_from(runs, steps, true())
    statement = insert(STEPS).from_select([STEPS.c.run_id, *_COLUMNS], source)
    return statement.on_conflict_do_nothing() if has_keys else statement


def locked_run() -> Select[tuple[str]]:
    """Writing from this row stands in for the foreign key, whose violation would abort a transaction."""
    return (
        select(RUNS.c.id).where(RUNS.c.id == param(STEPS.c.run_id)).with_for_update(read=True, key_share=True)
    )


def _insert() -> Any:
    """The lock lets a run's steps commit in the order of their `seq`, so that a follower misses none."""
    run = locked_runs(False, [])
    return select(run).add_cte(insert_steps(1, run, True).cte("added"))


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
        params: dict[str, object] = {"id": row["run_id"]}
        bind_steps([row], params)
        return bool(self._executor.run(_INSERT, params))

    def _list(self, run_id: str | None) -> list[StepRow]:
        return [
            row
            for row in self._executor.shared_rows(_LIST, _LIST_EACH, {"run_id": run_id})
            if row["run_id"] is not None
        ]

    def _seek(self, run_id: str, count: int) -> Start | None:
        row = self._executor.row(_SEEK, {"id": run_id, "limit": count})
        return None if row is None else Start(**row)
