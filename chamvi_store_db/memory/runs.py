"""`runs` in memory."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from itertools import islice

from chamvi_store_db.memory.base import Data, HoldsData, MemoryRepository, locked
from chamvi_store_db.repositories.runs import RunQuery, Runs, RunTable
from chamvi_store_db.rows.conversation_checks import unknown_scope
from chamvi_store_db.rows.guards import Change, passes
from chamvi_store_db.rows.runs import RunRow


class MemoryRunTable(HoldsData, RunTable):
    @locked
    def insert(self, row: RunRow) -> bool:
        if self._data.binds_to_unknown_scope(row):
            raise unknown_scope()
        if row["id"] in self._data.runs.rows:
            return False
        self._data.runs.put({**row, "holds_key": False})
        return True

    @locked
    def get(self, id: str | None) -> RunRow | None:
        return self._data.runs.rows.get(id)

    @locked
    def change(self, id: str | None, change: Change, *, whole: bool = True) -> RunRow | None:
        row = self.get(id)
        if row is None or not passes(row, change.guard) or self._data.binds_to_unknown_scope(change.columns):
            return None
        changed: RunRow = {**row, **change.columns}
        if change.branch:
            when, then, otherwise = change.branch
            changed = {**changed, **(then if passes(row, when) else otherwise)}
        return self._data.runs.put(changed)


class MemoryRunRepository(MemoryRepository, Runs):
    def __init__(self, data: Data) -> None:
        super().__init__(data)
        self._runs = MemoryRunTable(data)

    @locked
    def _list(self, query: RunQuery) -> list[RunRow]:
        return list(islice(self._matches(query), query.limit))

    @locked
    def _page(self, query: RunQuery) -> tuple[list[RunRow], int]:
        found = list(self._matches(query))
        return found[query.offset :][: query.limit], len(found)

    def _matches(self, query: RunQuery) -> Iterator[RunRow]:
        rows, order = self._data.runs.rows, self._data.runs.by_age
        if query.descending:
            places = range((bisect_left(order, query.after) if query.after else len(order)) - 1, -1, -1)
        else:
            places = range(bisect_right(order, query.after) if query.after else 0, len(order))
        if None not in query.equal.values():
            wanted = query.equal.items()
            found = (rows[order[place][1]] for place in places)
            yield from (row for row in found if row["status"] in query.statuses and wanted <= row.items())
