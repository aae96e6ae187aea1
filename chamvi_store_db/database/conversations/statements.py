"""The statements that run under a conversation's lock.

Each comes after the one that takes the lock, so that it sees what the previous holder committed.
"""

from datetime import datetime
from typing import Any, Final

from sqlalchemy import (
    Subquery,
    Table,
    and_,
    delete,
    func,
    or_,
    select,
    true,
    union_all,
    update,
)
from sqlalchemy.dialects.postgresql import insert

from chamvi_store_db.database.conversations import seeks
from chamvi_store_db.database.execution.statements import Statement, read, variants, write
from chamvi_store_db.database.sql import (
    CHATS,
    ITEMS,
    NOTES,
    NOW,
    RECEIPTS,
    Sql,
    among,
    array_of,
    array_param,
    count,
    matches,
    param,
    params,
    readable,
    readables,
    time_param,
    unindexed,
    upsert,
)
from chamvi_store_db.repositories.conversations.locked_chat import (
    RECEIPT_IDENTITY,
    Lock,
)
from chamvi_store_db.rows.conversation_checks import IDENTITY_FIELDS
from chamvi_store_db.rows.conversations import ReceiptRow, TurnRow

CUTOFF: Final = time_param("cutoff")
CHAT_COLUMNS: Final = [CHATS.c[name] for name in ("id", *IDENTITY_FIELDS, "generation", "active_run_id")]
THIS_CHAT: Final = CHATS.c.id == param(ITEMS.c.scope_id)
LIVE_NOTE: Final = or_(NOTES.c.expires_at.is_(None), NOTES.c.expires_at > NOW)
TURN_COLUMNS: Final = tuple(TurnRow.__annotations__)
_SPARE: Final = param(ITEMS.c.run_id, "spare")
EXPIRED_NOTE: Final = and_(*matches(NOTES, "scope_id"), unindexed(NOTES.c.expires_at <= NOW))
NOT_SPARED: Final = ITEMS.c.run_id.is_distinct_from(_SPARE)
# With no retention the cutoff is NULL, so that no item is aged and every item is recent.
RECENT: Final = (ITEMS.c.created_at <= CUTOFF).self_group().is_not(true())
AGED_ITEM: Final = and_(ITEMS.c.created_at <= CUTOFF, NOT_SPARED)
# Without `generation`, the index of every item cannot tie with that of the few pending ones.
PENDING_ITEM: Final = and_(
    *matches(ITEMS, "scope_id"), unindexed(*matches(ITEMS, "generation")), ITEMS.c.status == "pending"
)


def in_scope(table: Table) -> list[Sql]:
    return matches(table, "scope_id", "generation")


def chat_items(*where: Sql) -> Subquery:
    """Of every generation. The order keeps the planner to an index that leads with the chat."""
    columns = ITEMS.c.seq, ITEMS.c.generation, ITEMS.c.status
    return select(*columns).where(*matches(ITEMS, "scope_id"), *where).order_by(ITEMS.c.created_at).subquery()


@variants()
def lock(mode: Lock) -> Any:
    """FOR NO KEY UPDATE orders the writers of one chat, without holding up the binding of runs to it."""
    query = select(*CHAT_COLUMNS).where(THIS_CHAT)
    return query if mode == "none" else query.with_for_update(key_share=mode == "write")


@variants()
def trim(dry_run: bool) -> Any:
    item = ITEMS.c
    arrays = func.unnest(
        array_param(item.generation, "generations"), array_param(item.generation, "excesses")
    )
    over = arrays.table_valued("generation", "excess").render_derived("over")
    surplus = seeks.oldest(over.c.generation, NOT_SPARED & RECENT, over.c.excess)
    doomed = union_all(
        select(chat_items(AGED_ITEM).c.seq), select(surplus.c.seq).join_from(over, surplus, true())
    )
    seqs = doomed.cte("doomed")
    if dry_run:
        return select(count(seqs).label("items"), count(NOTES, EXPIRED_NOTE).label("notes"))
    items = (
        delete(ITEMS).where(among(item.seq, array_of(select(seqs)))).returning(item.generation).cte("items")
    )
    notes = delete(NOTES).where(EXPIRED_NOTE).returning(NOTES.c.key).cte("notes")
    earlier = count(items, items.c.generation < param(item.generation))
    counted = (
        update(CHATS)
        .where(THIS_CHAT)
        .values(
            item_count=CHATS.c.item_count - count(items),
            earlier_item_count=CHATS.c.earlier_item_count - earlier,
        )
    )
    return counted.returning(count(items).label("items"), count(notes).label("notes"))


