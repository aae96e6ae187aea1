"""`queue.cancel` on PostgreSQL."""

from typing import Any, Final

from sqlalchemy import select, true, update

from chamvi_store_db.database.execution.commands import Afterwards
from chamvi_store_db.database.execution.executor import Executor, Params
from chamvi_store_db.database.execution.statements import Statement, read, variants
from chamvi_store_db.database.runs import families, key_lines, waits
from chamvi_store_db.database.runs.results import bounded_columns
from chamvi_store_db.database.runs.table import new_token
from chamvi_store_db.database.runs.updates import Shape, assignments, bind, conditions
from chamvi_store_db.database.sql import IDS, RUNS, Sql, among, found, matches, param
from chamvi_store_db.repositories.queue.transitions import Cancel


def _has_children() -> Sql:
    return found(families.children_of(param(RUNS.c.id)).with_only_columns(true()))


@variants()
def _apply(shape: Shape, alone: bool) -> Any:
    """If `alone`, the run is left as it is unless it has no children."""
    where = [
        among(RUNS.c.id, IDS),
        *conditions(shape),
        key_lines.is_locked(),
        *([~_has_children()] if alone else []),
    ]
    return update(RUNS).where(*where).values(assignments(shape))


_RESULT: Final = read(
    lambda: select(
        *bounded_columns(RUNS), (_has_children() | ~key_lines.is_locked()).label("needs_more")
    ).where(*matches(RUNS, "id"))
)


def _cancel(
    executor: Executor,
    id: str | None,
    ids: list[str | None],
    cancel: Cancel,
    token: int,
    then: Afterwards,
    alone: bool,
) -> list[Any]:
    params: dict[str, object] = {"id": id, "ids": ids, "token": token, "now": cancel.end.now}
    calls: list[tuple[Statement[Any], Params]] = [(key_lines.lock("the runs'"), params)]
    calls += [(families.LOCK, params)] if alone else []
    for change in cancel:
        own = dict(params)
        calls.append((_apply(bind(change, own), alone), own))
    calls += [(each, params) for each in (waits.wake("ids"), _RESULT, key_lines.settle("the runs'"))]
    return _RESULT.named(executor.run_together(*calls, then=then)[-2])


def cancel_family(
    executor: Executor, id: str | None, cancel: Cancel, then: Afterwards
) -> tuple[list[Any], list[str]]:
    """The run's row, if it is stored, and its family's ids. With no children, it takes one round trip."""
    token = new_token()
    rows = _cancel(executor, id, [id], cancel, token, then, alone=True)
    if id is None or not rows or not rows[0]["needs_more"]:
        return rows, []

    def with_children(transaction: Executor) -> tuple[list[Any], list[str]]:
        family = list(families.lock_family(transaction, "id", id, [id], token))
        return _cancel(transaction, id, [*family], cancel, token, then, alone=False), family

    return executor.transact(with_children, then=then)
