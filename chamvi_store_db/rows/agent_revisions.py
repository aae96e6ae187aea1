"""Agent revisions as rows."""

from chamvi_store_db import limits
from chamvi_store_db.records.data import AgentRevision
from chamvi_store_db.rows.runs import Row
from chamvi_store_db.rows.times import utc


def revision_row(revision: AgentRevision) -> Row:
    limits.instance(revision, AgentRevision, "revision")
    return {
        "agent": limits.text(revision.agent, "agent", limits.AGENT),
        "hash": limits.text(revision.hash, "hash", limits.ID),
        "changed_at": limits.moment(revision.changed_at, "changed_at"),
    }


def to_revision(row: Row) -> AgentRevision:
    return AgentRevision(agent=row["agent"], hash=row["hash"], changed_at=utc(row["changed_at"]))
