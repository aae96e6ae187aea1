"""`runs` in memory."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from itertools import islice

from chamvi_store_db.memory.base import Data, MemoryRepository, locked
from chamvi_store_db.memory.run_table import MemoryRunTable
from chamvi_store_db.repositories.runs import RunQuery, Runs
from chamvi_store_db.rows.runs import RunRow


def _matches(row: RunRow, query: RunQuery) -> bool:
    has_labels = query.labels is None or set(query.labels) <= set(row["label_digests"] or ())
    return has_labels and row["status"] in query.statuses and query.equal.items() <= row.items()


class MemoryRunRepository(MemoryRepository, Runs):
    def __init__(self, data: Data) -> None:
        super().__init__(data)
        self._runs = MemoryRunTable(data)

    @locked
    def _list(self, query: RunQuery) -> list[RunRow]:
        return list(islice(self._search(query), query.limit))

    @locked
    def _page(self, query: RunQuery) -> tuple[list[RunRow], int]:
        found = list(self._search(query))
        return found[query.offset :][: query.limit], len(found)

    def _search(self, query: RunQuery) -> Iterator[RunRow]:
        rows, order = self._data.runs.rows, self._data.runs.by_age()
        start = bisect_left(order, (query.since,)) if query.since else 0
        end = bisect_left(order, (query.before,)) if query.before else len(order)
        if query.after and query.descending:
            end = min(end, bisect_left(order, query.after))
        elif query.after:
            start = max(start, bisect_right(order, query.after))
        places = range(start, start if None in query.equal.values() else end)
        found = (rows[order[place][1]] for place in (reversed(places) if query.descending else places))
        return (row for row in found if _matches(row, query))
