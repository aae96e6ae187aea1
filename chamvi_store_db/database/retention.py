"""`retention` on PostgreSQL. Only finished runs are deleted, so no line moves and no waiter needs waking."""

from collections.abc import Iterator
from contextlib import nullcontext
from datetime import datetime
from typing import Any, Final

from sqlalchemy import FromClause, Text, and_, cast, collate, delete, func, or_, select, true, tuple_
from sqlalchemy.dialects.postgresql import array
from sqlalchemy.exc import IntegrityError

from chamvi_store_db.database.base import DatabaseRepository
from chamvi_store_db.database.conversations.locked_chat import DatabaseChatTable
from chamvi_store_db.database.execution.executor import Executor
from chamvi_store_db.database.execution.statements import Statement, read, variants, write
from chamvi_store_db.database.foreign_keys import Reference, is_referred_to, references
from chamvi_store_db.database.runs import families
from chamvi_store_db.database.sql import (
    ARTIFACTS,
    CHATS,
    EFFECTS,
    IDS,
    KEYS,
    NOW,
    RUNS,
    STREAMS,
    WAITS,
    Sql,
    among,
    array_of,
    each,
    found,
    listed_id,
    matches,
    param,
    readable,
    time_param,
    unindexed,
)
from chamvi_store_db.records.runs import TERMINAL, UNFINISHED
from chamvi_store_db.repositories.retention import Retention
from chamvi_store_db.rows.times import utc

_BATCH: Final = 200
_STREAM_BATCH: Final = 20
_BEFORE: Final = time_param("before")


@variants(reads=True)
def _next_batch(dated: bool, by_agent: bool, started: bool) -> Any:
    """Walks `ix_chamvi_runs_finished` with a cursor, so that a run that is spared is met only once."""
    run = RUNS.c
    where: list[Sql] = [run.status.in_(TERMINAL)]
    where += [run.finished_at < _BEFORE] if dated else [run.finished_at.is_(None), run.updated_at < _BEFORE]
    if by_agent:
        where.append(unindexed(run.agent == param(run.agent)))
    if started:
        last = tuple_(param(run.finished_at), param(run.id))
        where.append(tuple_(run.finished_at, run.id) > last if dated else run.id > param(run.id))
    return (
        select(run.id, readable(run.finished_at))
        .where(*where)
        .order_by(run.finished_at, run.id)
        .limit(_BATCH)
    )


def _is_unfinished(id: Sql) -> Sql:
    other = RUNS.alias("other")
    return found(
        select(other.c.attempts)  # as in `run_exists`
        .where(other.c.id == id, unindexed(other.c.status.in_(UNFINISHED)))
        .correlate_except(other)
    )


def _is_needed(run: FromClause) -> Sql:
    """Each part is one lookup for each run, where a join might scan a table."""
    child, user = RUNS.alias("child"), RUNS.alias("holder")
    wanted = array([collate(cast(ARTIFACTS.c.id, Text), "default")])
    lists_it = (
        user.c.attachment_ids.concat(user.c.wait_artifact_ids).contains(wanted),
        user.c.status.in_(UNFINISHED),
    )
    in_use = select(func.count()).where(*lists_it).correlate_except(user).scalar_subquery() > 0
    probes = {
        KEYS: [KEYS.c.run_id == run.c.id, unindexed(KEYS.c.expires_at > NOW)],
        CHATS: [CHATS.c.active_run_id == run.c.id],
        child: [child.c.parent_id == run.c.id, unindexed(child.c.status.in_(UNFINISHED))],
        WAITS: [WAITS.c.awaited_id == run.c.id, _is_unfinished(WAITS.c.waiter_id)],
        ARTIFACTS: [ARTIFACTS.c.run_id == run.c.id, in_use],
    }
    parts = (found(select(true()).where(*where).correlate_except(table)) for table, where in probes.items())
    return or_(and_(run.c.is_child, _is_unfinished(run.c.parent_id)), *parts)


def _deletion(ids: Sql, *tables: Any) -> Any:
    """Steps, the checkpoint and its messages go by cascade, which sees even those added a moment ago."""
    gone = delete(RUNS).where(among(RUNS.c.id, ids)).returning(RUNS.c.id).cte("gone")
    theirs = [
        delete(table).where(among(table.c.run_id, array_of(select(gone.c.id)))).cte(f"their_{table.name}")
        for table in (ARTIFACTS, EFFECTS, STREAMS, *tables)
    ]
    return select(gone.c.id).add_cte(*theirs)


@variants()
def _purge(keys: tuple[Reference, ...], dry_run: bool) -> Any:
    """The lock passes over a run that is in use, and tests again one that was retried since it was listed."""
    run = RUNS.alias("run")
    is_old = and_(run.c.status.in_(TERMINAL), func.coalesce(run.c.finished_at, run.c.updated_at) < _BEFORE)
    free = select(run.c.id).where(
        unindexed(is_old), ~_is_needed(run), *(~is_referred_to(run, key) for key in keys)
    )
    free = free if dry_run else free.with_for_update(of=run, skip_locked=True)
    ids = each(IDS, lambda id: free.where(run.c.id == id))
    return ids if dry_run else _deletion(array_of(ids))


