"""What the owner of a turn writes: its replies, their marks and the turn's end.

Each statement takes the chat's lock itself, if that is free and the turn is the caller's, and otherwise gives
no row. So it can be tried at once, alone or in a batch, before the call waits for the lock and looks.
"""

from typing import Any, Literal

from sqlalchemy import CTE, Select, case, literal, select, true, update
from sqlalchemy.dialects.postgresql import insert

from chamvi_store_db.database.calls import number, numbered
from chamvi_store_db.database.conversations import seeks
from chamvi_store_db.database.conversations.statements import THIS_CHAT, TURN_COLUMNS
from chamvi_store_db.database.execution.statements import Statement, read, variants
from chamvi_store_db.database.sql import (
    CHATS,
    ITEMS,
    Sql,
    among,
    array_param,
    looked_up,
    matches,
    param,
    params,
    readables,
    row_address,
    unindexed,
)
from chamvi_store_db.rows.conversations import ItemRow

_IS_OWNER = CHATS.c.active_run_id == param(ITEMS.c.run_id)
_SEQ = seeks.seq_of(param(ITEMS.c.id))


def _held(many: bool, owned: Sql, *columns: Sql) -> CTE:
    """Each call's chat, locked, if it is as this statement saw it. Then so are its pending items."""
    address = row_address(CHATS).label("address")
    chat: Select[Any] = select(address).where(THIS_CHAT).limit(1).correlate(None)
    seen = chat.lateral("seen")
    locked = (
        chat.add_columns(CHATS.c.id, CHATS.c.active_run_id)
        .where(unindexed(*matches(CHATS, "generation")), unindexed(owned))
        .with_for_update(key_share=True, skip_locked=True)
        .lateral("locked")
    )
    calls = numbered() if many else select(true()).subquery("call")
    joined = calls.join(seen, true()).join(locked, locked.c.address == seen.c.address)
    held = select(locked.c.id, locked.c.active_run_id, *columns, *number(calls)).select_from(joined)
    return held.cte("chat").prefix_with("MATERIALIZED")


@variants()
def add(many: bool) -> Any:
    """It gives no row either if the item's id is taken."""
    chat, item = _held(many, _IS_OWNER), params(ITEMS)
    source = select(*item.values()).select_from(chat)
    statement = insert(ITEMS).from_select(list(item), source).on_conflict_do_nothing()
    added = statement.returning(ITEMS.c.scope_id).cte("added")
    counted = update(CHATS).where(looked_up(CHATS.c.id, chat.c.id), chat.c.id == added.c.scope_id)
    return counted.values(item_count=CHATS.c.item_count + 1).returning(CHATS.c.generation, *number(chat))


@variants()
def mark(status: Literal["pending", "sent"], many: bool) -> Any:
    """For an item of whichever run holds the turn."""
    chat = _held(many, CHATS.c.active_run_id.is_not(None), _SEQ.label("seq"))
    owned = looked_up(ITEMS.c.seq, chat.c.seq), unindexed(ITEMS.c.run_id == chat.c.active_run_id)
    statement = (
        update(ITEMS).where(*owned).values(status=literal(status)).returning(ITEMS.c.seq, *number(chat))
    )
    if status == "sent":
        return statement
    # Whatever makes an item pending must also write the chat's row, for `_held` to notice.
    touched = update(CHATS).where(looked_up(CHATS.c.id, chat.c.id)).values(item_count=CHATS.c.item_count)
    return statement.add_cte(touched.cte("touched"))


@variants()
def end(many: bool) -> Any:
    item = ITEMS.c
    chat = _held(many, _IS_OWNER, array_param(item.id, "confirmed").label("confirmed"))
    pending = (
        looked_up(item.scope_id, chat.c.id),
        item.status == "pending",
        unindexed((item.generation == param(item.generation)) & (item.run_id == chat.c.active_run_id)),
    )
    status = case((among(item.id, chat.c.confirmed), "sent"), else_="unknown")
    settled = update(ITEMS).where(*pending).values(status=status).cte("settled")
    freed = update(CHATS).where(looked_up(CHATS.c.id, chat.c.id)).values(dict.fromkeys(TURN_COLUMNS))
    return freed.returning(CHATS.c.generation, *number(chat)).add_cte(settled)


STORED: Statement[ItemRow] = read(lambda: select(*readables(ITEMS)).where(ITEMS.c.seq == _SEQ))
