"""What a worker writes while it keeps its run: steps, a checkpoint, the usage and a renewed lease."""

from datetime import datetime

from chamvi_store_db import limits
from chamvi_store_db.errors import InvalidRunStateError, invalid, quoted
from chamvi_store_db.records.runs import Checkpoint, CheckpointAppend, Run
from chamvi_store_db.repositories.queue.backend import ProgressWrite
from chamvi_store_db.repositories.queue.transitions import fence
from chamvi_store_db.rows.checkpoints import checkpoint_row
from chamvi_store_db.rows.guards import Change, passes
from chamvi_store_db.rows.runs import RunRow, run_columns
from chamvi_store_db.rows.steps import step_row


def progress_write(
    run: Run,
    steps: object,
    checkpoint: Checkpoint | CheckpointAppend | None,
    usage: object,
    renew: object,
    now: datetime,
) -> ProgressWrite:
    """The checked arguments of `record_progress`."""
    id, guard = fence(run)
    columns = {} if usage is None else run_columns({"usage": usage})
    columns["updated_at"] = now
    if renew is not None:
        columns["claim_expires_at"] = limits.deadline(now, renew, "renew")
    rows, size = [], 0
    for index, step in enumerate(limits.several(steps, "steps")):
        row = step_row(step, f"steps[{index}].")
        if row["run_id"] != id:
            raise invalid("steps", "must all belong to the run")
        size = limits.call_size((row["input"], row["output"], row["error"]), "steps", size)
        rows.append(row)
    head = None if checkpoint is None else checkpoint_row(checkpoint)
    if head and head["run_id"] != id:
        raise invalid("checkpoint", "must belong to the run")
    return ProgressWrite(id, Change(guard, columns, now), rows, head, needs_room=renew is not None)


def has_run_out(row: RunRow, now: datetime) -> bool:
    return row["claim_lapsed"] or passes(row, (("claim_expires_at", "unset or by", now),))


def at_limit(row: RunRow) -> InvalidRunStateError:
    return InvalidRunStateError(
        f"run {quoted(row['id'])} has a claim that has run out, and its agent is at its limit",
        run_id=row["id"],
    )
