"""`agent_revisions` on PostgreSQL."""

from sqlalchemy import delete, select

from chamvi_store_db.database.base import DatabaseRole
from chamvi_store_db.database.execution.statements import read, write
from chamvi_store_db.database.sql import REVISIONS, matches, readables, upsert
from chamvi_store_db.repositories.agent_revisions import AgentRevisions
from chamvi_store_db.rows.runs import Row

_SAVE = write(lambda: upsert(REVISIONS))
_GET = read(lambda: select(*readables(REVISIONS)).where(*matches(REVISIONS, "agent")))
_DELETE = write(lambda: delete(REVISIONS).where(*matches(REVISIONS, "agent")))
_LIST = read(lambda: select(*readables(REVISIONS)).order_by(REVISIONS.c.agent))


class DatabaseAgentRevisionRepository(DatabaseRole, AgentRevisions):
    def _save(self, row: Row) -> None:
        self._db.run(_SAVE, row)

    def _get(self, agent: str | None) -> Row | None:
        return self._db.row(_GET, {"agent": agent})

    def _delete(self, agent: str | None) -> None:
        self._db.run(_DELETE, {"agent": agent})

    def _list(self) -> list[Row]:
        return self._db.rows(_LIST, {})
