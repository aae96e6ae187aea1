"""`agent_revisions` in memory."""

from operator import itemgetter

from chamvi_store_db.memory.base import MemoryRepository, locked
from chamvi_store_db.repositories.agent_revisions import AgentRevisions
from chamvi_store_db.rows.agent_revisions import RevisionRow


class MemoryAgentRevisionRepository(MemoryRepository, AgentRevisions):
    @locked
    def _save(self, row: RevisionRow) -> None:
        self._data.revisions[row["agent"]] = row

    @locked
    def _get(self, agent: str | None) -> RevisionRow | None:
        return self._data.revisions.get(agent)

    @locked
    def _delete(self, agent: str | None) -> None:
        self._data.revisions.pop(agent, None)

    @locked
    def _list(self) -> list[RevisionRow]:
        return sorted(self._data.revisions.values(), key=itemgetter("agent"))
