"""What `begin_turn` reads under a conversation's lock. It costs what is recalled, however long the chat."""

from datetime import datetime
from typing import Any, TypedDict

from sqlalchemy import Subquery, and_, case, func, literal, null, select, true, union_all

from chamvi_store_db.database.conversations import seeks
from chamvi_store_db.database.conversations.statements import (
    AGED_ITEM,
    EXPIRED_NOTE,
    LIVE_NOTE,
    NOT_SPARED,
    RECENT,
    THIS_CHAT,
    chat_items,
    in_scope,
)
from chamvi_store_db.database.execution.statements import Statement, read, write
from chamvi_store_db.database.sql import (
    CHATS,
    ITEMS,
    LIMIT,
    NOTES,
    RECEIPTS,
    RUNS,
    Sql,
    among,
    array_param,
    count,
    each,
    matches,
    param,
    unindexed,
)
from chamvi_store_db.database.steps import locked_run
from chamvi_store_db.rows.conversation_ids import INPUT_PREFIX


class SentPage(TypedDict):
    """The fields of some `SentItem`s. An array is `None` where it would be empty."""

    seqs: list[int] | None
    run_ids: list[str] | None
    sizes: list[int] | None
    input_seqs: list[int | None] | None


class TriesRow(TypedDict):
    retries: int | None
    retries_at_turn: int | None


class SurveyRow(SentPage, TriesRow):
    has_input: bool
    has_aged: bool
    stored_items: int
    sent_items: int
    keys: list[str] | None
    note_sizes: list[int] | None
    times: list[datetime] | None


class TextRow(TypedDict):
    """An item, or with no `seq`, a note whose key is `id`."""

    seq: int | None
    id: str
    role: str
    text: str


def _sent_page() -> Any:
    """The sent items before a `seq`. It reads no texts: `octet_length` does not fetch a long one."""
    wanted = and_(ITEMS.c.status == "sent", RECENT, NOT_SPARED)
    item = seeks.newest(wanted, param(ITEMS.c.seq, "before"), LIMIT).c
    its_input = seeks.seq_of(literal(INPUT_PREFIX) + item.run_id, role="user")
    page = select(
        item.seq,
        item.run_id,
        func.octet_length(item.text).label("size"),
        case((item.role == "user", item.seq), else_=its_input).label("input_seq"),
    ).subquery("page")
    return select(*(func.array_agg(column).label(f"{column.name}s") for column in page.c))


def _aged() -> Subquery:
    items = chat_items(AGED_ITEM)
    current = items.c.generation == param(ITEMS.c.generation)
    counts = select(
        func.count().label("in_all"),
        func.count().filter(current).label("stored"),
        func.count().filter(current, items.c.status == "sent").label("sent"),
    )
    return counts.select_from(items).subquery("aged")


def _live_notes() -> Subquery:
    note = NOTES.c
    arrays = select(
        func.array_agg(note.key).label("keys"),
        func.array_agg(func.octet_length(note.key) + func.octet_length(note.text)).label("note_sizes"),
        func.array_agg(func.timezone("UTC", note.updated_at)).label("times"),
    )
    return arrays.where(*in_scope(NOTES), LIVE_NOTE).subquery("notes")


def _tries() -> list[Sql]:
    """Also keeps the run from being deleted."""
    run = locked_run().with_only_columns(RUNS.c.retries)
    receipt = select(RECEIPTS.c.retries).where(
        *in_scope(RECEIPTS), RECEIPTS.c.id == param(RECEIPTS.c.id, "receipt_id")
    )
    return [run.scalar_subquery().label("retries"), receipt.scalar_subquery().label("retries_at_turn")]


def _survey() -> Any:
    page, aged, notes = _sent_page().subquery("sent"), _aged(), _live_notes()
    # A chat has no pending item between turns, so these two counts leave the sent ones.
    stored = select(CHATS.c.item_count - CHATS.c.earlier_item_count).where(THIS_CHAT).scalar_subquery()
    sent = stored - count(ITEMS, *in_scope(ITEMS), ITEMS.c.status == "unknown")
    return select(
        seeks.seq_of(param(ITEMS.c.id, "input_id")).is_not(None).label("has_input"),
        *_tries(),
        ((aged.c.in_all > 0) | select(NOTES.c.key).where(EXPIRED_NOTE).exists()).label("has_aged"),
        (stored - aged.c.stored).label("stored_items"),
        (sent - aged.c.sent).label("sent_items"),
        page,
        notes,
    ).select_from(page.join(aged, true()).join(notes, true()))


def _texts() -> Any:
    item, note = ITEMS.c, NOTES.c
    items = select(item.seq, item.id, item.role, item.text)
    notes = select(null(), note.key, null(), note.text).where(*in_scope(NOTES))
    return union_all(
        each(array_param(item.seq, "seqs"), lambda seq: items.where(item.seq == seq)),
        notes.where(among(note.key, array_param(note.key, "keys"))),
    )


SURVEY: Statement[SurveyRow] = write(_survey)
SENT_PAGE: Statement[SentPage] = read(_sent_page)
TRIES: Statement[TriesRow] = write(lambda: select(*_tries()))
COUNT_SENT = read(
    lambda: select(func.count().label("count")).where(
        *matches(ITEMS, "run_id"), ITEMS.c.status == "sent", *map(unindexed, in_scope(ITEMS))
    )
)
TEXTS: Statement[TextRow] = read(_texts)
