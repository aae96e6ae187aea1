"""`effects` on PostgreSQL."""

from sqlalchemy import select

from chamvi_store_db.database.base import DatabaseRole
from chamvi_store_db.database.execution.statements import read, write
from chamvi_store_db.database.sql import EFFECTS, insert_new, matches, readable, upsert
from chamvi_store_db.repositories.effects import Effects
from chamvi_store_db.rows.runs import Row

_SAVE = write(lambda: upsert(EFFECTS))
_INSERT = write(lambda: insert_new(EFFECTS))
_GET = read(lambda: select(readable(EFFECTS.c.result)).where(*matches(EFFECTS, "key")))


class DatabaseEffectRepository(DatabaseRole, Effects):
    def _save(self, row: Row) -> None:
        self._db.run(_SAVE, row)

    def _insert(self, row: Row) -> bool:
        return bool(self._db.run(_INSERT, row))

    def _get(self, key: str | None) -> bytes | None:
        text: bytes | None = self._db.value(_GET, {"key": key})
        return text
