"""The line for one concurrency key: its active runs, then its queued ones by age."""

from typing import Any, Final

from sqlalchemy import FromClause, Select, func, select, true

from chamvi_store_db.database.sql import RUNS, Sql
from chamvi_store_db.records import UNFINISHED

LONG_LINE: Final = 8
"""A run that joins a line this long is `in_backlog`, so `claim_next` never walks over more of one key."""


def line(agent: Sql, key: Sql) -> tuple[FromClause, Select[Any]]:
    """The runs of the line, and their ids in its order, which only `ix_chamvi_runs_line` can give."""
    run = RUNS.alias()
    query = select(run.c.id).where(
        run.c.agent == agent, run.c.concurrency_key == key, run.c.status.in_(UNFINISHED)
    )
    return run, query.order_by(run.c.status == "queued", run.c.created_at, run.c.id).correlate_except(run)


def first_in_line(agent: Sql, key: Sql) -> Sql:
    return line(agent, key)[1].limit(1).scalar_subquery()


def is_long(agent: Sql, key: Sql) -> Sql:
    return line(agent, key)[1].offset(LONG_LINE - 1).limit(1).scalar_subquery().is_not(None)


def next_active(agent: Sql, key: Sql, is_due: Any) -> Sql:
    """Of the active runs, the one that holds the key, or else the one that has been due longest."""
    run, query = line(agent, key)
    return (
        query.where((run.c.status == "queued").self_group().op("<")(true()), run.c.holds_key | is_due(run))
        .order_by(None)
        .order_by(run.c.holds_key.desc(), func.coalesce(run.c.available_at, run.c.created_at), run.c.id)
        .limit(1)
        .scalar_subquery()
    )