@variants()
def _purge_streams(started: bool, dry_run: bool) -> Any:
    """A batch after the cursor, and whether each stream went. The lock passes over one that is in use."""
    stream, listed = STREAMS.alias("stream"), STREAMS.alias("listed")
    columns, order = (listed.c.written_at, listed.c.id), (listed.c.written_at, listed_id(listed))
    where = [listed.c.written_at < _BEFORE]
    if started:
        where.append(tuple_(*order) > tuple_(*map(param, columns)))
    batch = select(*columns).where(*where).order_by(*order).limit(_STREAM_BATCH).cte("batch")
    free = select(stream.c.id).where(
        unindexed(stream.c.written_at < _BEFORE),
        ~_is_unfinished(stream.c.run_id),
        ~_is_unfinished(stream.c.writer_id),
    )
    free = free if dry_run else free.with_for_update(of=stream, skip_locked=True)
    gone = each(array_of(select(batch.c.id)), lambda id: free.where(stream.c.id == id))
    if not dry_run:
        deletion = delete(STREAMS).where(among(STREAMS.c.id, array_of(gone)))
        gone = select(deletion.returning(STREAMS.c.id).cte("gone"))
    went = among(batch.c.id, array_of(gone)).label("went")
    return select(readable(batch.c.written_at), batch.c.id, went).order_by(*batch.c)


def _lock(column: str) -> Any:
    found = select(RUNS.c.id).where(*matches(RUNS, column)).offset(0).subquery("found")
    ids = array_of(select(found).order_by(found.c.id))
    return each(ids, lambda id: select(RUNS.c.id, RUNS.c.status).where(RUNS.c.id == id).with_for_update())


_LOCK_BOUND_RUNS = write(lambda: _lock("conversation_scope_id"))
_TURNS = read(lambda: select(CHATS.c.active_run_id, CHATS.c.id).where(among(CHATS.c.active_run_id, IDS)))
_DELETE = write(lambda: _deletion(IDS, KEYS))


class DatabaseRetention(DatabaseRepository, Retention):
    def __init__(self, executor: Executor) -> None:
        super().__init__(executor)
        self._chats = DatabaseChatTable(executor)

    def _purge(self, before: datetime, agent: str | None, dry_run: bool) -> Iterator[list[str]]:
        statement = _purge(references(self._executor), dry_run)
        for dated in (True, False):
            params: dict[str, object] = {"before": before, "agent": agent}
            while runs := self._executor.run(_next_batch(dated, agent is not None, "id" in params), params):
                yield self._purge_batch(statement, [id for id, _ in runs], before)
                if len(runs) < _BATCH:
                    break
                params.update(id=runs[-1][0], finished_at=utc(runs[-1][1]))

    def _purge_batch(self, statement: Statement[Any], ids: list[str], before: datetime) -> list[str]:
        """If a constraint that `references` left out keeps a run, a search by halves finds which."""
        executor = self._executor
        try:
            with nullcontext() if executor is executor.root else executor.transaction():
                return [
                    id
                    for (id,) in executor.run(statement, {"ids": ids, "before": before, "now": self._now()})
                ]
        except IntegrityError:
            halves = (ids[: len(ids) // 2], ids[len(ids) // 2 :]) if len(ids) > 1 else ()
        return [id for half in halves for id in self._purge_batch(statement, half, before)]

    def _purge_streams(self, before: datetime, dry_run: bool) -> int:
        total = 0
        params: dict[str, object] = {"before": before}
        while True:
            batch = self._executor.run(_purge_streams("id" in params, dry_run), params)
            total += sum(went for _, _, went in batch)
            if len(batch) < _STREAM_BATCH:
                return total
            params.update(written_at=utc(batch[-1][0]), id=batch[-1][1])

    def _lock_run(self, id: str | None) -> dict[str, str]:
        return dict(self._executor.run(families.LOCK, {"ids": [id]}))

    def _lock_bound_runs(self, scope_id: str) -> dict[str, str]:
        column = "conversation_scope_id"
        calls = [
            (statement, {column: scope_id}) for statement in (_LOCK_BOUND_RUNS, families.descendants(column))
        ]
        bound, below = self._executor.run_together(*calls)
        return dict(bound) | (families.lock_family(self._executor, column, scope_id, []) if below else {})

    def _turns(self, ids: list[str]) -> list[tuple[str, str]]:
        return sorted(self._executor.run(_TURNS, {"ids": ids}))

    def _delete(self, ids: list[str]) -> None:
        self._executor.run(_DELETE, {"ids": ids})
