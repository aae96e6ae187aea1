"""The columns that each move of a run sets, and the fence around its worker."""

from datetime import datetime
from typing import Final, NamedTuple

from chamvi_store_db import limits, values
from chamvi_store_db.errors import invalid
from chamvi_store_db.records.runs import UNFINISHED, Claim, Run
from chamvi_store_db.rows.guards import Change, Guard
from chamvi_store_db.rows.run_references import digest
from chamvi_store_db.rows.runs import RunColumns

UNCLAIMED: Final[RunColumns] = {"claim_owner": None, "claim_expires_at": None}
UNASKED: Final[RunColumns] = {
    "waiting": None,
    "approval_id": None,
    "wait_artifact_ids": None,
    "option_digests": None,
    "answer": None,
}
STARTED: Final[RunColumns] = {"status": "running", "available_at": None, "wait_id": None}
"""What `claim_next` sets, beside the claim, the times and `attempts`."""
ADVANCED: Final[RunColumns] = {**UNASKED, "error": None, "attempts": 0}
"""What `record_progress` sets when it stores a later checkpoint, or a new keyed step with no error."""
_CLEARED: Final[RunColumns] = {**UNCLAIMED, **UNASKED, "available_at": None, "output": None, "error": None}
PAUSED: Final[RunColumns] = {**UNASKED, "status": "waiting", "attempts": 0}
WOKEN: Final[RunColumns] = {"status": "interrupted", "available_at": None}
"""What the end of the last run that it waited for sets in a paused one."""


STILLBORN: Final[RunColumns] = {"status": "cancelled", "available_at": None, "key_place": None}
"""What a child of a cancelled parent is stored with, beside `finished_at`."""


def ended(status: str, now: datetime) -> RunColumns:
    return {**_CLEARED, "status": status, "finished_at": now, "updated_at": now}


def retried(now: datetime) -> RunColumns:
    cleared: RunColumns = {"finished_at": None, "cancel_requested": None, "attempts": 0}
    return {**_CLEARED, **cleared, "status": "queued", "updated_at": now}


class Cancel(NamedTuple):
    """Each unfinished run passes the guard of exactly one of these."""

    ask: Change
    end: Change


def cancellation(now: datetime) -> Cancel:
    working: Guard = (("status", "in", ("running",)), ("claim_expires_at", "after", now))
    idle: Guard = (("status", "in", UNFINISHED), ("claim_expires_at", "idle at", now))
    ask = Change(working, {"cancel_requested": True, "updated_at": now}, now)
    return Cancel(ask, Change(idle, ended("cancelled", now), now, moves=True))


def claim_of(run: Run) -> tuple[str, str]:
    """The id of a run that `claim_next` gave, and the owner of its claim."""
    limits.instance(run, Run, "run")
    if not isinstance(run.claim, Claim):
        raise invalid("run", "has no claim; pass the run that queue.claim_next() returned")
    owner = limits.identifier(run.claim.owner, "claim.owner", limits.NAME)
    return limits.identifier(run.id, "id", limits.ID), owner


def owned_by(owner: str) -> Guard:
    return ("status", "in", ("running",)), ("claim_owner", "is", owner)


def fence(run: Run) -> tuple[str, Guard]:
    """The run's id, and the guard that only the holder of this very claim passes."""
    id, owner = claim_of(run)
    return id, owned_by(owner)


def handing_back(run: Run, columns: RunColumns, now: datetime) -> tuple[str, Change]:
    """The run stays active, so no line moves. A cancel that was requested, even this moment, fails it."""
    id, guard = fence(run)
    guard += (("cancel_requested", "not true", None),)
    return id, Change(guard, {**columns, **UNCLAIMED, "updated_at": now}, now)


def among_options(answer: values.Text) -> Guard:
    """The guard that holds a text, or a list of texts, to the options of the run's wait if it has any."""
    stored = values.decode(answer)
    choices = stored if type(stored) is list else [stored]
    if not all(type(choice) is str for choice in choices):
        return ()
    return (("option_digests", "unset or holds", [digest(choice) for choice in choices]),)
