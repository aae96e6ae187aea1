"""A `Change` as a conditional UPDATE. Changes of one shape share a statement."""

from typing import Any

from sqlalchemy import and_, case, or_, update

from chamvi_store_db.database.base import scope_gate
from chamvi_store_db.database.execution.statements import Statement, variants
from chamvi_store_db.database.sql import RUNS, Sql, matches, param, readables, unindexed
from chamvi_store_db.rows.guards import Change, Condition
from chamvi_store_db.rows.runs import RunRow

Shape = tuple[Condition, ...]

RUN_COLUMNS = readables(RUNS, "holds_key", "in_backlog")


def bind(guard: tuple[Condition, ...], prefix: str, params: dict[str, object]) -> Shape:
    """Moves the conditions' values into `params`, and gives the rest. Statuses are few, so they stay."""
    shape = []
    for column, operator, value in guard:
        if operator != "in":
            params[f"{prefix}_{column}"], value = value, None
        shape.append((column, operator, value))
    return tuple(shape)


def conditions(shape: Shape, prefix: str) -> list[Sql]:
    result = []
    for name, operator, statuses in shape:
        column, value = RUNS.c[name], param(RUNS.c[name], f"{prefix}_{name}")
        condition: Any
        match operator:
            case "in":
                condition = unindexed(column.in_(statuses)) if statuses else column.is_(None)
            case "is":
                condition = column == value
            case "after":
                condition = column > value
            case "unset or after":
                condition = or_(column.is_(None), column > value)
            case "unset or by":
                condition = or_(column.is_(None), column <= value)
        result.append(condition)
    return result


@variants()
def _update(
    guard: Shape,
    columns: tuple[str, ...],
    branch: tuple[Shape, tuple[str, ...], tuple[str, ...]] | None,
    bound: bool,
    whole: bool,
) -> Any:
    values: dict[str, Sql] = {name: param(RUNS.c[name]) for name in columns}
    if branch:
        when, then, otherwise = branch
        for name in dict.fromkeys(then + otherwise):
            column, default = RUNS.c[name], values.get(name, RUNS.c[name])
            values[name] = case(
                (and_(*conditions(when, "when")), param(column, f"then_{name}") if name in then else default),
                else_=param(column, f"else_{name}") if name in otherwise else default,
            )
    # An UPDATE that waits for the row tests its guard and its branch again on what the holder left.
    return (
        update(RUNS)
        .where(*matches(RUNS, "id"), *conditions(guard, "if"), *scope_gate(bound))
        .values(values)
        .returning(*(RUN_COLUMNS if whole else [RUNS.c.id]))
    )


def conditional_update(
    id: str | None, change: Change, whole: bool
) -> tuple[Statement[RunRow], dict[str, object]]:
    params: dict[str, object] = {"id": id, **change.columns}
    branch = None
    if change.branch:
        when, then, otherwise = change.branch
        branch = bind(when, "when", params), tuple(then), tuple(otherwise)
        params |= {f"then_{name}": value for name, value in then.items()}
        params |= {f"else_{name}": value for name, value in otherwise.items()}
    guard, bound = bind(change.guard, "if", params), bool(params.get("conversation_scope_id"))
    return _update(guard, tuple(sorted(change.columns)), branch, bound, whole), params
