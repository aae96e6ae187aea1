"""The decisions that are made under a conversation's lock. Each decides before it writes."""

from datetime import UTC, datetime, timedelta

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
from chamvi_store_db.repositories.conversations.locked_chat import Aging, Chat, Survey, Texts, Trimmed
from chamvi_store_db.rows import conversation_checks as checks
from chamvi_store_db.rows import conversations as rows
from chamvi_store_db.rows.conversations import ItemRow, TurnRow
from chamvi_store_db.rows.times import utc


def cutoff(now: datetime, retention: timedelta) -> datetime:
    return now - min(retention, now - datetime.min.replace(tzinfo=UTC))


def aging(now: datetime, bounds: ConversationLimits, spare: str | None) -> Aging:
    return Aging(now, None if bounds.retention is None else cutoff(now, bounds.retention), spare)


def owned(chat: Chat | None, run_id: object) -> Chat:
    """The chat, if the scope was current and `run_id` holds its turn."""
    run_id = limits.spelled(run_id)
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
        tries = chat.tries(run_id)
        if tries.retries and tries.retries != tries.retries_at_turn:  # retried while it held the turn
            chat.write_receipt(rows.turn_receipt_row(run_id, tries.retries, chat.generation, now))
        return TurnReady(rows.to_snapshot(chat.row, chat.snapshot()))
    checks.input_text(text, bounds.max_item_bytes)
    if chat.owner is not None:
        return TurnBusy(chat.owner)
    aged = aging(now, bounds, spare=run_id)
    survey = chat.survey(run_id, aged, expected=bounds.max_items)
    retries = _admit(run_id, survey)
    if retries:
        survey = survey._replace(sent_items=survey.sent_items - chat.count_sent(run_id))
    turn = _recall(chat, survey, bounds, run_id, now)
    item = rows.input_row(run_id, text, now) if text and not survey.has_input else None
    stored, most = survey.stored_items + bool(item), bounds.max_stored_items
    excess = 0 if most is None else max(stored - most, 0)
    if excess or survey.has_aged:
        chat.trim(aged, {chat.generation: excess})
    chat.begin(turn, item)
    if retries or item is None:
        chat.write_receipt(rows.turn_receipt_row(run_id, retries, chat.generation, now))
    return TurnReady(rows.to_snapshot(chat.row, turn))


def _admit(run_id: str, survey: Survey) -> int:
    """The run's retries. It has one turn at first, and one more after each of them."""
    retries, at_turn = survey.tries
    if at_turn is None and survey.has_input:
        at_turn = 0
    if at_turn is not None and (retries is None or retries <= at_turn):
        raise InvalidRunStateError(f"run {quoted(run_id)} has already had its turn", run_id=run_id)
    if retries is None:
        raise RunNotFoundError(run_id)
    return retries


def _recall(chat: Chat, survey: Survey, bounds: ConversationLimits, run_id: str, now: datetime) -> TurnRow:
    seqs = recall.choose_items(survey.newest_first, bounds.max_items, bounds.max_history_bytes)
    keys = recall.choose_notes(survey.live_notes, bounds.max_notes_bytes)
    texts = chat.texts(seqs, keys) if seqs or keys else Texts({}, {})
    items = [texts.items[seq] for seq in seqs]
    messages = recall.messages({key: texts.notes[key] for key in keys}, items)
    return {
        "active_run_id": run_id,
        "snapshot_messages": values.dump(messages).decode(),
        "snapshot_item_ids": [item.id for item in items],
        "snapshot_note_keys": keys,
        "snapshot_created_at": now,
        "snapshot_omitted": survey.sent_items - len(seqs),
    }


def prepare_emit(chat: Chat, reply: ItemRow) -> bool:
    stored = chat.add_item(reply)
    if stored is None:
        return True
    if not rows.same_content(stored, reply):
        raise invalid("item_id", "is already used for an item with other content")
    # Only an ended turn leaves a reply unknown, so its run has been retried in order to send it.
    return stored["status"] == "unknown" and chat.mark(reply["id"], "pending")


def apply_note(chat: Chat, operation: SetNote | RemoveNote, now: datetime) -> NoteSet | NoteRemoved:
    given = rows.operation_row(operation)
    # A replay is answered whatever its key, so a bad key is not refused until after the look.
    spelled = limits.spelled(operation.key)
    key = str.__str__(spelled) if limits.storable(spelled, checks.NOTE_KEY) else None
    state = chat.note_state(given["id"], key, now)
    if first := state.receipt:
        if (first["run_id"], first["input_hash"]) != (given["run_id"], given["input_hash"]):
            raise invalid("id", "is already used for a note operation with other input")
        return rows.to_outcome(first)

    key, note = checks.label(operation.key, "key", checks.NOTE_KEY), None
    receipt = rows.receipt_row(given, chat.generation, key, now)
    if isinstance(operation, SetNote):
        note = rows.note_row(operation, given, key, utc(state.created_at) or now, now)
        if state.created_at is None and state.live_notes >= MAX_NOTES:
            raise invalid("key", f"is new, and a conversation holds at most {MAX_NOTES} notes")
    else:
        receipt["removed"] = state.created_at is not None
    chat.write_note(receipt, note)
    return rows.to_outcome(receipt)


def prune(chat: Chat, bounds: ConversationLimits, now: datetime, dry_run: bool) -> Trimmed:
    aged, most = aging(now, bounds, spare=chat.owner), bounds.max_stored_items
    if most is None:
        return chat.trim(aged, {}, dry_run)
    excess = {generation: count - most for generation, count in chat.counts(aged).items() if count > most}
    return chat.trim(aged, excess, dry_run)
