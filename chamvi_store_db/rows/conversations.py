"""Conversations as rows."""

from datetime import datetime
from typing import Literal, TypedDict

from chamvi_store_db import limits, values
from chamvi_store_db.errors import invalid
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
    RemoveNote,
    SetNote,
)
from chamvi_store_db.rows import conversation_checks as checks
from chamvi_store_db.rows import conversation_ids as hashes
from chamvi_store_db.rows.times import utc


class ChatRow(TypedDict):
    id: str
    agent: str
    channel: str
    account: str
    chat: str
    audience: str
    generation: int
    active_run_id: str | None


class TurnRow(TypedDict):
    """The columns of a chat that are set while a run holds its turn."""

    active_run_id: str
    snapshot_messages: values.Text
    snapshot_item_ids: list[str]
    snapshot_note_keys: list[str]
    snapshot_created_at: datetime
    snapshot_omitted: int


class ItemRow(TypedDict):
    id: str
    role: Literal["user", "assistant"]
    run_id: str
    text: str
    effect_key: str | None
    target_channel: str | None
    target_address: str | None
    status: Literal["pending", "sent", "unknown"]
    created_at: datetime


class NoteRow(TypedDict):
    key: str
    text: str
    run_id: str
    tool_call_id: str
    step_index: int
    created_at: datetime
    updated_at: datetime
    expires_at: datetime | None


class OperationRow(TypedDict):
    """What is checked of a note operation before its receipt is looked for."""

    id: str
    input_hash: str
    run_id: str
    tool_call_id: str
    step_index: int
    kind: str


class ReceiptRow(TypedDict):
    generation: int
    id: str
    run_id: str
    input_hash: str
    kind: str
    key: str
    removed: bool | None
    retries: int | None
    created_at: datetime


def input_row(run_id: str, text: str, now: datetime) -> ItemRow:
    return {
        "id": hashes.input_item_id(run_id),
        "role": "user",
        "run_id": run_id,
        "text": text,
        "effect_key": None,
        "target_channel": None,
        "target_address": None,
        "status": "sent",
        "created_at": now,
    }


def reply_row(
    item_id: object, run_id: object, text: object, effect_key: object, target: object, now: datetime
) -> ItemRow:
    channel = address = None
    if target is not None:
        target = limits.instance(target, EmitTarget, "target")
        channel = checks.short(target.channel, "target.channel")
        address = limits.identifier(target.address, "target.address", limits.FREE_TEXT)
    return {
        "id": checks.short(item_id, "item_id"),
        "role": "assistant",
        "run_id": checks.short(run_id, "run_id"),
        "text": checks.reply_text(text),
        "effect_key": None if effect_key is None else checks.any_id(effect_key, "effect_key"),
        "target_channel": channel,
        "target_address": address,
        "status": "pending",
        "created_at": now,
    }


def same_content(item: ItemRow, other: ItemRow) -> bool:
    content = ("role", "run_id", "text", "effect_key", "target_channel", "target_address")
    return all(item.get(column) == other.get(column) for column in content)


def operation_row(operation: SetNote | RemoveNote) -> OperationRow:
    kind = "set" if isinstance(operation, SetNote) else "remove"
    return {
        "id": hashes.shortened(checks.any_id(operation.id, "id")),
        "input_hash": hashes.shortened(checks.any_id(operation.input_hash, "input_hash")),
        "run_id": checks.short(operation.source.run_id, "source.run_id"),
        "tool_call_id": checks.any_id(operation.source.tool_call_id, "source.tool_call_id"),
        "step_index": limits.integer(operation.source.step_index, "source.step_index"),
        "kind": limits.choice(operation.kind, "kind", (kind,)),
    }


def note_row(
    note: SetNote, operation: OperationRow, key: str, created_at: datetime, now: datetime
) -> NoteRow:
    text = checks.note_text(note.text)
    expires_at = limits.optional_moment(note.expires_at, "expires_at")
    if expires_at is not None and expires_at <= now:
        raise invalid("expires_at", "must be in the future")
    return {
        "key": key,
        "text": text,
        "run_id": operation["run_id"],
        "tool_call_id": operation["tool_call_id"],
        "step_index": operation["step_index"],
        "created_at": created_at,
        "updated_at": now,
        "expires_at": expires_at,
    }


def receipt_row(operation: OperationRow, generation: int, key: str, now: datetime) -> ReceiptRow:
    return {
        "generation": generation,
        "id": operation["id"],
        "run_id": operation["run_id"],
        "input_hash": operation["input_hash"],
        "kind": operation["kind"],
        "key": key,
        "removed": None,
        "retries": None,
        "created_at": now,
    }


def turn_receipt_row(run_id: str, retries: int, generation: int, now: datetime) -> ReceiptRow:
    """Says that a run has had its turn after that many retries. An input item says so for its first try."""
    return {
        "generation": generation,
        "id": hashes.turn_receipt_id(run_id),
        "run_id": run_id,
        "input_hash": "",
        "kind": "turn",
        "key": "",
        "removed": None,
        "retries": retries,
        "created_at": now,
    }


def to_scope(row: ChatRow) -> ConversationScope:
    identity = ConversationIdentity(
        agent=row["agent"],
        channel=row["channel"],
        account=row["account"],
        chat=row["chat"],
        audience=row["audience"],
    )
    return ConversationScope(id=row["id"], generation=row["generation"], identity=identity)


def to_snapshot(chat: ChatRow, turn: TurnRow) -> ConversationSnapshot:
    return ConversationSnapshot(
        scope=to_scope(chat),
        run_id=turn["active_run_id"],
        messages=values.decode(turn["snapshot_messages"]),
        item_ids=list(turn["snapshot_item_ids"]),
        note_keys=list(turn["snapshot_note_keys"]),
        created_at=utc(turn["snapshot_created_at"]),
        omitted=turn["snapshot_omitted"],
    )


def to_item(row: ItemRow) -> ConversationItem:
    channel, address = row["target_channel"], row["target_address"]
    return ConversationItem(
        id=row["id"],
        role=row["role"],
        text=row["text"],
        run_id=row["run_id"],
        created_at=utc(row["created_at"]),
        status=row["status"],
        effect_key=row["effect_key"],
        target=None if channel is None or address is None else EmitTarget(channel, address),
    )


def to_note(row: NoteRow) -> ConversationNote:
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


def to_outcome(receipt: ReceiptRow) -> NoteSet | NoteRemoved:
    if receipt["kind"] == "set":
        return NoteSet(receipt["key"], utc(receipt["created_at"]))
    return NoteRemoved(receipt["key"], bool(receipt["removed"]))
