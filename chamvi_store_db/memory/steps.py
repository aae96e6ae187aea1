"""`steps` in memory."""

from operator import itemgetter

from chamvi_store_db.memory.base import MemoryRepository, locked
from chamvi_store_db.repositories.steps import Steps
from chamvi_store_db.rows.steps import StepRow


class MemoryStepRepository(MemoryRepository, Steps):
    @locked
    def _insert(self, row: StepRow) -> bool:
        if known := row["run_id"] in self._data.runs.rows:
            self._data.steps.setdefault(row["run_id"], []).append(row)
        return known

    @locked
    def _list(self, run_id: str | None) -> list[StepRow]:
        return sorted(self._data.steps.get(run_id, ()), key=itemgetter("step_index"))
