"""`retention` on PostgreSQL."""

from datetime import datetime
from functools import partial
from typing import Any, Final

from sqlalchemy import delete, func, select, tuple_

from chamvi_store_db.database.base import DatabaseRepository
from chamvi_store_db.database.conversations.locked_chat import DatabaseChatTable
from chamvi_store_db.database.execution.executor import Executor, Params
from chamvi_store_db.database.execution.statements import Statement, read, variants, write
from chamvi_store_db.database.sql import (
    ARTIFACTS,
    CHATS,
    EFFECTS,
    KEYS,
    NOW,
    RUNS,
    Sql,
    among,
    array_of,
    array_param,
    matches,
    param,
    readable,
    time_param,
    unindexed,
)
from chamvi_store_db.records.runs import TERMINAL
from chamvi_store_db.repositories.retention import Retention
from chamvi_store_db.rows.times import utc

_BATCH: Final = 200
_IDS: Final = array_param(RUNS.c.id, "ids")


@variants()
def _next_batch(dated: bool, by_agent: bool, started: bool, dry_run: bool) -> Any:
    """Walks `ix_chamvi_runs_finished` with a cursor, so that a run that is spared is met only once."""
    run, before = RUNS.c, time_param("before")
    where: list[Sql] = [run.status.in_(TERMINAL)]
    where += [run.finished_at < before] if dated else [run.finished_at.is_(None), run.updated_at < before]
    if by_agent:
        where.append(unindexed(run.agent == param(run.agent)))
    if started:
        last = tuple_(param(run.finished_at), param(run.id))
        where.append(tuple_(run.finished_at, run.id) > last if dated else run.id > param(run.id))
    query = (
        select(run.id, readable(run.finished_at))
        .where(*where)
        .order_by(run.finished_at, run.id)
        .limit(_BATCH)
    )
    return query if dry_run else query.with_for_update(skip_locked=True)


def _deletion(ids: Sql, *tables: Any) -> Any:
    """Steps, the checkpoint and its messages go by cascade, which sees even those added a moment ago."""
    gone = delete(RUNS).where(among(RUNS.c.id, ids)).returning(RUNS.c.id).cte("gone")
    theirs = [
        delete(table).where(among(table.c.run_id, array_of(select(gone.c.id)))).cte(f"their_{table.name}")
        for table in (ARTIFACTS, EFFECTS, *tables)
    ]
    return select(func.count().label("count")).select_from(gone).add_cte(*theirs)


@variants()
def _purge(dry_run: bool) -> Any:
    """Comes after the statement that locks the runs, to see the keys and turns that it waited for."""
    id = func.unnest(_IDS).table_valued("id").render_derived("batch").c.id
    named = select(KEYS.c.run_id).where(KEYS.c.run_id == id, unindexed(KEYS.c.expires_at > NOW))
    owning = select(CHATS.c.id).where(CHATS.c.active_run_id == id)
    # As subqueries with a limit these are one lookup for each run, where a join might scan a table.
    free = array_of(
        select(id).where(*(spare.limit(1).scalar_subquery().is_(None) for spare in (named, owning)))
    )
    return select(func.cardinality(free).label("count")) if dry_run else _deletion(free)


def _lock(column: str) -> Any:
    return (
        select(RUNS.c.id, RUNS.c.status).where(*matches(RUNS, column)).order_by(RUNS.c.id).with_for_update()
    )


_LOCK_RUN = write(lambda: _lock("id"))
_LOCK_BOUND_RUNS = write(lambda: _lock("conversation_scope_id"))
_TURNS = read(lambda: select(CHATS.c.active_run_id, CHATS.c.id).where(among(CHATS.c.active_run_id, _IDS)))
_DELETE = write(lambda: _deletion(_IDS, KEYS))


class DatabaseRetention(DatabaseRepository, Retention):
    def __init__(self, executor: Executor) -> None:
        super().__init__(executor)
        self._chats = DatabaseChatTable(executor)

    def _purge(self, before: datetime, agent: str | None, dry_run: bool) -> int:
        total = 0
        for dated in (True, False):
            cursor: dict[str, object] | None = {}
            while cursor is not None:
                statement = _next_batch(dated, agent is not None, bool(cursor), dry_run)
                values = {"before": before, "agent": agent, **cursor}
                purged, cursor = self._atomically(
                    partial(type(self)._purge_batch, batch=(statement, values), dry_run=dry_run)
                )
                total += purged
        return total

    def _purge_batch(
        self, batch: tuple[Statement[Any], Params], dry_run: bool
    ) -> tuple[int, dict[str, object] | None]:
        """How many runs went, and the cursor for the next batch if there is one."""
        runs = self._executor.run(*batch)
        if not runs:
            return 0, None
        purged = self._executor.value(_purge(dry_run), {"ids": [run[0] for run in runs], "now": self._now()})
        return purged, {"id": runs[-1][0], "finished_at": utc(runs[-1][1])} if len(runs) == _BATCH else None

    def _lock_run(self, id: str | None) -> dict[str, str]:
        return dict(self._executor.run(_LOCK_RUN, {"id": id}))

    def _lock_bound_runs(self, scope_id: str) -> dict[str, str]:
        return dict(self._executor.run(_LOCK_BOUND_RUNS, {"conversation_scope_id": scope_id}))

    def _turns(self, ids: list[str]) -> list[tuple[str, str]]:
        return sorted(self._executor.run(_TURNS, {"ids": ids}))

    def _delete(self, ids: list[str]) -> None:
        self._executor.run(_DELETE, {"ids": ids})