@variants()
def begin(has_input: bool) -> Any:
    statement = update(CHATS).where(THIS_CHAT).values(params(CHATS, TURN_COLUMNS))
    if not has_input:
        return statement
    added = insert(ITEMS).values(params(ITEMS)).cte("added")
    return statement.values(item_count=CHATS.c.item_count + 1).add_cte(added)


def _counts() -> Any:
    kept = chat_items(RECENT | ~NOT_SPARED)
    return select(kept.c.generation, func.count().label("count")).group_by(kept.c.generation)


class NoteStateRow(ReceiptRow):
    """The columns of the receipt are `None` if there is none."""

    live_notes: int
    note_created_at: datetime | None


def _note_state() -> Any:
    same_key = NOTES.c.key == param(NOTES.c.key)
    first_set = func.timezone("UTC", func.min(NOTES.c.created_at).filter(same_key))
    notes = select(func.count().label("live_notes"), first_set.label("note_created_at"))
    live = notes.where(*in_scope(NOTES), LIVE_NOTE).subquery("notes")
    receipt = and_(*in_scope(RECEIPTS), *matches(RECEIPTS, "id"))
    return select(live, *readables(RECEIPTS)).outerjoin_from(live, RECEIPTS, receipt)


@variants()
def write_note(sets: bool) -> Any:
    same_key = NOTES.c.key == param(NOTES.c.key)
    expired = NOTES.c.expires_at <= param(NOTES.c.expires_at, "now")
    # One statement cannot both delete and upsert a row, so an expired note of this key is overwritten.
    gone = and_(unindexed(expired), ~same_key) if sets else or_(expired, same_key)
    writes = [delete(NOTES).where(*in_scope(NOTES), gone).cte("gone")]
    if sets:
        writes.append(upsert(NOTES).cte("stored"))
    values = params(RECEIPTS) | {"created_at": NOW}
    return insert(RECEIPTS).values(values).add_cte(*writes)


def _drop_receipts() -> Any:
    columns = [RECEIPTS.c[name] for name in RECEIPT_IDENTITY]
    arrays = func.unnest(*(array_param(column, f"each_{column.name}") for column in columns))
    given = arrays.table_valued(*RECEIPT_IDENTITY).render_derived("given")
    same = (column == given.c[column.name] for column in columns)
    return delete(RECEIPTS).where(*matches(RECEIPTS, "scope_id"), *same).returning(RECEIPTS.c.generation)


@variants()
def advance(*drop: str) -> Any:
    tables = {"notes": NOTES, "receipts": RECEIPTS}
    writes = [
        delete(table).where(*matches(table, "scope_id")).cte(part)
        for part, table in tables.items()
        if part in drop
    ]
    if "notes" not in drop:
        moved = update(NOTES).where(*in_scope(NOTES), LIVE_NOTE).values(generation=NOTES.c.generation + 1)
        writes += [moved.cte("moved"), delete(NOTES).where(EXPIRED_NOTE).cte("expired")]
    values: dict[str, Any] = {"generation": CHATS.c.generation + 1, "earlier_item_count": CHATS.c.item_count}
    if "items" in drop:
        writes.append(
            delete(ITEMS).where(among(ITEMS.c.seq, array_of(select(chat_items().c.seq)))).cte("items")
        )
        values |= {"item_count": 0, "earlier_item_count": 0}
    if "identity" in drop:
        values |= dict.fromkeys(IDENTITY_FIELDS, "")
    return update(CHATS).where(THIS_CHAT).values(values).add_cte(*writes)


SNAPSHOT: Statement[TurnRow] = read(
    lambda: select(*(readable(CHATS.c[name]) for name in TURN_COLUMNS)).where(THIS_CHAT)
)
COUNTS = read(_counts)
WRITE_RECEIPT = write(lambda: upsert(RECEIPTS))
NOTE_STATE: Statement[NoteStateRow] = read(_note_state)
DROP_RECEIPTS = write(_drop_receipts)
