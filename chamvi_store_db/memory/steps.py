"""`steps` in memory."""

from operator import itemgetter

from chamvi_store_db.memory.base import MemoryRole, locked
from chamvi_store_db.repositories.steps import Steps
from chamvi_store_db.rows.runs import Row


class MemoryStepRepository(MemoryRole, Steps):
    @locked
    def _insert(self, row: Row) -> bool:
        if known := row["run_id"] in self._data.runs.rows:
            self._data.steps.setdefault(row["run_id"], []).append(row)
        return known

    @locked
    def _list(self, run_id: str | None) -> list[Row]:
        return sorted(self._data.steps.get(run_id, ()), key=itemgetter("step_index"))
