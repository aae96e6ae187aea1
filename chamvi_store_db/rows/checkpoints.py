"""Checkpoints as rows."""

from datetime import datetime
from typing import Any, TypedDict

from chamvi_store_db import limits, values
from chamvi_store_db.records.conversations import (
    CheckpointConversation,
)
from chamvi_store_db.records.runs import (
    Checkpoint,
    CheckpointAppend,
)
from chamvi_store_db.rows import conversation_checks as checks
from chamvi_store_db.rows.times import utc


class CheckpointRow(TypedDict):
    """Everything but the messages."""

    run_id: str
    step_index: int
    finish_reason: str | None
    created_at: datetime
    conversation_scope_id: str | None
    conversation_generation: int | None


def checkpoint_row(checkpoint: Checkpoint | CheckpointAppend) -> CheckpointRow:
    if not isinstance(checkpoint, CheckpointAppend):
        limits.instance(checkpoint, Checkpoint, "checkpoint")
    scope_id = generation = None
    if checkpoint.conversation is not None:
        binding = limits.instance(checkpoint.conversation, CheckpointConversation, "conversation")
        scope_id = checks.scope_id(binding.scope_id)
        generation = limits.integer(binding.generation, "conversation.generation")
    return {
        "run_id": limits.identifier(checkpoint.run_id, "run_id", limits.ID),
        "step_index": limits.integer(checkpoint.step_index, "step_index"),
        "finish_reason": limits.optional_text(
            checkpoint.finish_reason, "finish_reason", limits.FINISH_REASON
        ),
        "created_at": limits.moment(checkpoint.created_at, "created_at"),
        "conversation_scope_id": scope_id,
        "conversation_generation": generation,
    }


def to_checkpoint(row: CheckpointRow, chunks: list[bytes], slid_out: slice) -> Checkpoint:
    messages: list[Any] = []
    for chunk in chunks:
        messages += values.decode(chunk)
    del messages[slid_out]
    scope_id, generation = row["conversation_scope_id"], row["conversation_generation"]
    return Checkpoint(
        run_id=row["run_id"],
        step_index=row["step_index"],
        messages=messages,
        finish_reason=row["finish_reason"],
        created_at=utc(row["created_at"]),
        conversation=CheckpointConversation(scope_id, generation or 0) if scope_id else None,
    )
