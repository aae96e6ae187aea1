"""`agent_revisions` in memory."""

from operator import itemgetter

from chamvi_store_db.memory.base import MemoryRole, locked
from chamvi_store_db.repositories.agent_revisions import AgentRevisions
from chamvi_store_db.rows.runs import Row


class MemoryAgentRevisionRepository(MemoryRole, AgentRevisions):
    @locked
    def _save(self, row: Row) -> None:
        self._data.revisions[row["agent"]] = row

    @locked
    def _get(self, agent: str | None) -> Row | None:
        return self._data.revisions.get(agent)

    @locked
    def _delete(self, agent: str | None) -> None:
        self._data.revisions.pop(agent, None)

    @locked
    def _list(self) -> list[Row]:
        return sorted(self._data.revisions.values(), key=itemgetter("agent"))
