"""`artifacts` on PostgreSQL."""

from sqlalchemy import select

from chamvi_store_db.database.base import DatabaseRole
from chamvi_store_db.database.sql import ARTIFACTS, insert_new, matches, param, read, readables, upsert, write
from chamvi_store_db.roles.artifacts import REPLACED, Artifacts
from chamvi_store_db.rows import Row

_COLUMNS = readables(ARTIFACTS, "data")
_INSERT = write(lambda: insert_new(ARTIFACTS))
_SAVE = write(
    lambda: upsert(ARTIFACTS, REPLACED, where=ARTIFACTS.c.run_id == param(ARTIFACTS.c.run_id)).returning(
        *_COLUMNS
    )
)
_GET = read(lambda: select(*_COLUMNS).where(*matches(ARTIFACTS, "id")))
_LIST = read(
    lambda: (
        select(*_COLUMNS)
        .where(*matches(ARTIFACTS, "run_id"))
        .order_by(ARTIFACTS.c.created_at, ARTIFACTS.c.id)
    )
)
_READ = read(lambda: select(ARTIFACTS.c.data).where(*matches(ARTIFACTS, "id")))


class DatabaseArtifactRepository(DatabaseRole, Artifacts):
    def _insert(self, row: Row) -> bool:
        return bool(self._db.run(_INSERT, row))

    def _save(self, row: Row) -> Row | None:
        return self._db.row(_SAVE, row)

    def _get(self, id: str | None) -> Row | None:
        return self._db.row(_GET, {"id": id})

    def _list(self, run_id: str | None) -> list[Row]:
        return self._db.rows(_LIST, {"run_id": run_id})

    def _read(self, id: str | None) -> bytes | None:
        data: bytes | None = self._db.value(_READ, {"id": id})
        return data
