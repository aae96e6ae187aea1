"""`artifacts` in memory."""

from operator import itemgetter

from chamvi_store_db.memory.base import MemoryRole, locked
from chamvi_store_db.repositories.artifacts import REPLACED, Artifacts
from chamvi_store_db.rows.runs import Row


class MemoryArtifactRepository(MemoryRole, Artifacts):
    @locked
    def _insert(self, row: Row) -> bool:
        if new := self._data.artifacts.setdefault(row["id"], row) is row:
            self._data.artifact_ids.setdefault(row["run_id"], []).append(row["id"])
        return new

    @locked
    def _save(self, row: Row) -> Row | None:
        self._insert(row)
        stored = self._data.artifacts[row["id"]]
        if stored["run_id"] != row["run_id"]:
            return None
        stored = self._data.artifacts[row["id"]] = stored | {name: row[name] for name in REPLACED}
        return stored

    @locked
    def _get(self, id: str | None) -> Row | None:
        return self._data.artifacts.get(id)

    @locked
    def _list(self, run_id: str | None) -> list[Row]:
        rows = (self._data.artifacts[id] for id in self._data.artifact_ids.get(run_id, ()))
        return sorted(rows, key=itemgetter("created_at", "id"))

    def _read(self, id: str | None) -> bytes | None:
        return (self._get(id) or {}).get("data")
