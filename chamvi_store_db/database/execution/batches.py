"""Group commit: calls of one kind that wait at the same moment go out as one statement.

There is no timer. A batch goes when it is full, when it holds about half of the callers, or when no other is
under way. So a crowd takes turns in two groups: while the server stores one, this process prepares the other.

A batch's statement serves only the calls that it can serve at once. Each of the others is then made alone.
"""

import threading
from collections.abc import Callable, Hashable, Mapping
from operator import length_hint
from time import monotonic
from typing import Any, Final, TypeVar

from sqlalchemy.exc import DBAPIError

from chamvi_store_db.concurrency import Signal, let_others_run, place, run_detached
from chamvi_store_db.database.execution import internals, listeners
from chamvi_store_db.database.execution.commands import ONE_WRITE, Afterwards
from chamvi_store_db.database.execution.connection import Terms
from chamvi_store_db.database.execution.patience import shielded

T = TypeVar("T")

_LEAST_CALLS: Final = 2
_WORTH_HASTE: Final = 8
"""A smaller batch waits for the end of the event loop's turn, even if it has its share."""
MOST_CALLS: Final = 64
_MOST_BYTES: Final = 512_000
_LANES: Final = 3
_STALLED: Final = 0.02
"""The seconds after which a statement, which may be waiting for a lock, gives up its lane."""


class Call(Signal):
    """What one caller asks of a batch, and is then told."""

    is_withdrawn = is_sent = is_over = False
    rows: list[Any] | None = None
    """`None` if the batch did not serve it."""
    error: BaseException | None = None

    def __init__(
        self, params: Mapping[str, Any], subjects: tuple[Hashable, ...], then: Afterwards | None = None
    ) -> None:
        self.params = params
        self.subjects = subjects
        """The ids and keys that it writes, which no other call of its batch may."""
        self.then = then
        self.size = sum(map(length_hint, filter(None, params.values())))


Send = Callable[[list[Call]], None]


def still_wanted(calls: list[Call]) -> list[Call]:
    """Those whose callers are still there. Ask just before sending them."""
    for call in calls:
        call.is_sent = True
    return [call for call in calls if not call.is_withdrawn]


class _Batch:
    def __init__(self) -> None:
        self.calls: list[Call] = []
        """The first is its leader, who sends it unless a later one does."""
        self.repeats: list[Call] = []
        """Those that share a subject with one of the calls, and so come after them."""
        self.subjects: set[Hashable] = set()
        self.size = 0
        self.lane: float | None = None
        """When it was closed."""
        self.sender: Call | None = None
        self.duty = threading.Lock()
        """Whoever gets this ends the batch: its sending, or else a sender that is interrupted before that."""


class _Line:
    """The callers of one kind, the batch that is gathering, and the starting times of those under way."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.callers: set[Call] = set()
        self.gathering: _Batch | None = None
        self.lanes: list[float] = []

    def join(self, call: Call) -> tuple[_Batch, bool]:
        """The call's batch, and whether the caller must send it now."""
        with self.lock:
            self.callers.add(call)
            if (batch := self.gathering) is None:
                batch = self.gathering = _Batch()
            elif not batch.subjects.isdisjoint(call.subjects):
                batch.repeats.append(call)
                return batch, False
            batch.calls.append(call)
            batch.subjects.update(call.subjects)
            batch.size += call.size
            count = len(batch.calls)
            if count == MOST_CALLS or batch.size >= _MOST_BYTES:
                return batch, self._close(batch, call)
            if count > 1 and self._has_share(count):
                if _WORTH_HASTE <= count < len(self.callers) <= 2 * count:
                    return batch, self._close(batch, call)
                batch.calls[0].set()
            return batch, False

    def gather(self, batch: _Batch) -> bool:
        """Waits until the batch may go. `False` if another caller has sent it by then."""
        let_others_run()
        while (
            self.gathering is batch and (latest := self.lanes[-1:]) and not self._has_share(len(batch.calls))
        ):
            if (left := latest[0] + _STALLED - monotonic()) <= 0:
                break
            batch.calls[0].wait(left)
        return self.take(batch)

    def take(self, batch: _Batch) -> bool:
        with self.lock:
            return self.gathering is batch and self._close(batch, batch.calls[0])

    def end(self, batch: _Batch) -> None:
        assert batch.lane is not None
        with self.lock:
            self.lanes.remove(batch.lane)
            following = self.gathering
        if following:
            following.calls[0].set()
        for call in (*batch.calls, *batch.repeats):
            call.is_over = True
            call.set()

    def _has_share(self, count: int) -> bool:
        """Whether that is about half of the callers. Up to three callers never wait for one another."""
        return len(self.lanes) < _LANES and 2 * count + 2 >= len(self.callers)

    def _close(self, batch: _Batch, sender: Call) -> bool:
        self.gathering = None
        batch.sender, batch.lane = sender, monotonic()
        self.lanes.append(batch.lane)
        return True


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
        batch, sends = line.join(call)
        try:
            if sends or (batch.calls[0] is call and line.gather(batch)):
                if len(batch.calls) < _LEAST_CALLS:
                    try:
                        batch.duty.acquire()
                        return alone()
                    finally:
                        line.end(batch)
                self._launch(send, line, batch)
            while not call.is_over:
                call.wait()
        except BaseException:
            self._withdraw(call, line, batch)
            raise
        finally:
            line.callers.remove(call)
            if not line.callers:
                self._lines.pop(kind, None)
        if call.error is not None:
            raise call.error
        return alone() if call.rows is None else call.rows

    def _launch(self, send: Send, line: _Line, batch: _Batch) -> None:
        """After an error of the server's, nothing is stored. After any other, that is unknown."""
        label = listeners.label() if internals.is_observed(self._terms.engine) else ""

        def serve() -> None:
            if not batch.duty.acquire(blocking=False):
                return
            try:
                listeners.labelled(label, lambda: send(batch.calls))
            except BaseException as error:
                if not (isinstance(error, DBAPIError) and _is_refusal(error)):
                    for call in batch.calls:
                        call.error = error
            finally:
                line.end(batch)

        run_detached(serve)

    def _withdraw(self, call: Call, line: _Line, batch: _Batch) -> None:
        call.is_withdrawn = True
        if batch.calls[0] is call:
            line.take(batch)
        if batch.sender is call and batch.duty.acquire(blocking=False):  # the others go alone
            line.end(batch)
        elif call.is_sent and not call.is_over:  # so that it does not land after the caller's next call
            grace = self._terms.patience.for_interruption
            shielded(lambda: call.wait(grace), is_async=self._terms.engine.dialect.is_async)


def _is_refusal(error: DBAPIError) -> bool:
    return bool(getattr(error.orig, "sqlstate", None)) and not error.connection_invalidated
