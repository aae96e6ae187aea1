"""`steps` in memory."""

from functools import partial
from operator import itemgetter

from chamvi_store_db.memory.base import POLL_INTERVAL, Data, MemoryRepository, locked
from chamvi_store_db.memory.run_table import MemoryRunTable
from chamvi_store_db.records.runs import TERMINAL
from chamvi_store_db.repositories.steps import PAGE, Cursor, News, Start, Steps
from chamvi_store_db.repositories.waiting import SharedPoll
from chamvi_store_db.rows.steps import StepRow


def append_steps(data: Data, run_id: str, steps: list[StepRow]) -> list[StepRow]:
    """Stores the steps whose key is unset or new, and gives those."""
    keys, added = data.step_keys.setdefault(run_id, set()), []
    for step in steps:
        if step["key"] not in keys:
            added.append(step)
            keys.update(() if step["key"] is None else [step["key"]])
    data.steps.setdefault(run_id, []).extend(added)
    return added


def _news(data: Data, cursors: list[Cursor]) -> dict[Cursor, News]:
    """A step's `seq` is its place in the run's list, from 1."""
    found = {}
    with data.lock:
        for cursor in cursors:
            run, steps = data.runs.rows.get(cursor.run_id), data.steps.get(cursor.run_id, [])
            new = list(enumerate(steps[cursor.seq : cursor.seq + PAGE], cursor.seq + 1))
            if new or run is None or run["status"] in TERMINAL:
                found[cursor] = News(new, None if run is None else run["status"])
    return found


class MemoryStepRepository(MemoryRepository, Steps):
    def __init__(self, data: Data) -> None:
        super().__init__(data)
        self._runs = MemoryRunTable(data)
        self._poll = SharedPoll(partial(_news, data), POLL_INTERVAL)

    @locked
    def _insert(self, row: StepRow) -> bool:
        if known := row["run_id"] in self._data.runs.rows:
            append_steps(self._data, row["run_id"], [row])
        return known

    @locked
    def _list(self, run_id: str | None) -> list[StepRow]:
        return sorted(self._data.steps.get(run_id, ()), key=itemgetter("step_index"))

    @locked
    def _seek(self, run_id: str, count: int) -> Start | None:
        skipped = min(count, len(self._data.steps.get(run_id, ())))
        return Start(skipped, skipped) if run_id in self._data.runs.rows else None
