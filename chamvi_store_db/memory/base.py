"""The memory store's data: the database store's rows, behind one lock."""

import functools
import itertools
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from chamvi_store_db.clock import Clock
from chamvi_store_db.memory.run_index import RunTable
from chamvi_store_db.repositories.base import Role
from chamvi_store_db.rows.runs import Row
from chamvi_store_db.transcripts.hints import Hints

T = TypeVar("T")
P = ParamSpec("P")
R = TypeVar("R", bound="MemoryRole")


@dataclass
class ChatData:
    row: Row
    items: dict[int, dict[str | None, Row]] = field(default_factory=dict)
    """By generation, then by id in the order of insertion."""
    notes: dict[str | None, Row] = field(default_factory=dict)
    receipts: dict[tuple[int, str], Row] = field(default_factory=dict)


class Data:
    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self.hints = Hints()
        self.lock = threading.RLock()
        self.sequence = itertools.count(1)
        self.runs = RunTable()
        self.steps: dict[str | None, list[Row]] = {}
        self.checkpoints: dict[str | None, Row] = {}
        self.keys: dict[Any, Row] = {}
        self.locks: dict[Any, Row] = {}
        self.effects: dict[str | None, Row] = {}
        self.state: dict[str | None, dict[Any, str]] = {}
        self.documents: dict[tuple[str | None, str | None], dict[Any, Row]] = {}
        self.artifacts: dict[str | None, Row] = {}
        self.artifact_ids: dict[str | None, list[str]] = {}
        self.revisions: dict[str | None, Row] = {}
        self.chats: dict[str, ChatData] = {}

    def live_chat(self, scope_id: str) -> ChatData | None:
        chat = self.chats.get(scope_id)
        return chat if chat and chat.row["agent"] else None

    def binds_to_unknown_scope(self, columns: Any) -> bool:
        scope_id = columns.get("conversation_scope_id")
        return scope_id is not None and self.live_chat(scope_id) is None


class MemoryRole(Role):
    def __init__(self, data: Data) -> None:
        self._data = data
        self._clock = data.clock
        self._hints = data.hints

    def _atomically(self, work: Callable[[Self], T]) -> T:
        with self._data.lock:
            return work(self)


def locked(method: Callable[Concatenate[R, P], T]) -> Callable[Concatenate[R, P], T]:
    @functools.wraps(method)
    def with_lock(self: R, /, *args: P.args, **kwargs: P.kwargs) -> T:
        with self._data.lock:
            return method(self, *args, **kwargs)

    return with_lock
