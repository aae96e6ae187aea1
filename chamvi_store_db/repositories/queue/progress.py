"""What a worker writes while it keeps its run: steps, a checkpoint, the usage and a renewed lease."""

from datetime import datetime

from chamvi_store_db import limits
from chamvi_store_db.errors import InvalidRunStateError, ValidationError, invalid, quoted
from chamvi_store_db.records.runs import Checkpoint, CheckpointAppend, Run, Usage
from chamvi_store_db.repositories.queue.backend import ProgressWrite
from chamvi_store_db.repositories.queue.transitions import claim_of
from chamvi_store_db.rows import json_records
from chamvi_store_db.rows.checkpoints import checkpoint_row
from chamvi_store_db.rows.guards import passes
from chamvi_store_db.rows.runs import RunRow
from chamvi_store_db.rows.steps import StepRow, step_row


def progress_write(
    run: Run,
    steps: object,
    checkpoint: Checkpoint | CheckpointAppend | None,
    usage: object,
    renew: object,
    now: datetime,
) -> ProgressWrite:
    """The checked arguments of `record_progress`."""
    id, owner = claim_of(run)
    used = None if usage is None else json_records.encode(usage, Usage, "usage")
    expires_at = None if renew is None else limits.deadline(now, renew, "renew")
    rows: list[StepRow] = []
    size = 0
    for step in limits.several(steps, "steps"):
        try:
            row = step_row(step)
        except ValidationError as error:
            raise _inside(f"steps[{len(rows)}]", error) from None
        if row["run_id"] != id:
            raise invalid("steps", "must all belong to the run")
        size = limits.call_size((row["input"], row["output"], row["error"]), "steps", size)
        rows.append(row)
    head = None if checkpoint is None else checkpoint_row(checkpoint)
    if head and head["run_id"] != id:
        raise invalid("checkpoint", "must belong to the run")
    return ProgressWrite(id, owner, now, expires_at, used, rows, size, head, needs_room=renew is not None)


def _inside(path: str, error: ValidationError) -> ValidationError:
    """The error about one step, with its path from the call's arguments."""
    field = error.field or ""
    return invalid(path if field == "step" else f"{path}.{field}", str(error).removeprefix(f"{field} "))


def has_run_out(row: RunRow, now: datetime) -> bool:
    return row["claim_lapsed"] or passes(row, (("claim_expires_at", "unset or by", now),))


def at_limit(row: RunRow) -> InvalidRunStateError:
    return InvalidRunStateError(
        f"run {quoted(row['id'])} has a claim that has run out, and its agent is at its limit",
        run_id=row["id"],
    )
