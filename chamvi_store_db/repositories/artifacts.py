"""`store.artifacts`."""

from abc import abstractmethod

from chamvi_store_db import limits
from chamvi_store_db.errors import InvalidRunStateError, quoted
from chamvi_store_db.limits import Id
from chamvi_store_db.protocols import ArtifactRepository, Bytes
from chamvi_store_db.records.runs import Artifact
from chamvi_store_db.repositories.base import Repository
from chamvi_store_db.rows.artifacts import ArtifactRow, artifact_row, to_artifact


class Artifacts(Repository, ArtifactRepository):
    def insert(self, artifact: Artifact, data: Bytes) -> bool:
        """`False`, keeping what is stored, if the id exists. The run need not exist yet."""
        return self._insert(artifact_row(artifact, data))

    def save(self, artifact: Artifact, data: Bytes) -> Artifact:
        """Inserts, or replaces the content of the same run's artifact. Returns what is stored."""
        row = artifact_row(artifact, data)
        if stored := self._save(row):
            return to_artifact(stored)
        raise InvalidRunStateError(
            f"artifact {quoted(row['id'])} belongs to another run, expected run {quoted(row['run_id'])}",
            run_id=row["run_id"],
        )

    def find_one(self, id: Id) -> Artifact | None:
        row = self._get(limits.lookup(id, "id", limits.ID))
        return None if row is None else to_artifact(row)

    def find(self, run_id: Id) -> list[Artifact]:
        """The run's artifacts by `created_at`, then id."""
        return [to_artifact(row) for row in self._list(limits.lookup(run_id, "run_id", limits.ID))]

    def find_one_or_fail(self, id: Id) -> Artifact:
        return super().find_one_or_fail(limits.spelling(id, "id"))

    def find_or_fail(self, run_id: Id) -> list[Artifact]:
        return super().find_or_fail(limits.spelling(run_id, "run_id"))

    def read(self, id: Id) -> bytes | None:
        """The bytes, which no other call loads."""
        return self._read(limits.lookup(id, "id", limits.ID))

    @abstractmethod
    def _insert(self, row: ArtifactRow) -> bool: ...

    @abstractmethod
    def _save(self, row: ArtifactRow) -> ArtifactRow | None:
        """An artifact that exists keeps its agent and `created_at`. `None` if the id is another run's."""

    @abstractmethod
    def _get(self, id: str | None) -> ArtifactRow | None: ...

    @abstractmethod
    def _list(self, run_id: str | None) -> list[ArtifactRow]: ...

    @abstractmethod
    def _read(self, id: str | None) -> bytes | None: ...
