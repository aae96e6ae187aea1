"""Where job calls are numbered: in the agent itself, or in one try of a step's function."""

import threading
from contextlib import AbstractAsyncContextManager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Final

from chamvi_store_db.errors import StepError
from chamvi_store_db.records.runs import Usage
from chamvi_store_db.worker.failures import OpenFailures
from chamvi_store_db.worker.journal import CallId, Tag, added
from chamvi_store_db.worker.results import digest
from chamvi_store_db.worker.runtime import Runtime, branch
from chamvi_store_db.worker.turns import Turns

current_scope: Final[ContextVar["Scope | None"]] = ContextVar("chamvi_scope", default=None)
_lineage: Final[ContextVar[tuple[object, ...]]] = ContextVar("chamvi_lineage", default=())
"""The branches that have made job calls on the way to this one. A new task inherits it."""
_NONE: Final = frozenset[int]()


@dataclass(slots=True)
class Series:
    """The calls of one kind under one name, or under one key."""

    id: str
    first_caller: object
    lock: AbstractAsyncContextManager[Any] | None
    """Calls with the same key are one call, so they go one after the other."""
    count: int = 0
    open: int = 0
    is_shared: bool = False
    is_in_doubt: bool = False
    """Whether a call's arguments have changed, while no other branch was known to use the name."""


@dataclass(slots=True)
class Call:
    scope: "Scope"
    series: Series
    id: CallId
    name: str
    arguments: str
    serial: int
    lineage: tuple[object, ...]
    began_in_company: bool
    retries: int = 0
    """How often the run had been retried when the call's result was stored."""

    @property
    def is_parallel(self) -> bool:
        return self.began_in_company or self.scope.calls != self.serial

    @property
    def tag(self) -> Tag:
        return Tag(self.id, self.arguments, self.is_parallel, self.series.is_shared)


class Scope:
    def __init__(self, job: Any, runtime: Runtime, step: Call | None = None) -> None:
        self.job = job
        self.step = step
        self.owner = branch()
        self.usage: Usage | None = None
        self.closed: str | None = None
        """Why no further call may be made in it."""
        self.calls = 0
        self.turns: Turns | None = None
        self.unnoted = _NONE
        """The indexes of the failures that have become final, which the store does not know yet."""
        self._runtime = runtime
        self.lock: threading.Lock = threading.Lock() if step is None else step.scope.lock
        self._series: dict[tuple[str, ...], Series] = {}
        self._open = 0
        self._callers: set[object] = set()
        self._failures: OpenFailures | None = None

    @property
    def id(self) -> str:
        return "" if self.step is None else digest(*map(str, self.step.id))

    def open(self, kind: str, name: str, key: str | None, arguments: str) -> Call:
        """Numbers a call. It happens when the call is made, since tasks may start in any order."""
        lineage = self.lineage()
        caller, identity = lineage[-1], (kind, name) if key is None else (kind, "key", key)
        with self.lock:
            if (series := self._series.get(identity)) is None:
                lock = None if key is None else self._runtime.lock()
                series = self._series[identity] = Series(digest(*identity), caller, lock)
            number = series.count
            if key is None:
                series.count += 1
                series.is_shared |= series.open > 0 or caller is not series.first_caller
            in_company = self._open > 0 or caller is not self.owner
            series.open += 1
            self._open += 1
            serial = self.calls = self.calls + 1
            if self._failures and self.closed is None:
                self.unnoted |= self._failures.settle(lineage)
        if in_company and self.turns:
            self.turns.note_call(caller)
        return Call(
            self, series, CallId(self.id, series.id, number), name, arguments, serial, lineage, in_company
        )

    def leave(self, call: Call) -> None:
        with self.lock:
            call.series.open -= 1
            self._open -= 1

    def lineage(self) -> tuple[object, ...]:
        """The caller, after the branches that it is known to descend from."""
        if (caller := branch()) is self.owner:
            return (caller,)
        self._callers.add(caller)
        if (known := _lineage.get())[-1:] != (caller,):
            _lineage.set(known := (*known, caller))
        return self.owner, *known

    def hand_failure(self, call: Call, error: StepError, index: int) -> None:
        with self.lock:
            self._failures = self._failures or OpenFailures(self._runtime, self._callers)
            self._failures.add(error, index, call.lineage + self.lineage(), self.calls)

    def add_usage(self, usage: Usage) -> None:
        with self.lock:
            self.usage = added(self.usage or Usage(), usage)

    def close_outwards(self, reason: str) -> None:
        """The steps around a call that cannot go on will start again from their tops, so none is stored."""
        self.closed = self.closed or reason
        if self.step is not None:
            self.step.scope.close_outwards(reason)
