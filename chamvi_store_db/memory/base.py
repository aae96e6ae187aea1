"""The memory store's data: the database store's rows, behind one lock."""

import copy
import functools
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Concatenate, Final, NamedTuple, ParamSpec, Self, TypeVar

from chamvi_store_db.clock import Clock
from chamvi_store_db.memory.chat_data import ChatData
from chamvi_store_db.memory.locking import StoreLock, ViewLock
from chamvi_store_db.memory.run_index import RunIndex
from chamvi_store_db.memory.stream_data import StreamData
from chamvi_store_db.memory.undo import LoggedTable, UndoLog
from chamvi_store_db.records.streams import StreamEntry
from chamvi_store_db.repositories.base import Repository
from chamvi_store_db.repositories.checkpoints import StoredCheckpoint
from chamvi_store_db.repositories.waiting import Wakeups
from chamvi_store_db.rows.agent_revisions import RevisionRow
from chamvi_store_db.rows.artifacts import ArtifactRow
from chamvi_store_db.rows.checkpoints import CheckpointRow
from chamvi_store_db.rows.document_index import Filter
from chamvi_store_db.rows.effects import EffectRow
from chamvi_store_db.rows.idempotency import KeyRow
from chamvi_store_db.rows.locks import LockRow
from chamvi_store_db.rows.runs import RunColumns
from chamvi_store_db.rows.steps import StepRow
from chamvi_store_db.transcripts.hints import Hints

T = TypeVar("T")
P = ParamSpec("P")
R = TypeVar("R", bound="HoldsData")

POLL_INTERVAL: Final = 0.02
"""The seconds between two looks for those who wait."""


class StoredDocument(NamedTuple):
    text: str
    fields: set[bytes]
    field_names: set[bytes] | None

    def matches(self, wanted: Filter) -> bool:
        names = self.field_names
        return names is not None and self.fields.issuperset(wanted.fields) and names.isdisjoint(wanted.absent)


class Data:
    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self.hints = Hints()
        self.lock: StoreLock | ViewLock = StoreLock()
        self.undo: UndoLog | None = None
        self.sequence = itertools.count(1)
        self.runs = RunIndex()
        self.steps: dict[str | None, list[StepRow]] = {}
        self.step_keys: dict[str, set[str]] = {}
        self.waiters: dict[str, dict[str, int | None]] = {}
        """For an unfinished run, the `wait_id` of each run that has paused for it."""
        self.awaited_ids: dict[str, set[str]] = {}
        """For a run, all that it has ever paused for."""
        self.limits: dict[str, int] = {}
        self.wakeups = Wakeups()
        self.checkpoints: dict[str | None, StoredCheckpoint] = {}
        self.keys: dict[bytes, KeyRow] = {}
        self.locks: dict[str | None, LockRow] = {}
        self.effects: dict[str | None, EffectRow] = {}
        self.state: dict[str | None, dict[Any, str]] = {}
        self.documents: dict[tuple[str | None, str | None], dict[Any, StoredDocument]] = {}
        self.artifacts: dict[str | None, ArtifactRow] = {}
        self.artifact_ids: dict[str | None, list[str]] = {}
        self.revisions: dict[str | None, RevisionRow] = {}
        self.chats: dict[str, ChatData] = {}
        self.streams: dict[Any, StreamData] = {}
        self.stream_receipts: dict[tuple[str, bytes], StreamEntry | None] = {}

    @contextmanager
    def transaction(self) -> "Iterator[Data]":
        """The data as a transaction's view has it: each table logs what it must put back."""
        if self.undo:
            with self.lock:  # which refuses a view that is over
                savepoint = self.undo.savepoint()
            with savepoint:
                yield self
            return
        assert isinstance(self.lock, StoreLock)
        view, log, lock = copy.copy(self), UndoLog(), ViewLock(self.lock)
        view.undo, view.lock = log, lock
        vars(view).update(
            {name: LoggedTable(part, log) for name, part in vars(self).items() if type(part) is dict}
        )
        self.lock.begin()
        self.runs.undo = log
        try:
            with log.savepoint():
                yield view
        finally:
            self.runs.undo, lock.is_open = None, False
            self.lock.end()

    def live_chat(self, scope_id: str) -> ChatData | None:
        chat = self.chats.get(scope_id)
        return chat if chat and chat.row["agent"] else None

    def binds_to_unknown_scope(self, columns: RunColumns | CheckpointRow) -> bool:
        scope_id = columns.get("conversation_scope_id")
        return scope_id is not None and self.live_chat(scope_id) is None


class HoldsData:
    def __init__(self, data: Data) -> None:
        self._data = data


class MemoryRepository(HoldsData, Repository):
    def __init__(self, data: Data) -> None:
        super().__init__(data)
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
