"""The statements of `claim_next`.

The index `ix_chamvi_runs_due` falls into lanes: one for each agent and priority, and apart from it one for
the runs that are timed. A claim skips from lane to lane, and reads only the front of those that have a due
run. What is blocked or finished is not in the index, and what is running or scheduled is at a lane's far end.
"""

from typing import Any, Final, Literal, NamedTuple

from sqlalchemy import (
    CTE,
    FromClause,
    Select,
    Text,
    case,
    cast,
    false,
    func,
    literal,
    literal_column,
    or_,
    select,
    true,
    tuple_,
    update,
)

from chamvi_store_db import limits
from chamvi_store_db.database.execution.statements import read, variants
from chamvi_store_db.database.queue import agent_limits
from chamvi_store_db.database.runs.results import RESULT_BYTES, RETURNED, bounded_columns
from chamvi_store_db.database.sql import (
    LIMIT,
    NOW,
    RUNS,
    Sql,
    among,
    array_of,
    array_param,
    count,
    found,
    param,
    readable,
)
from chamvi_store_db.repositories.queue.transitions import STARTED

Lanes = Literal["all", "of agents", "remembered"]
PLACE: Final = ("agent", "priority", "timed", "due_at", "arrival")
"""A place in the index. The first three name a lane."""


class Shape(NamedTuple):
    lanes: Lanes
    limited: bool
    """It follows `lock_limits`. Otherwise it takes nothing if it meets a limit."""
    admitted: bool
    """It passes over the keys in `passed_over`. Otherwise it takes nothing if a run for later is due."""


def _lanes(kind: Lanes) -> CTE:
    """The place of the first run in each lane."""
    if kind == "remembered":
        arrays = func.unnest(*(array_param(RUNS.c[name], f"lane_{name}") for name in PLACE))
        return select(arrays.table_valued(*PLACE).render_derived("lane")).cte("lanes")
    run = RUNS.alias("run")
    place = [run.c[name] for name in PLACE]
    first = select(*place).where(run.c.due_at.is_not(None)).order_by(*place).limit(1).correlate_except(run)
    if kind == "all":
        lanes = select(first.subquery("first")).cte("lanes", recursive=True)
        beyond = [tuple_(*place[:3]) > tuple_(*list(lanes.c)[:3])]
    else:
        agent = func.unnest(array_param(RUNS.c.agent, "agents")).table_valued("name").render_derived("agent")
        firsts = first.where(run.c.agent == agent.c.name).lateral("first")
        lanes = select(firsts).join_from(agent, firsts, true()).cte("lanes", recursive=True)
        beyond = [run.c.agent == lanes.c.agent, tuple_(*place[1:3]) > tuple_(lanes.c.priority, lanes.c.timed)]
    following = first.where(*beyond).lateral("following")
    return lanes.union_all(select(following).join_from(lanes, following, true()))


def _has_due_run(lanes: FromClause) -> Sql:
    return or_(~lanes.c.timed, lanes.c.due_at <= NOW)


def _in_lane(run: FromClause, lanes: FromClause) -> Select[Any]:
    from_its_front = tuple_(run.c.due_at, run.c.arrival) >= tuple_(lanes.c.due_at, lanes.c.arrival)
    same_lane = (run.c[name] == lanes.c[name] for name in PLACE[:3])
    query = select(run.c.id, *(run.c[name] for name in PLACE)).where(
        *same_lane, run.c.due_at.is_not(None), from_its_front
    )
    return query.order_by(run.c.due_at, run.c.arrival).correlate_except(run)


def _fronts(lanes: CTE, most: Sql, shape: Shape) -> Select[Any]:
    """The first due runs of each lane, locked. The lock tests again a run that has just changed."""
    run = RUNS.alias("run")
    where = [
        run.c.due_at <= case((lanes.c.timed, NOW), else_=literal_column("'infinity'")),
        or_(run.c.claim_expires_at.is_(None), run.c.claim_expires_at <= NOW),
    ]
    if shape.admitted:
        where.append(
            among(run.c.concurrency_key, array_param(run.c.concurrency_key, "passed_over")).is_not(True)
        )
    front = (
        _in_lane(run, lanes)
        .where(*where)
        .limit(most)
        .with_for_update(key_share=True, skip_locked=True)
        .lateral("front")
    )
    return select(front).join_from(lanes, front, true()).where(_has_due_run(lanes))


def _by_priority(lanes: CTE, shape: Shape) -> Select[Any]:
    """Goes down from the highest priority, and locks nothing at a level that it does not need."""
    each_level = (
        select(lanes.c.priority).where(_has_due_run(lanes)).distinct().order_by(lanes.c.priority.desc())
    )
    level = each_level.subquery("level")
    fronts = _fronts(lanes, LIMIT, shape).where(lanes.c.priority == level.c.priority).correlate(level)
    oldest = (
        fronts.order_by(fronts.selected_columns.due_at, fronts.selected_columns.arrival)
        .limit(LIMIT)
        .lateral("oldest")
    )
    return select(oldest).join_from(level, oldest, true()).limit(LIMIT)


