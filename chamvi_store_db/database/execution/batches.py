"""Group commit: calls of one kind that wait at the same moment go out as one statement.

There is no timer. A batch is what arrived in one turn of the event loop, or while its kind's lanes were busy.
Its statement serves only the calls that it can serve at once. Each of the others is then made alone.
"""

import threading
from collections.abc import Callable, Hashable, Mapping
from time import monotonic
from typing import Any, Final, TypeVar

from sqlalchemy.exc import DBAPIError

from chamvi_store_db.concurrency import Signal, let_others_run, place, run_detached
from chamvi_store_db.database.execution import listeners
from chamvi_store_db.database.execution.commands import ONE_WRITE, Afterwards
from chamvi_store_db.database.execution.connection import Terms
from chamvi_store_db.database.execution.patience import shielded

T = TypeVar("T")

_LEAST_CALLS: Final = 2
MOST_CALLS: Final = 64
_MOST_BYTES: Final = 512_000
_LANES: Final = 3
_STALLED: Final = 0.02
"""The seconds after which a statement, which may be waiting for a lock, gives up its lane."""


class Call(Signal):
    """What one caller asks of a batch, and is then told."""

    def __init__(
        self, params: Mapping[str, Any], subjects: tuple[Hashable, ...], then: Afterwards | None = None
    ) -> None:
        super().__init__()
        self.params = params
        self.subjects = subjects
        """The ids and keys that it writes, which no other call of its batch may."""
        self.then = then
        self.size = sum([len(value) for value in params.values() if type(value) in (str, bytes)])
        self.is_withdrawn = self.is_sent = self.is_over = False
        self.rows: list[Any] | None = None
        """`None` if the batch did not serve it."""
        self.error: BaseException | None = None


Send = Callable[[list[Call]], None]


def still_wanted(calls: list[Call]) -> list[Call]:
    """Those whose callers are still there. Ask just before sending them."""
    for call in calls:
        call.is_sent = True
    return [call for call in calls if not call.is_withdrawn]


class _Batch:
    def __init__(self, leader: Call) -> None:
        self.calls = [leader]
        self.repeats: list[Call] = []
        """Those that share a subject with one of the calls, and so come after them."""
        self.subjects = set(leader.subjects)
        self.size = leader.size


class _Line:
    """The batches of one kind: one that is gathering, and the starting times of those under way."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.gathering: _Batch | None = None
        self.lanes: list[float] = []

    def join(self, call: Call) -> _Batch:
        with self.lock:
            if (batch := self.gathering) is None:
                batch = self.gathering = _Batch(call)
            elif not batch.subjects.isdisjoint(call.subjects):
                batch.repeats.append(call)
            else:
                batch.calls.append(call)
                batch.subjects.update(call.subjects)
                batch.size += call.size
                if len(batch.calls) == MOST_CALLS or batch.size >= _MOST_BYTES:
                    self.gathering = None
                    batch.calls[0].set()
            return batch

    def gather(self, batch: _Batch) -> float:
        """Waits until the batch is full or a lane is free, and takes that lane."""
        try:
            let_others_run()
            while self.gathering is batch and len(latest := self.lanes[-_LANES:]) == _LANES:
                if (left := latest[0] + _STALLED - monotonic()) <= 0:
                    break
                batch.calls[0].wait(left)
        finally:
            with self.lock:
                if self.gathering is batch:
                    self.gathering = None
        self.lanes.append(lane := monotonic())
        return lane

    def leave(self, lane: float) -> None:
        self.lanes.remove(lane)
        if batch := self.gathering:
            batch.calls[0].set()


class Batches:
    def __init__(self, terms: Terms) -> None:
        self._terms = terms
        self._lines: dict[Hashable, _Line] = {}

    def run(self, what: Hashable, send: Send, call: Call, alone: Callable[[], T]) -> T | list[Any]:
        """The call's rows from a batch, or else the result of `alone`."""
        if call.size > ONE_WRITE or (context := listeners.context(self._terms.engine)) is None:
            return alone()
        kind = what, place(), context
        line = self._lines.get(kind) or self._lines.setdefault(kind, _Line())
        batch = line.join(call)
        if batch.calls[0] is call:
            try:
                lane = line.gather(batch)
            except BaseException:
                self._end(kind, line, batch, None)
                raise
            if len(batch.calls) < _LEAST_CALLS:
                try:
                    return alone()
                finally:
                    self._end(kind, line, batch, lane)
            label = listeners.label()

            def serve() -> None:
                try:
                    listeners.labelled(label, lambda: self._serve(send, batch.calls))
                finally:
                    self._end(kind, line, batch, lane)

            run_detached(serve)
        self._await(call)
        if call.error is not None:
            raise call.error
        return alone() if call.rows is None else call.rows

    def _serve(self, send: Send, calls: list[Call]) -> None:
        """After an error of the server's, nothing is stored. After any other, that is unknown."""
        try:
            send(calls)
        except BaseException as error:
            if not (isinstance(error, DBAPIError) and _is_refusal(error)):
                for call in calls:
                    call.error = error

    def _await(self, call: Call) -> None:
        try:
            while not call.is_over:
                call.wait()
        except BaseException:
            call.is_withdrawn = True
            if call.is_sent and not call.is_over:  # so that it does not land after the caller's next call
                grace = self._terms.patience.for_interruption
                shielded(lambda: call.wait(grace), is_async=self._terms.engine.dialect.is_async)
            raise

    def _end(self, kind: Hashable, line: _Line, batch: _Batch, lane: float | None) -> None:
        if lane is not None:
            line.leave(lane)
        if not line.lanes and line.gathering is None:
            self._lines.pop(kind, None)
        for call in (*batch.calls, *batch.repeats):
            call.is_over = True
            call.set()


def _is_refusal(error: DBAPIError) -> bool:
    return bool(getattr(error.orig, "sqlstate", None)) and not error.connection_invalidated
