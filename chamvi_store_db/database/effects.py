"""`effects` on PostgreSQL."""

from sqlalchemy import select

from chamvi_store_db.database.base import DatabaseRepository
from chamvi_store_db.database.execution.statements import read, write
from chamvi_store_db.database.sql import EFFECTS, insert_new, matches, readable, upsert
from chamvi_store_db.repositories.effects import Effects
from chamvi_store_db.rows.effects import EffectRow

_SAVE = write(lambda: upsert(EFFECTS))
_INSERT = write(lambda: insert_new(EFFECTS))
_GET = read(lambda: select(readable(EFFECTS.c.result)).where(*matches(EFFECTS, "key")))


class DatabaseEffectRepository(DatabaseRepository, Effects):
    def _save(self, row: EffectRow) -> None:
        self._executor.run(_SAVE, row)

    def _insert(self, row: EffectRow) -> bool:
        return bool(self._executor.run(_INSERT, row))

    def _get(self, key: str | None) -> bytes | None:
        text: bytes | None = self._executor.value(_GET, {"key": key})
        return text