def _within_limits(lanes: CTE, shape: Shape) -> Select[Any]:
    rooms = agent_limits.rooms(select(lanes.c.agent).where(_has_due_run(lanes)))

    def room(source: FromClause) -> Sql:
        return func.least(
            LIMIT,
            select(rooms.c.room).where(rooms.c.agent == source.c.agent).correlate(source).scalar_subquery(),
        )

    def order(source: FromClause) -> list[Sql]:
        return [source.c.priority.desc(), source.c.due_at, source.c.arrival]

    fronts = _fronts(lanes, room(lanes), shape).subquery("fronts")
    number = func.row_number().over(partition_by=fronts.c.agent, order_by=order(fronts))
    ranked = select(fronts, number.label("number")).subquery("ranked")
    return select(ranked).where(ranked.c.number <= room(ranked)).order_by(*order(ranked)).limit(LIMIT)


def _come_due() -> Select[Any]:
    run = RUNS.alias("later")
    return (
        select(run.c.id, run.c.concurrency_key)
        .where(run.c.key_place == "later", run.c.available_at <= NOW)
        .order_by(run.c.available_at)
    )


@variants()
def claim(shape: Shape) -> Any:
    """A row for each run taken, or one with no run. Each says whether a limit or a run for later was met."""
    lanes = _lanes(shape.lanes)
    has_limit = found(select(true()).select_from(lanes).where(agent_limits.has_limit(lanes.c.agent)))
    come_due = false() if shape.admitted else found(_come_due().with_only_columns(true()))
    met = select(has_limit.label("met_limit"), come_due.label("met_later")).cte("met")
    stopped = select(
        met.c.met_later if shape.limited else met.c.met_later | met.c.met_limit
    ).scalar_subquery()
    chosen = (_within_limits if shape.limited else _by_priority)(lanes, shape)
    taken = chosen.where(~stopped).cte("taken").prefix_with("MATERIALIZED")
    run, expires_at = RUNS.c, param(RUNS.c.claim_expires_at)
    share = select(literal(RESULT_BYTES).op("/")(func.greatest(count(taken), 1)).label("bytes")).cte("share")
    share = share.prefix_with("MATERIALIZED")
    claimed = (
        update(RUNS)
        .where(among(run.id, array_of(select(taken.c.id))))
        .values(
            **STARTED,
            claim_owner=param(run.claim_owner).concat(cast(run.arrival, Text)),
            claim_expires_at=expires_at,
            claim_floor=expires_at,
            claim_lapsed=False,
            started_at=func.coalesce(run.started_at, NOW),
            updated_at=NOW,
            lost_claims=case((run.status == "running", run.lost_claims + 1), else_=0),
            attempts=func.least(run.attempts, limits.INT32 - 1) + 1,
        )
        .returning(*RETURNED)
        .cte("claimed")
    )
    both = claimed.join(taken, claimed.c.id == taken.c.id, full=True)  # a full join is hashed, never looped
    place = taken.c.timed, readable(taken.c.due_at), taken.c.arrival
    columns = bounded_columns(claimed, share.c.bytes)
    return select(met, *columns, *place).select_from(met.join(share, true()).outerjoin(both, true()))


@variants()
def lock_limits(kind: Lanes) -> Any:
    lanes = _lanes(kind)
    return agent_limits.try_lock(select(lanes.c.agent).where(_has_due_run(lanes)))


COME_DUE: Final = read(
    lambda: (
        (query := _come_due())
        .where(
            ~among(query.selected_columns.concurrency_key, array_param(RUNS.c.concurrency_key, "passed_over"))
        )
        .limit(LIMIT)
    )
)


def _any_due() -> Any:
    """It walks the agents' timed runs. Citus refuses `_lanes` in a statement over several schemas."""
    run = RUNS.alias("run")
    due = select(true()).where(
        among(run.c.agent, array_param(RUNS.c.agent, "agents")),
        run.c.due_at <= NOW,
        or_(run.c.claim_expires_at.is_(None), run.c.claim_expires_at <= NOW),
    )
    in_order = due.order_by(*(run.c[name] for name in PLACE))
    return select(or_(found(in_order), found(_come_due().with_only_columns(true()))).label("is_due"))


ANY_DUE: Final = read(_any_due)


@variants(reads=True)
def outlook(kind: Lanes) -> Any:
    """Whether a run is due now, and when the next one will be."""
    lanes, run, later = _lanes(kind), RUNS.alias("run"), RUNS.alias("later")
    # A running run's `due_at` can be before its lease ends, so a lane's first need not be the next.
    due_at = case((run.c.timed, func.greatest(run.c.due_at, run.c.claim_expires_at)), else_=NOW).label("at")
    front = (
        _in_lane(run, lanes)
        .with_only_columns(due_at)
        .limit(case((lanes.c.timed, 100), else_=1))
        .lateral("front")
    )
    first_later = select(func.min(later.c.available_at)).where(later.c.key_place == "later").scalar_subquery()
    times = select(front).join_from(lanes, front, true()).union_all(select(first_later)).subquery("times")
    upcoming = func.min(times.c.at).filter(times.c.at > NOW)
    return select(
        func.bool_or(times.c.at <= NOW).label("overdue"), func.timezone("UTC", upcoming).label("next_due")
    )
