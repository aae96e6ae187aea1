"""The limit on an agent's live claims.

Whoever adds a live claim first writes the limit's row, and then counts in a later statement. Renewals take no
such lock. So a count marks each expired claim that it leaves out as lapsed, and a renewal that was already on
its way, with an earlier time, finds the mark. A claim whose row is locked cannot be marked, and counts.
"""

from typing import Any, Final

from sqlalchemy import CTE, Select, and_, case, delete, func, select, true, update

from chamvi_store_db.database.execution.statements import read, write
from chamvi_store_db.database.runs.key_lines import TOKEN
from chamvi_store_db.database.sql import (
    LIMITS,
    NOW,
    RUNS,
    Sql,
    among,
    array_of,
    count,
    found,
    listed_id,
    matches,
    param,
    upsert,
)


def has_limit(agent: Sql) -> Sql:
    return found(select(true()).where(LIMITS.c.agent == agent).correlate_except(LIMITS))


def needs_room(run: Any) -> Sql:
    """Whether the claim has run out, and its agent has a limit."""
    is_live = and_(run.c.claim_expires_at > NOW, ~run.c.claim_lapsed)
    return and_(is_live.is_not(True), has_limit(run.c.agent))


def _counted(run: Any, agent: Sql) -> list[Sql]:
    return [
        run.c.agent == agent,
        run.c.status == "running",
        run.c.claim_owner.is_not(None),
        ~run.c.claim_lapsed,
    ]


def _claims(agent: Sql) -> tuple[Any, Select[Any]]:
    """The order is that of `ix_chamvi_runs_by_agent`, and keeps the planner to it."""
    run = RUNS.alias("claimed")
    return run, select(run.c.id).where(*_counted(run, agent)).order_by(
        run.c.created_at, listed_id(run)
    ).correlate_except(run)


def _locked(agents: Select[Any], *, skip: bool) -> Any:
    """Takes those limits' rows, and marks the claims that have run out."""
    limit = LIMITS.alias("wanted")
    free = select(limit.c.agent).where(
        among(limit.c.agent, array_of(agents)), *((limit.c.running > 0,) if skip else ())
    )
    free = free.with_for_update(key_share=True, skip_locked=skip)
    locked = (
        update(LIMITS)
        .where(among(LIMITS.c.agent, array_of(free)))
        .values(locked_by=TOKEN)
        .returning(LIMITS.c.agent)
        .cte("locked")
    )
    run, claims = _claims(locked.c.agent)
    expired = (
        claims.where(run.c.claim_expires_at <= NOW)
        .with_for_update(key_share=True, skip_locked=True)
        .lateral("expired")
    )
    return (
        update(RUNS)
        .where(among(RUNS.c.id, array_of(select(expired).join_from(locked, expired, true()))))
        .values(claim_lapsed=True)
        .add_cte(locked)
    )


def try_lock(agents: Select[Any]) -> Any:
    """For a claim, which passes over an agent rather than wait for it."""
    return _locked(agents, skip=True)


def rooms(agents: Select[Any]) -> CTE:
    """How many more claims each of those agents with a limit may have. None, unless its row is ours."""
    in_use = count(_claims(LIMITS.c.agent)[1].lateral("claims"))
    room = case((LIMITS.c.locked_by == TOKEN, func.greatest(LIMITS.c.running - in_use, 0)), else_=0)
    return (
        select(LIMITS.c.agent, room.label("room"))
        .where(among(LIMITS.c.agent, array_of(agents)))
        .cte("rooms")
        .prefix_with("MATERIALIZED")
    )


LOCK: Final = write(lambda: _locked(select(param(LIMITS.c.agent)), skip=False))
ROOM: Final = read(lambda: select(rooms(select(param(LIMITS.c.agent))).c.room))
SET: Final = write(lambda: upsert(LIMITS))
REMOVE: Final = write(lambda: delete(LIMITS).where(*matches(LIMITS, "agent")))
LIST: Final = read(lambda: select(LIMITS.c.agent, LIMITS.c.running).order_by(LIMITS.c.agent))
