"""`store.agent_revisions`."""

from abc import abstractmethod

from chamvi_store_db import limits
from chamvi_store_db.protocols import AgentRevisionRepository
from chamvi_store_db.records.data import AgentRevision
from chamvi_store_db.repositories.base import Repository
from chamvi_store_db.rows.agent_revisions import RevisionRow, revision_row, to_revision


class AgentRevisions(Repository, AgentRevisionRepository):
    def save(self, revision: AgentRevision) -> None:
        """Replaces the agent's revision."""
        self._save(revision_row(revision))

    def find_one(self, agent: str) -> AgentRevision | None:
        row = self._get(limits.lookup(agent, "agent", limits.AGENT))
        return None if row is None else to_revision(row)

    def delete(self, agent: str) -> None:
        self._delete(limits.lookup(agent, "agent", limits.AGENT))

    def find(self) -> list[AgentRevision]:
        """Every revision, by agent."""
        return [to_revision(row) for row in self._list()]

    @abstractmethod
    def _save(self, row: RevisionRow) -> None: ...

    @abstractmethod
    def _get(self, agent: str | None) -> RevisionRow | None: ...

    @abstractmethod
    def _delete(self, agent: str | None) -> None: ...

    @abstractmethod
    def _list(self) -> list[RevisionRow]: ...
