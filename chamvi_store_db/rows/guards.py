"""A guarded change to one run, as data. The rules build these, and each backend applies them atomically."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from chamvi_store_db.errors import InvalidRunStateError, quoted
from chamvi_store_db.rows.runs import RunColumns

Operator = Literal["is", "in", "after", "unset or after", "unset or by"]
Condition = tuple[str, Operator, Any]
"""A column, an operator and a value."""


class Branch(NamedTuple):
    """Columns that depend on the stored run. They are set after the change's own."""

    when: tuple[Condition, ...]
    then: RunColumns
    otherwise: RunColumns


class Change(NamedTuple):
    guard: tuple[Condition, ...]
    columns: RunColumns
    branch: Branch | None = None


def passes(row: Mapping[str, Any], conditions: tuple[Condition, ...]) -> bool:
    return all(_passes(row[column], operator, value) for column, operator, value in conditions)


def _passes(stored: Any, operator: Operator, value: Any) -> bool:
    if stored is None:
        return operator.startswith("unset")
    if operator == "is":
        return bool(stored == value)
    if operator == "in":
        return stored in value
    return bool(stored <= value if operator == "unset or by" else stored > value)


def refusal(run_id: str, guard: tuple[Condition, ...], row: Mapping[str, Any] | None) -> InvalidRunStateError:
    """Says why `guard` failed, from a later look at the run."""
    return InvalidRunStateError(f"run {quoted(run_id)} {_reason(guard, row)}", run_id=run_id)


def _reason(guard: tuple[Condition, ...], row: Mapping[str, Any] | None) -> str:
    if row is None:
        return "is no longer stored"
    for column, operator, expected in guard:
        actual = row[column]
        if column == "available_at":
            if actual is not None:
                return "can no longer be answered: its wait has timed out"
        elif not _passes(actual, operator, expected):
            if column == "status":
                return f"is {actual}, expected {' or '.join(expected) or 'no status at all'}"
            have = "none" if actual is None else quoted(actual)
            want = "one that could not be stored" if expected is None else quoted(expected)
            return f"has {column.replace('_', ' ')} {have}, expected {want}"
    return "was not in the expected state, and has changed again since"
