"""`agent_revisions`."""

from chamvi_store_db.testing.contract.base import BY_CODE_POINT, SHUFFLED, Cases
from chamvi_store_db.testing.contract.samples import AGENT, at, make_revision


class AgentRevisionCases(Cases):
    def test_a_revision_is_replaced_and_deleted_by_agent(self) -> None:
        newer = make_revision(hash="new", changed_at=at(-1))
        for revision in (make_revision(), make_revision("billing"), newer):
            self.revisions.save(revision)
        assert self.revisions.find_one(AGENT) == newer
        self.revisions.delete(AGENT)
        self.revisions.delete(AGENT)
        assert self.revisions.find() == [make_revision("billing")]

    def test_revisions_are_listed_by_code_point(self) -> None:
        for agent in SHUFFLED:
            self.revisions.save(make_revision(agent))
        assert self.revisions.find() == [make_revision(agent) for agent in BY_CODE_POINT]
