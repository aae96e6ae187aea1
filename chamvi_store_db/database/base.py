"""What every repository of the database store has."""

from collections.abc import Callable
from typing import Self, TypeVar

from sqlalchemy import Select, select

from chamvi_store_db.database.execution.executor import Executor
from chamvi_store_db.database.sql import CHATS, Sql, found, param
from chamvi_store_db.repositories.base import Repository

T = TypeVar("T")


class DatabaseRepository(Repository):
    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._clock = executor.clock
        self._hints = executor.hints

    def _atomically(self, work: Callable[[Self], T]) -> T:
        return self._executor.transact(lambda executor: work(type(self)(executor)))


def known_scope() -> Select[tuple[str]]:
    """The conversation that a run or a checkpoint is being bound to, unless it is erased."""
    return select(CHATS.c.id).where(
        CHATS.c.id == param(CHATS.c.id, "conversation_scope_id"), CHATS.c.agent != ""
    )


def scope_gate(bound: bool, many: bool = False) -> list[Sql]:
    """The condition for a write that binds to a conversation.

    It stands in for the foreign key, whose violation would abort a caller's transaction. Its lock waits
    for an erasure, and is taken before the run's, as erasure takes them.
    """
    if not bound:
        return []
    scope = known_scope().with_for_update(read=True, key_share=True, skip_locked=many)
    return [found(scope) if many else select(scope.cte("scope").c.id).exists()]
