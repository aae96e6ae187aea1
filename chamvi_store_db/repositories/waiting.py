"""Calls that block: for a run to become due, and for a run to change. A waiter holds no connection."""

import time
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import Final, Generic, TypeVar

from sqlalchemy import exc

from chamvi_store_db.concurrency import Signal, Waiters

Q = TypeVar("Q", bound=Hashable)
A = TypeVar("A")

BACKSTOP: Final = 1.0
"""The most seconds between two looks of a waiter, whatever it hears or misses."""


class Wakeups:
    """Tells the callers that wait in `claim_next` to look again. By itself, only those of this store."""

    saw_limits = False
    """Whether the last claim met an agent's limit, so that the end of any run may let another start."""
    _topic: object = None

    def __init__(self) -> None:
        self._waiters: Waiters[Signal] = Waiters(None)

    def announce(self, *, committed: bool) -> None:
        """Call it after a write that may have made a run due, or have set a time for that."""
        for signal in self._waiters.all():
            signal.set()

    def listening(self, signal: Signal) -> AbstractContextManager[None]:
        return self._waiters.joined(self._topic, signal)

    def keep_listening(self) -> None:
        self._waiters.ensure_served()

    def next_look(self) -> float:
        """The most seconds to wait, if a write may be about to come that sends no wake-up."""
        return float("inf")

    def sleep(self, signal: Signal, seconds: float) -> None:
        self.keep_listening()
        signal.wait(min(seconds, self.next_look(), BACKSTOP))


class _Asker(Signal, Generic[Q, A]):
    def __init__(self, question: Q) -> None:
        super().__init__()
        self.question = question
        self.outcome: A | Exception | None = None

    def tell(self, outcome: A | Exception | None) -> None:
        if outcome is not None and self.outcome is None:
            self.outcome = outcome
            self.set()


class SharedPoll(Generic[Q, A]):
    """Asks all its waiters' questions about runs in one `look`, which answers those that it can."""

    def __init__(self, look: Callable[[list[Q]], dict[Q, A]], interval: float) -> None:
        self.look = look
        self._interval = interval
        self._waiters: Waiters[_Asker[Q, A]] = Waiters(self._poll)

    def wait(self, run_id: str, question: Q, deadline: float = float("inf")) -> A | None:
        """The answer, or `None` once `time.monotonic()` has reached the deadline."""
        asker: _Asker[Q, A] = _Asker(question)
        with self._waiters.joined(run_id, asker):
            while asker.outcome is None and (left := deadline - time.monotonic()) > 0:
                self._waiters.ensure_served()
                asker.wait(min(left, BACKSTOP))
        if isinstance(asker.outcome, Exception):
            raise asker.outcome
        return asker.outcome

    def offer(self, run_id: str, answer: Callable[[Q], A | None]) -> None:
        """Spares this process's waiters the rest of the interval, when it has changed the run itself."""
        for asker in self._waiters.of(run_id):
            asker.tell(answer(asker.question))

    def _poll(self) -> None:
        while self._waiters.remain():
            Signal().wait(self._interval)
            askers = self._waiters.all()
            try:
                answers = self.look(list({asker.question for asker in askers})) if askers else {}
            except (exc.OperationalError, exc.TimeoutError):
                pass  # the runs outlast an outage, and so do those who wait for them
            except Exception as error:
                for asker in askers:
                    asker.tell(error)
            else:
                for asker in askers:
                    asker.tell(answers.get(asker.question))
