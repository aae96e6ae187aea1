"""`conversations` on PostgreSQL: what is read or done without the lock."""

from collections.abc import Callable
from datetime import datetime
from functools import partial
from typing import Any, TypeVar

from sqlalchemy import BigInteger, Table, bindparam, func, literal, select, tuple_, union, union_all
from sqlalchemy.dialects.postgresql import insert

from chamvi_store_db.database.base import DatabaseRepository
from chamvi_store_db.database.conversations import replies
from chamvi_store_db.database.conversations.locked_chat import DatabaseChatTable
from chamvi_store_db.database.conversations.statements import (
    CHAT_COLUMNS,
    CUTOFF,
    LIVE_NOTE,
    PENDING_ITEM,
    THIS_CHAT,
    in_scope,
)
from chamvi_store_db.database.execution.batches import Call
from chamvi_store_db.database.execution.executor import Executor
from chamvi_store_db.database.execution.statements import Statement, read, write
from chamvi_store_db.database.sql import (
    CHATS,
    ITEMS,
    LIMIT,
    NOTES,
    NOW,
    OFFSET,
    RECEIPTS,
    Sql,
    count,
    matches,
    param,
    params,
    readables,
    split_total,
    with_total,
)
from chamvi_store_db.repositories.conversations import RECEIPT_PAGE, Conversations
from chamvi_store_db.repositories.conversations.locked_chat import Aging
from chamvi_store_db.rows.conversation_checks import IDENTITY_FIELDS, Scope
from chamvi_store_db.rows.conversations import ChatRow, ItemRow, NoteRow, ReceiptRow

R = TypeVar("R")


def _get() -> Any:
    return select(*CHAT_COLUMNS).where(THIS_CHAT, CHATS.c.agent != "")


def _resolve() -> Any:
    """Writes only for a new or an erased chat. Then the upsert also answers the loser of a race."""
    found, identity = _get().cte("found"), params(CHATS, IDENTITY_FIELDS)
    source = select(param(ITEMS.c.scope_id), literal(0), literal(0), *identity.values())
    statement = insert(CHATS).from_select(
        ["id", "generation", "item_count", *identity], source.where(~select(found.c.id).exists())
    )
    made = statement.on_conflict_do_update(index_elements=["id"], set_=identity).returning(CHATS.c.generation)
    return union_all(select(found.c.generation), select(made.cte("made")))


def _page(table: Table, order: str, *where: Sql) -> Any:
    where = (*in_scope(table), *where)
    page = select(table).where(*where).order_by(table.c[order]).limit(LIMIT).offset(OFFSET).subquery("page")
    return with_total(page, count(table, *where), [page.c[order]])


def _not_the_owners(table: Table) -> Sql:
    owner = select(CHATS.c.active_run_id).where(CHATS.c.id == table.c.scope_id).scalar_subquery()
    return table.c.run_id.is_distinct_from(owner)


def _untidy() -> Any:
    most = bindparam("most", type_=BigInteger)
    generations = (
        select(ITEMS.c.generation).where(ITEMS.c.scope_id == CHATS.c.id).group_by(ITEMS.c.generation)
    )
    too_long = generations.having(func.count() > most).exists()
    return union(
        select(ITEMS.c.scope_id).where(ITEMS.c.created_at <= CUTOFF, _not_the_owners(ITEMS)),
        select(NOTES.c.scope_id).where(NOTES.c.expires_at <= NOW),
        select(CHATS.c.id).where(CHATS.c.item_count > most, too_long),
    ).order_by("scope_id")


def _old_receipts() -> Any:
    order = RECEIPTS.c.generation, RECEIPTS.c.id
    old = (
        RECEIPTS.c.created_at <= CUTOFF,
        _not_the_owners(RECEIPTS),
        tuple_(*order) > tuple_(*map(param, order)),
    )
    return (
        select(*readables(RECEIPTS))
        .where(*matches(RECEIPTS, "scope_id"), *old)
        .order_by(*order)
        .limit(RECEIPT_PAGE)
    )


