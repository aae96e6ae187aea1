"""`agent_revisions` on PostgreSQL."""

from sqlalchemy import delete, select

from chamvi_store_db.database.base import DatabaseRepository
from chamvi_store_db.database.execution.statements import read, write
from chamvi_store_db.database.sql import REVISIONS, matches, readables, upsert
from chamvi_store_db.repositories.agent_revisions import AgentRevisions
from chamvi_store_db.rows.agent_revisions import RevisionRow

_SAVE = write(lambda: upsert(REVISIONS))
_GET = read(lambda: select(*readables(REVISIONS)).where(*matches(REVISIONS, "agent")))
_DELETE = write(lambda: delete(REVISIONS).where(*matches(REVISIONS, "agent")))
_LIST = read(lambda: select(*readables(REVISIONS)).order_by(REVISIONS.c.agent))


class DatabaseAgentRevisionRepository(DatabaseRepository, AgentRevisions):
    def _save(self, row: RevisionRow) -> None:
        self._executor.run(_SAVE, row)

    def _get(self, agent: str | None) -> RevisionRow | None:
        return self._executor.row(_GET, {"agent": agent})

    def _delete(self, agent: str | None) -> None:
        self._executor.run(_DELETE, {"agent": agent})

    def _list(self) -> list[RevisionRow]:
        return self._executor.rows(_LIST, {})
