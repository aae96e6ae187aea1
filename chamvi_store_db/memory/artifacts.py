"""`artifacts` in memory."""

from operator import itemgetter

from chamvi_store_db.memory.base import MemoryRepository, locked
from chamvi_store_db.repositories.artifacts import Artifacts
from chamvi_store_db.rows.artifacts import ArtifactRow


class MemoryArtifactRepository(MemoryRepository, Artifacts):
    @locked
    def _insert(self, row: ArtifactRow) -> bool:
        row["data"] = bytes(row["data"])
        if new := self._data.artifacts.setdefault(row["id"], row) is row:
            self._data.artifact_ids.setdefault(row["run_id"], []).append(row["id"])
        return new

    @locked
    def _save(self, row: ArtifactRow) -> ArtifactRow | None:
        self._insert(row)
        stored = self._data.artifacts[row["id"]]
        if stored["run_id"] != row["run_id"]:
            return None
        stored = self._data.artifacts[row["id"]] = {
            **row,
            "agent": stored["agent"],
            "created_at": stored["created_at"],
        }
        return stored

    @locked
    def _get(self, id: str | None) -> ArtifactRow | None:
        return self._data.artifacts.get(id)

    @locked
    def _list(self, run_id: str | None) -> list[ArtifactRow]:
        rows = (self._data.artifacts[id] for id in self._data.artifact_ids.get(run_id, ()))
        return sorted(rows, key=itemgetter("created_at", "id"))

    def _read(self, id: str | None) -> bytes | None:
        row = self._get(id)
        return None if row is None else bytes(row["data"])
