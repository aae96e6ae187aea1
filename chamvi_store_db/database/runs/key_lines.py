"""The line for one concurrency key: its active runs, then its queued ones by age."""

from collections.abc import Callable
from typing import Any, Final

from sqlalchemy import FromClause, Select, case, func, null, select, true

from chamvi_store_db.database.sql import RUNS, Sql
from chamvi_store_db.records.runs import UNFINISHED

LONG_LINE: Final = 8
"""`claim_next` walks over at most this many blocked runs of one key. Later ones are `in_backlog`."""


def line(agent: Sql, key: Sql) -> tuple[FromClause, Select[Any]]:
    """The runs of the line, and their ids in its order, which only `ix_chamvi_runs_line` can give."""
    run = RUNS.alias()
    query = select(run.c.id).where(
        run.c.agent == agent, run.c.concurrency_key == key, run.c.status.in_(UNFINISHED)
    )
    return run, query.order_by(run.c.status == "queued", run.c.created_at, run.c.id).correlate_except(run)


def first_in_line(agent: Sql, key: Sql) -> Sql:
    return line(agent, key)[1].limit(1).scalar_subquery()


def is_backed_up(agent: Sql, key: Sql) -> Sql:
    """Whether the line is long, or is behind an active run."""
    run, query = line(agent, key)
    front = query.with_only_columns(run.c.status).limit(LONG_LINE).subquery("front")
    return select(
        (func.count() == LONG_LINE) | (func.count().filter(front.c.status != "queued") > 0)
    ).scalar_subquery()


def next_active(agent: Sql, key: Sql, is_due: Callable[[FromClause], Sql]) -> Sql:
    """The first active run that is due, or NULL while a run holds the key."""
    run, query = line(agent, key)
    # The CASE keeps the estimated cost low and steady. A high one would make the server use its JIT compiler.
    due = query.where((run.c.status == "queued").self_group().op("<")(true()), case((is_due(run), true())))
    holder = RUNS.alias()
    held = select(true()).where(holder.c.agent == agent, holder.c.concurrency_key == key, holder.c.holds_key)
    return case(
        (held.correlate_except(holder).limit(1).scalar_subquery(), null()),
        else_=due.limit(1).scalar_subquery(),
    )
