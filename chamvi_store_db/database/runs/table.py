"""Writing runs on PostgreSQL, with their keys' lines and the runs that wait for them."""

import functools
import secrets
from collections.abc import Mapping
from typing import Any, Final

from msgspec import Struct
from sqlalchemy import FromClause, and_, case, select, true
from sqlalchemy.dialects.postgresql import insert

from chamvi_store_db.database.base import known_scope, scope_gate
from chamvi_store_db.database.execution.batches import Call
from chamvi_store_db.database.execution.commands import Tuples
from chamvi_store_db.database.execution.executor import Executor, Params
from chamvi_store_db.database.execution.statements import Statement, qualified, read, variants
from chamvi_store_db.database.runs import key_lines, updates, waits
from chamvi_store_db.database.runs.results import GET, RETURNED_NAMES, completed
from chamvi_store_db.database.sql import RUNS, Sql, found, param, params
from chamvi_store_db.database.wakeups import DatabaseWakeups
from chamvi_store_db.models.runs import ARRIVALS
from chamvi_store_db.records.runs import TERMINAL, UNFINISHED
from chamvi_store_db.repositories.run_table import RunTable, Ties, may_wake, not_found
from chamvi_store_db.rows.conversation_checks import unknown_scope
from chamvi_store_db.rows.guards import Change
from chamvi_store_db.rows.runs import GIVEN_COLUMNS, RunRow

_SCOPE: Final = read(known_scope)


def new_token() -> int:
    return secrets.randbits(63)


def insert_run(values: Mapping[str, Sql], *where: Sql) -> Any:
    """Inserts a row of parameters, or of `values` where they name a column. `arrival` is drawn as it runs.

    Read other rows only in CTEs that are not inlined, or Citus draws it from another node's range.
    """
    row = params(RUNS, GIVEN_COLUMNS) | dict(values)
    return insert(RUNS).from_select(list(row), select(*row.values()).where(*where))


def place_in(line: FromClause, *also: Sql) -> Sql:
    """A run that finds its line free is first at once, which spares `settle` a second version of its row."""
    place, first = param(RUNS.c.key_place), key_lines.front(line, "first").with_only_columns(true())
    return case((and_(place == "behind", *also, ~found(first)), "first"), else_=place).label("key_place")


def joining(keyed: bool) -> dict[str, Sql]:
    if not keyed:
        return {}
    line = select(*key_lines.given_line()).subquery("line")
    apart = select(place_in(line)).select_from(line).cte("place").prefix_with("MATERIALIZED")
    return {"key_place": select(apart).scalar_subquery()}


@variants()
def _insert(keyed: bool, bound: bool) -> Any:
    gate = scope_gate(bound)
    inserted = (
        insert_run(joining(keyed), *gate)
        .returning(RUNS.c.id)
        .on_conflict_do_nothing(index_elements=["id"])
        .cte("inserted")
    )
    return select(select(inserted.c.id).exists().label("inserted")).where(*gate)


class _Steps(Struct, frozen=True):
    """What decides the statements of a change."""

    shape: updates.Shape
    ties: Ties
    lines: key_lines.Source
    wakes: bool
    arrives: bool


@functools.lru_cache(512)
def _changing(steps: _Steps, many: bool) -> tuple[Statement[Any], tuple[Statement[Any], ...]]:
    """The statement that changes the run, and all that go together."""
    statements = [main := updates.change_run(steps.shape, steps.ties, many)]
    if steps.arrives:
        statements.insert(0, updates.arrive_anew(steps.shape, steps.ties))
    if steps.wakes:
        statements.append(waits.wake("each call's id" if many else "id"))
    return main, tuple(key_lines.around(steps.lines, statements, many) if steps.ties.keyed else statements)


class DatabaseRunTable(RunTable):
    wakeups: DatabaseWakeups

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self.in_transaction = executor is not executor.root
        self.wakeups = executor.kept(DatabaseWakeups)

    def insert(self, row: RunRow) -> bool:
        found = self.join_line(_insert(row["key_place"] is not None, bool(row["conversation_scope_id"])), row)
        if not found:
            raise unknown_scope()
        if found[0][0] and row["status"] in UNFINISHED:
            self.announce()
        return bool(found[0][0])

    def join_line(
        self, statement: Statement[Any], params: Params, *, unless_duplicate: bool = False
    ) -> Tuples | None:
        """Runs a statement that inserts the run, under the lock of the line that it joins."""
        statements = [statement]
        if params["key_place"] is not None:
            params = {**params, "token": new_token()}
            statements = key_lines.around("the new run's", statements, False)
        results = self._executor.run_together(
            *((each, params) for each in statements),
            then=self.wakeups.notice,
            unless_duplicate=unless_duplicate,
        )
        return None if results is None else results[statements.index(statement)]

    def get(self, id: str | None) -> RunRow | None:
        return self._executor.row(GET, {"id": id})

    def knows_scope(self, scope_id: str) -> bool:
        return bool(self._executor.run(_SCOPE, {"conversation_scope_id": scope_id}))

    def change_claim(self, id: str | None, change: Change) -> bool:
        params: dict[str, object] = {"id": id}
        return bool(self._executor.run(updates.change_claim(updates.bind(change, params)), params))

    def try_change(self, id: str | None, change: Change, ties: Ties) -> RunRow | None:
        if id is None or any(value is None and operator == "is" for _, operator, value in change.guard):
            return None  # it can match no row, and Citus may fail a write of which it can tell that
        params: dict[str, object] = {"id": id}
        lines: key_lines.Source = "the run's"
        if not change.moves:
            ties = Ties(keyed=False, awaited=False)
        elif "agent" in change.columns or "concurrency_key" in change.columns:
            if (old := self.get(id)) is None:
                return None
            change, lines = _between_lines(old, change, params), "the old and the new"
        shape, status = updates.bind(change, params), change.columns.get("status")
        wakes, arrives = ties.awaited and status in TERMINAL, change.moves and status == "queued"
        if ties.keyed:
            params["token"] = new_token()
        if arrives:
            params["arrivals"] = qualified(self._executor.schema, ARRIVALS.name)
        ends_quietly = status in TERMINAL and not (ties.keyed or ties.awaited or self.wakeups.saw_limits)
        then = self.wakeups.notice if may_wake(change) and not ends_quietly else None
        steps = _Steps(shape, ties, lines, wakes, arrives)

        def alone() -> Tuples:
            main, statements = _changing(steps, False)
            results = self._executor.run_together(*((each, params) for each in statements), then=then)
            return results[statements.index(main)]

        if arrives or lines != "the run's" or shape.binds_scope:
            rows = alone()
        else:
            rows = self._executor.run_grouped(_changing(steps, True)[1], Call(params, (id,), then), alone)
        return self.whole([dict(zip(RETURNED_NAMES, row, strict=True)) for row in rows], change.columns)

    def whole(self, rows: list[Any], written: Mapping[str, object]) -> RunRow | None:
        """The one run that a write returned, if it returned any."""
        if not rows:
            return None
        if not (done := completed(self._executor, rows, written)):
            raise not_found(rows[0]["id"])  # it was deleted this very moment
        return done[0]


def _between_lines(old: Mapping[str, Any], change: Change, params: dict[str, object]) -> Change:
    """Names the line that the run leaves and the one that it joins, and guards against a move since."""
    new = {**old, **change.columns}
    for name in ("agent", "concurrency_key"):
        params[f"old_{name}"], params[f"new_{name}"] = old[name], new[name]
        change = change._replace(guard=(*change.guard, (name, "same as", old[name])))
    return change
