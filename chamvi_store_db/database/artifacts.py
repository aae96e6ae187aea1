"""`artifacts` on PostgreSQL."""

from typing import Any, Final

from sqlalchemy import func, literal_column, select, true

from chamvi_store_db.database.base import DatabaseRepository
from chamvi_store_db.database.execution.statements import read, write
from chamvi_store_db.database.sql import ARTIFACTS, insert_new, matches, param, readables, upsert
from chamvi_store_db.repositories.artifacts import Artifacts
from chamvi_store_db.rows.artifacts import ArtifactRow

_SLICE: Final = 2**18
_REPLACED: Final = ("media_type", "filename", "size", "data")


def _read() -> Any:
    """A row for each slice: libpq keeps a buffer of the longest row until the connection closes."""
    # The concatenation decompresses the bytes once, where each `substr` would.
    whole = select(ARTIFACTS.c.data.concat(literal_column("''")).label("data")).where(
        *matches(ARTIFACTS, "id")
    )
    data = whole.offset(0).subquery("whole").c.data
    at = func.generate_series(0, func.length(data), _SLICE).table_valued("at").render_derived("slice").c.at
    return select(at, func.substr(data, at + 1, _SLICE).label("data")).join_from(data.table, at.table, true())


_COLUMNS = readables(ARTIFACTS, "data")
_INSERT = write(lambda: insert_new(ARTIFACTS))
_SAVE = write(
    lambda: upsert(ARTIFACTS, _REPLACED, where=ARTIFACTS.c.run_id == param(ARTIFACTS.c.run_id)).returning(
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
_READ = read(_read)


class DatabaseArtifactRepository(DatabaseRepository, Artifacts):
    def _insert(self, row: ArtifactRow) -> bool:
        return bool(self._executor.run(_INSERT, row))

    def _save(self, row: ArtifactRow) -> ArtifactRow | None:
        return self._executor.row(_SAVE, row)

    def _get(self, id: str | None) -> ArtifactRow | None:
        return self._executor.row(_GET, {"id": id})

    def _list(self, run_id: str | None) -> list[ArtifactRow]:
        return self._executor.rows(_LIST, {"run_id": run_id})

    def _read(self, id: str | None) -> bytes | None:
        slices = self._executor.run(_READ, {"id": id})
        return b"".join(piece for _, piece in sorted(slices)) if slices else None
