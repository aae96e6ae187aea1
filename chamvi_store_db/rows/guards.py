"""A guarded change to one run, as data. The rules build these, and each backend applies them atomically."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any, Literal, NamedTuple

from chamvi_store_db.errors import InvalidRunStateError, quoted
from chamvi_store_db.rows.runs import RunColumns
from chamvi_store_db.rows.times import utc

Operator = Literal[
    "is", "same as", "in", "not true", "after", "unset or after", "unset or by", "unset or holds", "idle at"
]
"""`same as` takes `None` for a value like any other. `idle at` holds unless a live worker runs the run."""
Condition = tuple[str, Operator, Any]
"""A column, an operator and a value."""
Guard = tuple[Condition, ...]


class Change(NamedTuple):
    guard: Guard
    columns: RunColumns
    now: datetime
    moves: bool = False
    """Whether it can end the run or alter its place in a key's line, which concerns other runs."""
    is_retry: bool = False
    """Whether it adds 1 to `retries`."""

    @property
    def half_lease(self) -> datetime | None:
        """The middle of the lease that this sets. A `claim_floor` before that moves up to the lease's end."""
        expires_at = self.columns.get("claim_expires_at")
        return None if expires_at is None else self.now + (expires_at - self.now) / 2


def passes(row: Mapping[str, Any], guard: Guard) -> bool:
    return all(_holds(row, *condition) for condition in guard)


def _holds(row: Mapping[str, Any], column: str, operator: Operator, value: Any) -> bool:
    stored = row[column]
    match operator:
        case "is":
            return stored is not None and bool(stored == value)
        case "same as":
            return bool(stored == value)
        case "in":
            return stored in value
        case "not true":
            return not stored
        case "after":
            return stored is not None and utc(stored) > value
        case "unset or after":
            return stored is None or utc(stored) > value
        case "unset or by":
            return stored is None or utc(stored) <= value
        case "unset or holds":
            return stored is None or set(stored) >= set(value)
        case "idle at":
            return row["status"] != "running" or _holds(row, column, "unset or by", value)


def refusal(run_id: str, guard: Guard, row: Mapping[str, Any] | None) -> InvalidRunStateError:
    """Says why `guard` failed, from a later look at the run."""
    return InvalidRunStateError(f"run {quoted(run_id)} {_reason(guard, row)}", run_id=run_id)


def _reason(guard: Guard, row: Mapping[str, Any] | None) -> str:
    if row is None:
        return "is no longer stored"
    for column, operator, expected in guard:
        if _holds(row, column, operator, expected):
            continue
        actual = row[column]
        if column == "available_at":
            return "can no longer be answered: its wait has timed out"
        if column == "status":
            return f"is {actual}, expected {' or '.join(expected) or 'no status at all'}"
        have = "none" if actual is None else quoted(actual)
        want = "one that could not be stored" if expected is None else quoted(expected)
        return f"has {column.replace('_', ' ')} {have}, expected {want}"
    return "was not in the expected state, and has changed again since"
