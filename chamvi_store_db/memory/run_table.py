"""Writing runs in memory, with their keys' lines and the runs that wait for them."""

from datetime import datetime
from typing import Final

from chamvi_store_db.memory.base import Data, HoldsData, locked
from chamvi_store_db.memory.run_index import line_order
from chamvi_store_db.records.runs import ACTIVE, TERMINAL
from chamvi_store_db.repositories.queue.transitions import WOKEN
from chamvi_store_db.repositories.run_table import ANY_TIES, RunTable, Ties
from chamvi_store_db.rows.conversation_checks import unknown_scope
from chamvi_store_db.rows.guards import Change, passes
from chamvi_store_db.rows.runs import RunColumns, RunRow, joining_place

_DEFAULTS: Final[RunColumns] = {
    "claim_lapsed": False,
    "wait_id": None,
    "waits_left": None,
    "awaited": False,
    "retries": 0,
    "lost_claims": 0,
}


class MemoryRunTable(HoldsData, RunTable):
    def __init__(self, data: Data) -> None:
        super().__init__(data)
        self.in_transaction = data.undo is not None
        self.wakeups = data.wakeups

    @locked
    def insert(self, row: RunRow) -> bool:
        if self._data.binds_to_unknown_scope(row):
            raise unknown_scope()
        if row["id"] in self._data.runs.rows:
            return False
        self.settle(self._data.runs.put({**_DEFAULTS, **row, "arrival": next(self._data.sequence)}))
        self.announce()
        return True

    @locked
    def get(self, id: str | None) -> RunRow | None:
        return self._data.runs.rows.get(id)

    @locked
    def knows_scope(self, scope_id: str) -> bool:
        return self._data.live_chat(scope_id) is not None

    def change_claim(self, id: str | None, change: Change) -> bool:
        return self.try_change(id, change, ANY_TIES) is not None

    @locked
    def try_change(self, id: str | None, change: Change, ties: Ties) -> RunRow | None:
        old = self.get(id)
        if old is None or not passes(old, change.guard) or self._data.binds_to_unknown_scope(change.columns):
            return None
        row: RunRow = {**old, **change.columns, "retries": old["retries"] + change.is_retry}
        if "claim_expires_at" in change.columns:
            floor, half = old["claim_floor"], change.half_lease
            row["claim_floor"] = floor if floor and half and floor >= half else row["claim_expires_at"]
            row["claim_lapsed"] = False
        if not change.moves:
            return self._data.runs.put(row)
        if row["status"] == "queued" != old["status"]:
            row["arrival"] = next(self._data.sequence)
        same_line = (old["agent"], old["concurrency_key"]) == (row["agent"], row["concurrency_key"])
        if not (same_line and old["key_place"] == "first" and row["status"] in ACTIVE):
            row["key_place"] = joining_place(row, change.now)
        self._data.runs.put(row)
        if row["status"] in TERMINAL:
            self._wake_waiters(row["id"], change.now)
        self.settle(old)
        self.settle(row)
        return row

    def settle(self, member: RunRow) -> None:
        """Makes the right run the first of this run's line. One that has started is never displaced."""
        runs, line = self._data.runs, (member["agent"], member["concurrency_key"])
        first, best = runs.front_of_line(*line, "first"), runs.front_of_line(*line, "behind")
        if best and (first is None or (first["status"] == "queued" and line_order(best) < line_order(first))):
            if first:
                runs.put({**first, "key_place": "behind"})
            runs.put({**best, "key_place": "first"})

    def _wake_waiters(self, id: str, now: datetime) -> None:
        for waiter_id, wait_id in self._data.waiters.pop(id, {}).items():
            row = self.get(waiter_id)
            if row and row["status"] == "waiting" and row["wait_id"] == wait_id:
                left = (row["waits_left"] or 0) - 1
                woken: RunColumns = {} if left else {**WOKEN, "updated_at": now}
                self._data.runs.put({**row, **woken, "waits_left": left})
