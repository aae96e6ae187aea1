"""Conversation rows as records."""

from typing import Any

from chamvi_store_db import values
from chamvi_store_db.records.conversations import (
    ConversationIdentity,
    ConversationItem,
    ConversationNote,
    ConversationScope,
    ConversationSnapshot,
    EmitTarget,
    NoteRemoved,
    NoteSet,
    NoteSource,
)
from chamvi_store_db.rows.conversation_checks import IDENTITY_FIELDS
from chamvi_store_db.rows.times import utc

Row = dict[str, Any]


def to_scope(row: Row) -> ConversationScope:
    identity = ConversationIdentity(**{name: row[name] for name in IDENTITY_FIELDS})
    return ConversationScope(id=row["id"], generation=row["generation"], identity=identity)


def to_snapshot(chat: Row, turn: Row) -> ConversationSnapshot:
    return ConversationSnapshot(
        scope=to_scope(chat),
        run_id=turn["active_run_id"],
        messages=values.decode(turn["snapshot_messages"]),
        item_ids=list(turn["snapshot_item_ids"]),
        note_keys=list(turn["snapshot_note_keys"]),
        created_at=utc(turn["snapshot_created_at"]),
        omitted=turn["snapshot_omitted"],
    )


def to_item(row: Row) -> ConversationItem:
    channel = row["target_channel"]
    return ConversationItem(
        id=row["id"],
        role=row["role"],
        text=row["text"],
        run_id=row["run_id"],
        created_at=utc(row["created_at"]),
        status=row["status"],
        effect_key=row["effect_key"],
        target=None if channel is None else EmitTarget(channel, row["target_address"]),
    )


def to_note(row: Row) -> ConversationNote:
    return ConversationNote(
        key=row["key"],
        text=row["text"],
        created_at=utc(row["created_at"]),
        updated_at=utc(row["updated_at"]),
        source=NoteSource(
            run_id=row["run_id"], tool_call_id=row["tool_call_id"], step_index=row["step_index"]
        ),
        expires_at=utc(row["expires_at"]),
    )


def to_outcome(receipt: Row) -> NoteSet | NoteRemoved:
    if receipt["kind"] == "set":
        return NoteSet(receipt["key"], utc(receipt["created_at"]))
    return NoteRemoved(receipt["key"], bool(receipt["removed"]))
