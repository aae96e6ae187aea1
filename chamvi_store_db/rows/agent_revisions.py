"""Agent revisions as rows."""

from datetime import datetime
from typing import TypedDict

from chamvi_store_db import limits
from chamvi_store_db.records.data import AgentRevision
from chamvi_store_db.rows.times import utc


class RevisionRow(TypedDict):
    agent: str
    hash: str
    changed_at: datetime


def revision_row(revision: AgentRevision) -> RevisionRow:
    limits.instance(revision, AgentRevision, "revision")
    return {
        "agent": limits.text(revision.agent, "agent", limits.AGENT),
        "hash": limits.text(revision.hash, "hash", limits.ID),
        "changed_at": limits.moment(revision.changed_at, "changed_at"),
    }


def to_revision(row: RevisionRow) -> AgentRevision:
    return AgentRevision(agent=row["agent"], hash=row["hash"], changed_at=utc(row["changed_at"]))
