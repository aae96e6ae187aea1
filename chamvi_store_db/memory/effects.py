"""`effects` in memory."""

from chamvi_store_db.memory.base import MemoryRole, locked
from chamvi_store_db.repositories.effects import Effects
from chamvi_store_db.rows.runs import Row


class MemoryEffectRepository(MemoryRole, Effects):
    @locked
    def _save(self, row: Row) -> None:
        self._data.effects[row["key"]] = row

    @locked
    def _insert(self, row: Row) -> bool:
        return self._data.effects.setdefault(row["key"], row) is row

    @locked
    def _get(self, key: str | None) -> str | None:
        return self._data.effects.get(key, {}).get("result")
