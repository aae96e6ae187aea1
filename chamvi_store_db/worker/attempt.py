"""One claim of a run: its agent is called, the steps in flight end, and the run is handed back."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from enum import IntEnum
from functools import partial
from typing import Any

from opentelemetry.trace import INVALID_SPAN, Span

from chamvi_store_db.concurrency import Signal
from chamvi_store_db.errors import ChamviError, FatalError, InvalidRunStateError, JobStopped, StepError
from chamvi_store_db.records.runs import TERMINAL, Run, RunError
from chamvi_store_db.worker import tracing
from chamvi_store_db.worker.failures import described, leaves, log, whereabouts
from chamvi_store_db.worker.journal import Journal
from chamvi_store_db.worker.lease import Lease
from chamvi_store_db.worker.runtime import Flight, Outcome, is_cancelled
from chamvi_store_db.worker.scope import Scope, current_scope
from chamvi_store_db.worker.settings import Agent, Settings

HandBack = Callable[[], Awaitable[Run | None]]


class Rank(IntEnum):
    """Of two reasons to stop, the higher one counts, or else the first."""

    NONE = 0
    ORDINARY = 1
    CUT_SHORT = 2
    FAILED = 3
    CANCELLED = 4
    LOST = 5


class Attempt:
    def __init__(self, settings: Settings, agent: Agent, run: Run) -> None:
        self.settings = settings
        self.runtime = settings.runtime
        self.store = settings.store
        self.run = run
        self.lease = Lease(settings, run, self)
        self.journal = Journal(settings, self.lease)
        self.span: Span = INVALID_SPAN
        self.is_draining = False
        self.aborted: str | None = None
        """Why not even a step in flight may go on."""
        self._agent = agent
        self._lock = threading.RLock()
        self._rank = Rank.NONE
        self._reason: str | None = None
        self._ending: HandBack | None = None
        self._root: Scope | None = None
        self._agent_flight = Flight()
        self._flights: set[Flight] = set()
        self._landed: Signal | None = None
        self._is_handing_back = False

    @property
    def root(self) -> Scope:
        """After the attempt, a task that the agent has left behind gets a closed one."""
        if (root := self._root) is None:
            root = Scope(None, self.runtime)
            root.closed = self._reason
        return root

    async def work(self, job: Any, prepare: Callable[["Attempt"], Awaitable[None]]) -> None:
        self._root = Scope(job, self.runtime)
        with tracing.attempt_span(self.run) as self.span:
            try:
                await prepare(self)
                if self._may_start():
                    self._end_with(await self._call_agent(job))
            except JobStopped:
                self.release()  # unless whatever raised it has said otherwise
            except Exception as error:
                self._end_with(Outcome(error=error))
            if self._flights:
                self._landed = Signal()
                while self._flights:
                    await self.runtime.wait(self._landed)
            self._is_handing_back = True
            run = await self._hand_back()
        self._root = self._ending = self.lease.holder = None  # cycles, which would wait for the collector
        if run is not None and self.settings.notify is not None:
            await self._notify(self.settings.notify, run)

    def stop(self, reason: str, hand_back: HandBack | None, rank: Rank = Rank.ORDINARY) -> None:
        """The agent may make no further job call. The steps in flight go on."""
        with self._lock:
            if rank > self._rank:
                self._rank, self._reason, self._ending = rank, reason, hand_back
            if (root := self._root) is not None:
                root.closed = self._reason

    def fail(self, error: RunError) -> None:
        self.stop("the run has failed", partial(self._finish, "failed", error=error), Rank.FAILED)

    def release(self, rank: Rank = Rank.ORDINARY) -> None:
        self.stop("the worker is stopping", partial(self.move, self.store.queue.release), rank)

    def cut_short(self) -> bool:
        """Ends a drain. `False` if a thread is still at work, so that the run must be left to its lease."""
        self.release(Rank.CUT_SHORT)
        self._abort()
        return not self._has_thread()

    def interrupt(self) -> None:
        """A task of the run was cancelled. Unless the worker did that, the loop is most likely closing."""
        if not self.aborted:
            back_off = partial(self._back_off, RunError("CancelledError", "the run's task was cancelled"))
            self.stop("its task was cancelled", None if self._has_thread() else back_off, Rank.CUT_SHORT)
            self._abort()

    def on_cancel(self) -> None:
        self.stop("the run is cancelled", partial(self._finish, "cancelled"), Rank.CANCELLED)
        self._abort()

    def on_loss(self) -> None:
        if not self._is_handing_back:  # a heartbeat may come just after the run has ended
            log.warning("run %r is no longer this worker's", self.run.id)
            self.stop("the run is no longer this worker's", None, Rank.LOST)
            self._abort()

    def take_off(self) -> Flight:
        with self._lock:
            self._flights.add(flight := Flight())
        return flight

    def land(self, flight: Flight) -> None:
        with self._lock:
            self._flights.discard(flight)
        if self._landed is not None:
            self._landed.set()

    def overdue(self, now: float) -> float:
        """The seconds by which a function that could not be stopped is past its timeout, if above zero."""
        return max((now - flight.deadline for flight in self._in_flight()), default=0)

    async def move(self, method: Callable[..., Any], *args: Any, **options: Any) -> Run | None:
        """Makes the fenced call that takes the run from this worker. Gives it if it is paused or over."""
        failed_calls = self.lease.failed_calls
        run: Run | None
        try:
            run = await self.lease.call(method, self.run, *args, **options)
        except InvalidRunStateError:
            if self.lease.failed_calls == failed_calls:
                log.warning("run %r was taken over before this worker could hand it back", self.run.id)
                return None
            run = await self.lease.call(self.store.runs.find_one, self.run.id)  # only the reply was lost
        is_release = method == self.store.queue.release
        return run if run and (run.status in TERMINAL or not (is_release or run.claim)) else None

    def _may_start(self) -> bool:
        run, most = self.run, self._agent.max_attempts
        if run.cancel_requested:
            self.on_cancel()
        elif run.attempts > most:
            message = f"its worker died or stalled, and {most} attempts in a row stored no step"
            self.fail(run.error or RunError("too_many_attempts", message))
        elif self.is_draining:
            self.release()
        return self._reason is None

    async def _call_agent(self, job: Any) -> Outcome:
        token = current_scope.set(self._root)
        task = self._agent_flight.task = asyncio.current_task() if self.runtime.is_async else None
        try:
            return Outcome(await self.runtime.result(self._agent.function(job, self.run.trigger.payload)))
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            if is_cancelled(error):
                self.interrupt()
            return Outcome(error=error)
        finally:
            self._agent_flight.task = None
            current_scope.reset(token)
            while task is not None and task.uncancel():
                pass

    def _end_with(self, outcome: Outcome) -> None:
        if (error := outcome.error) is None:
            self.stop("the agent has returned", partial(self._finish, "completed", output=outcome.value))
            return
        if self._reason is not None:
            return
        fatal = next((each for each in leaves(error) if _is_fatal(each)), None)
        tracing.report(self.span, fatal or error)
        log.warning("run %r of %r raised %s", self.run.id, self.run.agent, whereabouts(fatal or error))
        if fatal is not None:
            self.fail(described(fatal))
        else:
            self.stop("the agent has raised an error", partial(self._back_off, described(error)))

    async def _back_off(self, error: RunError) -> Run | None:
        attempts = 0 if self.journal.has_advanced else self.run.attempts
        if attempts >= self._agent.max_attempts:
            return await self._finish("failed", error=error)
        return await self.move(self.store.queue.release, delay=self._agent.delay(attempts), error=error)

    def _finish(self, status: str, **ending: Any) -> Awaitable[Run | None]:
        return self.move(self.store.queue.finish, status, **ending)

    async def _hand_back(self) -> Run | None:
        if (hand_back := self._ending) is None:
            return None
        try:
            try:
                return await hand_back()
            except ChamviError as error:  # a refusal of the output or the wait, which no attempt mends
                return await self._finish("failed", error=described(error))
        except JobStopped:
            return None

    async def _notify(self, notify: Callable[[Run], object], run: Run) -> None:
        seconds = self.settings.step_timeout.total_seconds()
        if error := (await self.runtime.call(Flight(), notify, (run,), seconds, apart=False)).error:
            log.warning("run %r: notify raised %s", run.id, whereabouts(error))

    def _abort(self) -> None:
        """Cancels each coroutine of the user's, once, so that its clean-up is left in peace."""
        was_aborted, self.aborted = self.aborted, self._reason
        if not was_aborted:
            for flight in (*self._in_flight(), self._agent_flight):
                flight.cancel()

    def _has_thread(self) -> bool:
        return not self.runtime.is_async or any(flight.on_thread for flight in self._in_flight())

    def _in_flight(self) -> list[Flight]:
        with self._lock:
            return list(self._flights)


def _is_fatal(error: BaseException | None) -> bool:
    """A step that let a final failure of its own step escape would only do so again."""
    if isinstance(error, StepError):
        return error.final or any(map(_is_fatal, leaves(error.__cause__)))
    return isinstance(error, FatalError)
