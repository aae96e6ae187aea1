"""`effects` in memory."""

from chamvi_store_db.memory.base import MemoryRepository, locked
from chamvi_store_db.repositories.effects import Effects
from chamvi_store_db.rows.effects import EffectRow


class MemoryEffectRepository(MemoryRepository, Effects):
    @locked
    def _save(self, row: EffectRow) -> None:
        self._data.effects[row["key"]] = row

    @locked
    def _insert(self, row: EffectRow) -> bool:
        return self._data.effects.setdefault(row["key"], row) is row

    @locked
    def _get(self, key: str | None) -> str | None:
        row = self._data.effects.get(key)
        return None if row is None else row["result"]
