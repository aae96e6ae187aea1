"""Runs that wait for other runs.

`pause_for` first marks and locks the runs that it names. So a call that ends one either commits before they
are counted, or finds the mark and goes on to `wake`, which starts late enough to see the wait.
"""

from collections.abc import Mapping
from typing import Any, Final, Literal

from sqlalchemy import and_, case, func, select, true, update
from sqlalchemy.dialects.postgresql import insert

from chamvi_store_db.database.calls import of_each, of_first
from chamvi_store_db.database.execution.statements import variants, write
from chamvi_store_db.database.runs.results import RETURNED, bounded_columns
from chamvi_store_db.database.runs.updates import Shape, assignments, conditions
from chamvi_store_db.database.sql import (
    IDS,
    NOW,
    RUNS,
    WAITS,
    Sql,
    among,
    array_of,
    constant,
    count,
    each,
    found,
    matches,
    param,
    unindexed,
)
from chamvi_store_db.records.runs import TERMINAL, UNFINISHED
from chamvi_store_db.repositories.queue.transitions import WOKEN


def _woken_if(over: Sql, values: Mapping[str, Sql]) -> dict[str, Sql]:
    return {
        name: case((over, constant(value)), else_=values.get(name, RUNS.c[name]))
        for name, value in WOKEN.items()
    }


def _locked_unfinished(*, marked: bool) -> Any:
    run = RUNS.alias("named")
    query = select(run.c.id, run.c.agent, run.c.concurrency_key).where(
        unindexed(run.c.status.in_(UNFINISHED))
    )
    query = query.where(run.c.awaited) if marked else query
    return each(IDS, lambda id: query.where(run.c.id == id).with_for_update(key_share=True))


def _mark() -> Any:
    """It writes even a run that is marked, so that an older snapshot cannot end it and miss this wait."""
    named = _locked_unfinished(marked=False).subquery("named")
    return update(RUNS).where(among(RUNS.c.id, array_of(select(named.c.id)))).values(awaited=True)


MARK: Final = write(_mark)


@variants()
def pause_for(shape: Shape) -> Any:
    """Follows `MARK`. An unfinished run with no mark was not there for it, and so counts as gone."""
    pending = _locked_unfinished(marked=True).cte("pending").prefix_with("MATERIALIZED")
    left, values = count(pending), assignments(shape)
    behind = select(true()).where(
        pending.c.agent == RUNS.c.agent, pending.c.concurrency_key == RUNS.c.concurrency_key
    )
    paused = (
        update(RUNS)
        .where(*matches(RUNS, "id"), *conditions(shape), ~found(behind.correlate(RUNS)))
        .values(values | _woken_if(left == 0, values) | {"waits_left": left})
        .returning(*RETURNED)
        .cte("paused")
    )
    named = func.unnest(IDS).table_valued("id").render_derived("named")
    is_pending = named.c.id.in_(select(pending.c.id))
    rows = select(paused.c.id, named.c.id, param(RUNS.c.wait_id), is_pending).join_from(paused, named, true())
    noted = insert(WAITS).from_select(list(WAITS.c), rows)
    replaced = {name: noted.excluded[name] for name in ("wait_id", "pending")}
    return select(*bounded_columns(paused)).add_cte(
        noted.on_conflict_do_update(index_elements=list(WAITS.primary_key), set_=replaced).cte("noted")
    )


@variants()
def wake(source: Literal["id", "ids", "each call's id"]) -> Any:
    """Counts down in each run that waits for one of those, if that has ended."""
    run, id = RUNS.alias("run"), param(RUNS.c.id)
    which = run.c.id == id if source == "id" else among(run.c.id, IDS if source == "ids" else of_each(id))
    ended = select(run.c.id).where(which, run.c.awaited, unindexed(run.c.status.in_(TERMINAL)))
    settled = (
        update(WAITS)
        .where(among(WAITS.c.awaited_id, array_of(ended)), WAITS.c.pending)
        .values(pending=False)
        .returning(WAITS.c.waiter_id, WAITS.c.wait_id)
        .cte("settled")
    )
    fewer = count(settled, settled.c.waiter_id == RUNS.c.id, settled.c.wait_id == RUNS.c.wait_id).correlate(
        RUNS
    )
    over = RUNS.c.waits_left == fewer
    return (
        update(RUNS)
        .where(
            among(RUNS.c.id, array_of(select(settled.c.waiter_id))),
            unindexed(and_(RUNS.c.status == "waiting", fewer > 0)),
        )
        .values(
            waits_left=RUNS.c.waits_left - fewer,
            updated_at=case(
                (over, of_first(NOW) if source == "each call's id" else NOW), else_=RUNS.c.updated_at
            ),
            **_woken_if(over, {}),
        )
    )
