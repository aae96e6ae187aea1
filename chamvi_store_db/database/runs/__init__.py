"""`runs` on PostgreSQL. `table.py` writes them, and `listing.py` finds them."""

from chamvi_store_db.database.base import DatabaseRepository
from chamvi_store_db.database.execution.executor import Executor
from chamvi_store_db.database.runs.listing import listing_of
from chamvi_store_db.database.runs.table import DatabaseRunTable
from chamvi_store_db.database.sql import split_total
from chamvi_store_db.repositories.runs import RunQuery, Runs
from chamvi_store_db.rows.runs import RunRow


class DatabaseRunRepository(DatabaseRepository, Runs):
    def __init__(self, executor: Executor) -> None:
        super().__init__(executor)
        self._runs = DatabaseRunTable(executor)

    def _list(self, query: RunQuery) -> list[RunRow]:
        return self._executor.rows(*listing_of(query, total=False)) if query.statuses else []

    def _page(self, query: RunQuery) -> tuple[list[RunRow], int]:
        if not query.statuses:
            return [], 0
        return split_total(self._executor.rows(*listing_of(query, total=True)), "id")
