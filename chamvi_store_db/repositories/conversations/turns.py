"""The decisions that are made under a conversation's lock. Each decides before it writes."""

from datetime import UTC, datetime
from typing import Any

from chamvi_store_db import limits, values
from chamvi_store_db.errors import InvalidRunStateError, RunNotFoundError, invalid, quoted
from chamvi_store_db.records.conversations import (
    MAX_NOTES,
    ConversationLimits,
    NoteRemoved,
    NoteSet,
    RemoveNote,
    SetNote,
    TurnBusy,
    TurnReady,
)
from chamvi_store_db.repositories.conversations import recall
from chamvi_store_db.repositories.conversations.locked_chat import Chat, Survey
from chamvi_store_db.rows import conversation_checks as checks
from chamvi_store_db.rows import conversations as rows
from chamvi_store_db.rows.conversations import Row
from chamvi_store_db.rows.times import utc


def cutoff(now: datetime, bounds: ConversationLimits) -> datetime:
    return now - min(bounds.retention, now - datetime.min.replace(tzinfo=UTC))


def owned(chat: Chat | None, run_id: Any) -> Chat:
    """The chat, if the scope was current and `run_id` holds its turn."""
    if chat is None:
        problem = "the conversation scope is stale: the chat was reset or deleted, or never resolved"
    elif chat.owner is None or chat.owner != run_id:
        holder = "no run" if chat.owner is None else f"run {quoted(chat.owner)}"
        problem = f"{holder} holds the conversation's turn"
        problem += "" if run_id is None else f", expected run {quoted(run_id)}"
    else:
        return chat
    raise InvalidRunStateError(problem, run_id=run_id if isinstance(run_id, str) else None)


def require_idle(chat: Chat) -> None:
    if chat.owner is not None:
        raise InvalidRunStateError(
            f"run {quoted(chat.owner)} holds the conversation's turn, expected none; end that turn first",
            run_id=chat.owner,
        )


def begin(
    chat: Chat, run_id: str, text: str, bounds: ConversationLimits, now: datetime
) -> TurnReady | TurnBusy:
    if chat.owner == run_id:
        return TurnReady(rows.to_snapshot(chat.row, chat.snapshot()))
    checks.text(text, "text", bounds.max_item_bytes)
    if chat.owner is not None:
        return TurnBusy(chat.owner)
    item_id, oldest = f"user:{run_id}", cutoff(now, bounds)
    survey = chat.survey(run_id, item_id, oldest, now)
    if survey.turn_is_over:
        raise InvalidRunStateError(f"run {quoted(run_id)} has already had its turn", run_id=run_id)
    if not survey.run_exists:
        raise RunNotFoundError(run_id)

    turn = {"active_run_id": run_id, "snapshot_created_at": now, **_recall(chat, survey, bounds)}
    excess = max(survey.stored_items + 1 - bounds.max_stored_items, 0)
    if excess or survey.has_aged:
        chat.trim(oldest, now, {chat.generation: excess}, spare=run_id)
    item = {
        "id": item_id,
        "role": "user",
        "run_id": run_id,
        "text": text,
        "status": "sent",
        "created_at": now,
    }
    chat.begin(item | dict.fromkeys(("effect_key", "target_channel", "target_address")), turn)
    return TurnReady(rows.to_snapshot(chat.row, turn))


def _recall(chat: Chat, survey: Survey, bounds: ConversationLimits) -> Row:
    seqs = recall.choose(survey.sent, bounds.max_history_bytes, bounds.max_items)
    newest_first = sorted(sorted(survey.notes), key=lambda note: note[2], reverse=True)
    keys = sorted(recall.choose((note[:2] for note in newest_first), bounds.max_notes_bytes, MAX_NOTES))
    items, notes = chat.texts(seqs, keys) if seqs or keys else ([], {})
    messages = recall.messages([(key, notes[key]) for key in keys], [item[1:] for item in items])
    return {
        "snapshot_messages": values.dump(messages).decode(),
        "snapshot_item_ids": [item[0] for item in items],
        "snapshot_note_keys": keys,
        "snapshot_omitted": len(survey.sent) - len(seqs),
    }


def prepare_emit(chat: Chat, emit: Row, now: datetime) -> bool:
    stored = chat.add_item({**emit, "status": "pending", "created_at": now})
    if stored is not None and any(stored[column] != value for column, value in emit.items()):
        raise invalid("item_id", "is already used for an item with other content")
    return stored is None


def apply_note(chat: Chat, operation: SetNote | RemoveNote, now: datetime) -> NoteSet | NoteRemoved:
    receipt = checks.operation_shape(operation)
    source = {name: receipt.pop(name) for name in ("tool_call_id", "step_index")}
    # A replay is answered whatever its key, so a bad key is not refused until after the look.
    key = str.__str__(operation.key) if limits.storable(operation.key, checks.NOTE_KEY) else None
    state = chat.note_state(receipt["id"], key, now)
    if state.receipt is not None:
        if any(state.receipt[column] != receipt[column] for column in ("run_id", "input_hash")):
            raise invalid("id", "is already used for a note operation with other input")
        return rows.to_outcome(state.receipt)

    key, note = checks.label(operation.key, "key", checks.NOTE_KEY), None
    receipt |= {"key": key, "created_at": now, "removed": None}
    if isinstance(operation, SetNote):
        note = checks.note_content(operation, now) | source
        note |= {"key": key, "run_id": receipt["run_id"], "updated_at": now}
        note["created_at"] = utc(state.created_at) or now
        if state.created_at is None and state.live_notes >= MAX_NOTES:
            raise invalid("key", f"is new, and a conversation holds at most {MAX_NOTES} notes")
    else:
        receipt["removed"] = state.created_at is not None
    chat.write_note(receipt, note)
    return rows.to_outcome(receipt)


def prune(chat: Chat, bounds: ConversationLimits, now: datetime, dry_run: bool) -> tuple[int, int]:
    oldest, most = cutoff(now, bounds), bounds.max_stored_items
    excess = {generation: count - most for generation, count in chat.counts(oldest).items() if count > most}
    return chat.trim(oldest, now, excess, chat.owner, dry_run)
