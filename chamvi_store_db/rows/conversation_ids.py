"""The ids that conversations use. They equal those of the TypeScript package, so its data stays valid."""

import hashlib
import json
from datetime import datetime
from typing import Final

from chamvi_store_db import limits
from chamvi_store_db.limits import Id
from chamvi_store_db.records.conversations import ConversationScope, NoteSource
from chamvi_store_db.rows import conversation_checks as checks

INPUT_PREFIX: Final = "user:"
_canonical = json.JSONEncoder(sort_keys=True, separators=(",", ":"), ensure_ascii=False).encode


def digest(value: object) -> str:
    return hashlib.sha256(_canonical(value).encode()).hexdigest()


def _id(value: object, field: str) -> str:
    return limits.identifier(value, field, limits.FREE_TEXT)


def shortened(id: str) -> str:
    """An id as a receipt holds it: as it is if it fits in an index, and else as its hash."""
    fits = len(id) <= checks.SHORT and len(id.encode()) <= checks.SHORT_BYTES
    return id if fits else f"long:{digest(id)}"


def input_item_id(run_id: str) -> str:
    return f"{INPUT_PREFIX}{run_id}"


def turn_receipt_id(run_id: str) -> str:
    return f"turn:{digest(run_id)}"


def operation_id(source: NoteSource) -> str:
    """The id of the note operation that one tool call makes. A retry of the call gets the same id."""
    limits.instance(source, NoteSource, "source")
    return digest(
        {
            "ordinal": 0,
            "runId": _id(source.run_id, "source.run_id"),
            "stepIndex": limits.integer(source.step_index, "source.step_index"),
            "toolCallId": _id(source.tool_call_id, "source.tool_call_id"),
        }
    )


def input_hash(key: Id, *, text: str | None = None, expires_at: datetime | None = None) -> str:
    """The hash of setting the note `key` to `text`, or without `text`, of removing it."""
    fields = {"key": _id(key, "key"), "kind": "remove"}
    if text is not None:
        fields |= {"kind": "set", "text": limits.text(text, "text")}
        if expires_at is not None:
            written = limits.moment(expires_at, "expires_at").isoformat(timespec="milliseconds")
            fields["expiresAt"] = written.replace("+00:00", "Z")
    return digest(fields)


def reply_item_id(effect_key: Id) -> str:
    """The item id of the reply whose sending is recorded under `effect_key`."""
    return f"emit:{digest(_id(effect_key, 'effect_key'))}"


def run_concurrency_key(scope: ConversationScope) -> str:
    """The concurrency key that makes the runs of one chat take turns."""
    scope_id, generation = checks.scope(scope)
    return f"conversation:{scope_id}:{generation}"