_GET: Statement[ChatRow] = read(_get)
_RESOLVE = write(_resolve)
_ITEMS: Statement[ItemRow] = read(lambda: _page(ITEMS, "seq"))
_PENDING: Statement[ItemRow] = read(
    lambda: select(*readables(ITEMS)).where(PENDING_ITEM, *matches(ITEMS, "run_id")).order_by(ITEMS.c.seq)
)
_NOTES: Statement[NoteRow] = read(lambda: _page(NOTES, "key", LIVE_NOTE))
_NOTE: Statement[NoteRow] = read(
    lambda: select(*readables(NOTES)).where(*in_scope(NOTES), *matches(NOTES, "key"), LIVE_NOTE)
)
_UNTIDY = read(_untidy)
_WITH_OLD_RECEIPTS = read(
    lambda: (
        select(RECEIPTS.c.scope_id)
        .where(RECEIPTS.c.created_at <= CUTOFF, _not_the_owners(RECEIPTS))
        .distinct()
    )
)
_OLD_RECEIPTS: Statement[ReceiptRow] = read(_old_receipts)


class DatabaseConversationRepository(DatabaseRepository, Conversations):
    def __init__(self, executor: Executor) -> None:
        super().__init__(executor)
        self._chats = DatabaseChatTable(executor)

    def _in(self, scope: Scope, statement: Statement[R], **values: object) -> list[R]:
        return self._executor.rows(
            statement, {"scope_id": scope.id, "generation": scope.generation, **values}
        )

    def _at_once(self, statement: Callable[[bool], Statement[Any]], scope: Scope, **values: object) -> bool:
        values |= {"scope_id": scope.id, "generation": scope.generation}
        alone = partial(self._executor.run, statement(False), values)
        return bool(self._executor.run_grouped(statement(True), Call(values, (scope.id,)), alone))

    def _added_at_once(self, scope: Scope, reply: ItemRow) -> bool:
        return self._at_once(replies.add, scope, **reply)

    def _confirmed_at_once(self, scope: Scope, item_id: str | None) -> bool:
        return self._at_once(partial(replies.mark, "sent"), scope, id=item_id)

    def _ended_at_once(self, scope: Scope, run_id: str, confirmed: list[str]) -> bool:
        return self._at_once(replies.end, scope, run_id=run_id, confirmed=confirmed)

    def _resolve(self, scope_id: str, identity: dict[str, str]) -> int:
        generation: int = self._executor.value(_RESOLVE, {**identity, "scope_id": scope_id})
        return generation

    def _get(self, scope_id: str) -> ChatRow | None:
        return self._executor.row(_GET, {"scope_id": scope_id})

    def _items(self, scope: Scope, limit: int, offset: int) -> tuple[list[ItemRow], int]:
        return split_total(self._in(scope, _ITEMS, limit=limit, offset=offset), "id")

    def _pending(self, scope: Scope, run_id: str) -> list[ItemRow]:
        return self._in(scope, _PENDING, run_id=run_id)

    def _notes(self, scope: Scope, limit: int, offset: int, now: datetime) -> tuple[list[NoteRow], int]:
        return split_total(self._in(scope, _NOTES, limit=limit, offset=offset, now=now), "key")

    def _note(self, scope: Scope, key: str | None, now: datetime) -> NoteRow | None:
        return next(iter(self._in(scope, _NOTE, key=key, now=now)), None)

    def _untidy(self, aging: Aging, most_items: int | None) -> list[str]:
        found = self._executor.run(_UNTIDY, {**aging._asdict(), "most": most_items})
        return [scope_id for (scope_id,) in found]

    def _with_old_receipts(self, cutoff: datetime) -> list[str]:
        return sorted(scope_id for (scope_id,) in self._executor.run(_WITH_OLD_RECEIPTS, {"cutoff": cutoff}))

    def _old_receipts(self, scope_id: str, cutoff: datetime, after: tuple[int, str]) -> list[ReceiptRow]:
        generation, id = after
        return self._in(Scope(scope_id, generation), _OLD_RECEIPTS, id=id, cutoff=cutoff)
