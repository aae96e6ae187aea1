"""`runs` in memory."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from itertools import islice

from chamvi_store_db.memory.base import MemoryRole, locked
from chamvi_store_db.repositories.runs import RunAccess, RunQuery, Runs
from chamvi_store_db.rows.guards import Change, passes
from chamvi_store_db.rows.runs import Row


class MemoryRunAccess(MemoryRole, RunAccess):
    @locked
    def _insert(self, row: Row) -> bool | None:
        if self._data.binds_to_unknown_scope(row):
            return None
        if row["id"] in self._data.runs.rows:
            return False
        self._data.runs.put({**row, "holds_key": False})
        return True

    @locked
    def _get(self, id: str | None) -> Row | None:
        return self._data.runs.rows.get(id)

    @locked
    def _change(self, id: str | None, change: Change, *, whole: bool = True) -> Row | None:
        row = self._get(id)
        if row is None or not passes(row, change.guard) or self._data.binds_to_unknown_scope(change.columns):
            return None
        changed = {**row, **change.columns}
        if change.branch:
            changed |= change.branch.then if passes(row, change.branch.when) else change.branch.otherwise
        return self._data.runs.put(changed)


class MemoryRunRepository(MemoryRunAccess, Runs):
    @locked
    def _list(self, query: RunQuery) -> list[Row]:
        return list(islice(self._matches(query), query.limit))

    @locked
    def _page(self, query: RunQuery) -> tuple[list[Row], int]:
        found = list(self._matches(query))
        return found[query.offset :][: query.limit], len(found)

    def _matches(self, query: RunQuery) -> Iterator[Row]:
        rows, order = self._data.runs.rows, self._data.runs.by_age
        if query.descending:
            places = range((bisect_left(order, query.after) if query.after else len(order)) - 1, -1, -1)
        else:
            places = range(bisect_right(order, query.after) if query.after else 0, len(order))
        if None not in query.equal.values():
            wanted = query.equal.items()
            found = (rows[order[place][1]] for place in places)
            yield from (row for row in found if row["status"] in query.statuses and wanted <= row.items())
