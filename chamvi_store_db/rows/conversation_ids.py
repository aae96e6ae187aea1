"""The ids that conversations use. They equal those of the TypeScript package, so its data stays valid."""

import hashlib
import json
from datetime import datetime

from chamvi_store_db import limits
from chamvi_store_db.records.conversations import ConversationScope, NoteSource
from chamvi_store_db.rows import conversation_checks as checks

_canonical = json.JSONEncoder(sort_keys=True, separators=(",", ":"), ensure_ascii=False).encode


def digest(value: object) -> str:
    return hashlib.sha256(_canonical(value).encode()).hexdigest()


def operation_id(source: NoteSource) -> str:
    """The id of the note operation that one tool call makes. A retry of the call gets the same id."""
    limits.instance(source, NoteSource, "source")
    return digest(
        {
            "ordinal": 0,
            "runId": limits.text(source.run_id, "source.run_id"),
            "stepIndex": limits.integer(source.step_index, "source.step_index"),
            "toolCallId": limits.text(source.tool_call_id, "source.tool_call_id"),
        }
    )


def input_hash(key: str, *, text: str | None = None, expires_at: datetime | None = None) -> str:
    """The hash of setting the note `key` to `text`, or without `text`, of removing it."""
    fields = {"key": limits.text(key, "key"), "kind": "remove"}
    if text is not None:
        fields |= {"kind": "set", "text": limits.text(text, "text")}
        if expires_at is not None:
            written = limits.moment(expires_at, "expires_at").isoformat(timespec="milliseconds")
            fields["expiresAt"] = written.replace("+00:00", "Z")
    return digest(fields)


def reply_item_id(effect_key: str) -> str:
    """The item id of the reply whose sending is recorded under `effect_key`."""
    return f"emit:{digest(limits.text(effect_key, 'effect_key'))}"


def run_concurrency_key(scope: ConversationScope) -> str:
    """The concurrency key that makes the runs of one chat take turns."""
    scope_id, generation = checks.scope(scope)
    return f"conversation:{scope_id}:{generation}"
