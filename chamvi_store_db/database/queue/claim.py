"""The statement of `claim_next`.

Due runs come from three places, each read in order through an index that holds little else: runs with no
time set, runs whose time has come, and the first in line of each key that has a backlog.
"""

from typing import Any

from sqlalchemy import (
    FromClause,
    Select,
    Text,
    and_,
    case,
    cast,
    func,
    or_,
    select,
    true,
    tuple_,
    union_all,
    update,
)

from chamvi_store_db import limits
from chamvi_store_db.database.execution.statements import Statement, variants
from chamvi_store_db.database.runs import key_lines
from chamvi_store_db.database.runs.updates import RUN_COLUMNS
from chamvi_store_db.database.sql import LIMIT, NOW, RUNS, Sql, among, array_param, param, unindexed
from chamvi_store_db.records.runs import UNFINISHED
from chamvi_store_db.repositories.queue import STARTED

# Hidden from the planner, which would otherwise prefer to plan each call anew, at three times the cost.
_NOW = select(NOW).scalar_subquery()
_LIMIT = select(LIMIT).scalar_subquery()


def _unclaimed(run: FromClause) -> Sql:
    return or_(run.c.claim_expires_at.is_(None), run.c.claim_expires_at <= _NOW)


def _ready(run: FromClause) -> Sql:
    return and_(run.c.status.in_(("queued", "running", "interrupted")), run.c.available_at.is_(None))


def _timed(run: FromClause) -> Sql:
    return and_(run.c.status.in_(UNFINISHED), run.c.available_at <= _NOW)


def _is_due(run: FromClause) -> Sql:
    return and_(_unclaimed(run), or_(_ready(run), _timed(run)))


def _may_take_key(run: FromClause) -> Sql:
    agent, key = run.c.agent, run.c.concurrency_key
    return case(
        (or_(key.is_(None), run.c.holds_key), true()),
        (run.c.status == "queued", run.c.id == key_lines.first_in_line(agent, key)),
        else_=run.c.id == key_lines.next_active(agent, key, _is_due),
    )


def _first(run: FromClause, due: Sql, bound: int, *where: Sql) -> Select[Any]:
    """The lock tests `where` again on a run that changed since the snapshot, and passes over a locked one."""
    query = select(run.c.id, due.label("due")).where(*where).order_by(due, run.c.id).limit(bound)
    locked = query.with_for_update(key_share=True, skip_locked=True).correlate_except(run)
    return select(locked.lateral()).limit(_LIMIT)


def _by_age(timed: bool, bound: int, agents: Sql | None) -> Select[Any]:
    run = RUNS.alias("run")
    lane, due = (_timed(run), run.c.available_at) if timed else (_ready(run), run.c.created_at)
    where = lane, ~run.c.in_backlog, _unclaimed(run), _may_take_key(run)
    if agents is None:
        return select(_first(run, due, bound, *where).subquery())
    agent = func.unnest(agents).table_valued("name").render_derived("agent")
    firsts = _first(run, due, bound, run.c.agent == agent.c.name, *where).lateral()
    return select(firsts).join_from(agent, firsts, true())


def _due_at(run: FromClause) -> Sql:
    return func.coalesce(run.c.available_at, run.c.created_at)


def _takeable(run: FromClause) -> Sql:
    return unindexed(and_(run.c.in_backlog, _is_due(run)))


def _from_backlog(agents: Sql | None) -> Select[Any]:
    """Skips from key to key, so a long line costs what a short one does."""
    run = RUNS.alias("run")
    pair = run.c.agent, run.c.concurrency_key
    first_key = select(*pair).where(run.c.in_backlog).order_by(*pair).limit(1)
    keys = select(first_key.subquery()).cte("keys", recursive=True)
    following = first_key.where(tuple_(*pair) > tuple_(*keys.c)).lateral("following")
    keys = keys.union_all(select(following).join_from(keys, following, true()))
    member, line = key_lines.line(keys.c.agent, keys.c.concurrency_key)
    facts = _takeable(member).label("takeable"), _due_at(member).label("due")
    head = line.add_columns(*facts).limit(1).lateral("head")
    heads = select(head.c.id, head.c.due).join_from(keys, head, true()).where(head.c.takeable)
    if agents is not None:
        heads = heads.where(among(keys.c.agent, agents))
    # They are sorted before any is locked, so that no more are locked than are wanted.
    ordered = heads.order_by(head.c.due, head.c.id).offset(0).subquery("ordered")
    again = select(run.c.id, _due_at(run).label("due")).where(run.c.id == ordered.c.id, _takeable(run))
    lock = again.with_for_update(key_share=True, skip_locked=True).lateral("locked")
    first = select(lock).join_from(ordered, lock, true()).order_by(ordered.c.due, ordered.c.id).limit(_LIMIT)
    return select(first.subquery())


def claim_next(limit: int, by_agent: bool) -> Statement[Any]:
    """The planner needs a constant near the limit. Rounding it up keeps the number of statements small."""
    return _claim_next(min(16 ** -(-(limit - 1).bit_length() // 4), limits.INT64), by_agent)


@variants()
def _claim_next(bound: int, by_agent: bool) -> Any:
    agents = array_param(RUNS.c.agent, "agents") if by_agent else None
    found = union_all(_by_age(False, bound, agents), _by_age(True, bound, agents), _from_backlog(agents))
    due = found.subquery("due")
    order = due.c.due, due.c.id
    picked = (
        select(due.c.id, func.row_number().over(order_by=order).label("n")).order_by(*order).limit(_LIMIT)
    )
    taken = picked.cte("taken").prefix_with("MATERIALIZED")
    expected_to_be_few = taken.c.n + 0 == taken.c.n  # always true, but keeps the join on the primary key
    # Two workers whose snapshots differ can each see a run of one key as first in line. The unique index on
    # `holds_key` then refuses the second.
    return (
        update(RUNS)
        .where(RUNS.c.id == taken.c.id, expected_to_be_few)
        .values(
            **STARTED,
            claim_owner=param(RUNS.c.claim_owner).concat(cast(taken.c.n, Text)),
            claim_expires_at=param(RUNS.c.claim_expires_at),
            started_at=func.coalesce(RUNS.c.started_at, NOW),
            updated_at=NOW,
            attempts=func.least(RUNS.c.attempts, 2**31 - 2) + 1,
            holds_key=RUNS.c.concurrency_key.is_not(None),
        )
        .returning(taken.c.n, *RUN_COLUMNS)
    )
