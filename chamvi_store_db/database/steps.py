"""`steps` on PostgreSQL."""

from collections.abc import Mapping, Sequence
from typing import Any, Final

from sqlalchemy import Column, FromClause, Select, func, insert, select, values

from chamvi_store_db.database.base import DatabaseRepository
from chamvi_store_db.database.execution.statements import read, write
from chamvi_store_db.database.sql import RUNS, STEPS, Sql, array_param, matches, param, readables
from chamvi_store_db.repositories.steps import Steps
from chamvi_store_db.rows.steps import StepRow

_COLUMNS: Final = [column for column in STEPS.c if column.name not in ("seq", "run_id")]
# Up to this many steps go as plain parameters, which are much cheaper to send than arrays.
_FEW: Final = 8
_NAMES: Final = [[(column.name, f"step{n}_{column.name}") for column in _COLUMNS] for n in range(_FEW)]


def bind_steps(steps: Sequence[Mapping[str, object]], params: dict[str, object]) -> int:
    """Adds the steps to `params`, and gives their shape for `insert_steps`."""
    if len(steps) > _FEW:
        params |= {f"step_{column.name}": [step[column.name] for step in steps] for column in _COLUMNS}
        return _FEW + 1
    for step, names in zip(steps, _NAMES, strict=False):
        for key, name in names:
            params[name] = step[key]
    return len(steps)


def insert_steps(shape: int, gate: Sql) -> Any:
    """Appends the steps in order, if `gate` holds."""
    steps: FromClause
    if shape > _FEW:
        arrays = func.unnest(*(array_param(column, f"step_{column.name}") for column in _COLUMNS))
        steps = arrays.table_valued(*(column.name for column in _COLUMNS)).render_derived("step")
    else:
        rows = [tuple(param(STEPS.c[column], name) for column, name in names) for names in _NAMES[:shape]]
        steps = values(*(Column(column.name, column.type) for column in _COLUMNS), name="step").data(rows)
    return insert(STEPS).from_select([STEPS.c.run_id, *_COLUMNS], select(param(RUNS.c.id), steps).where(gate))


def locked_run() -> Select[tuple[str]]:
    """Writing from this row stands in for the foreign key, whose violation would abort a transaction."""
    return (
        select(RUNS.c.id).where(RUNS.c.id == param(STEPS.c.run_id)).with_for_update(read=True, key_share=True)
    )


_INSERT = write(
    lambda: (
        insert(STEPS)
        .from_select([STEPS.c.run_id, *_COLUMNS], locked_run().add_columns(*map(param, _COLUMNS)))
        .returning(STEPS.c.seq)
    )
)
_LIST = read(
    lambda: (
        select(*readables(STEPS, "seq"))
        .where(*matches(STEPS, "run_id"))
        .order_by(STEPS.c.step_index, STEPS.c.seq)
    )
)


class DatabaseStepRepository(DatabaseRepository, Steps):
    def _insert(self, row: StepRow) -> bool:
        return bool(self._executor.run(_INSERT, row))

    def _list(self, run_id: str | None) -> list[StepRow]:
        return self._executor.rows(_LIST, {"run_id": run_id})
