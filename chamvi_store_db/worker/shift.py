"""One spell of a worker's work, from its start to the end of its drain."""

import threading
import time
from collections.abc import Awaitable, Callable
from datetime import datetime, timedelta
from typing import Any, Final

from chamvi_store_db.concurrency import Signal
from chamvi_store_db.errors import ChamviError, SchemaError
from chamvi_store_db.records.runs import Run
from chamvi_store_db.worker.attempt import Attempt
from chamvi_store_db.worker.failures import log
from chamvi_store_db.worker.lease import FIRST_PAUSE, LONGEST_PAUSE
from chamvi_store_db.worker.runtime import Work
from chamvi_store_db.worker.schedule import Chores
from chamvi_store_db.worker.settings import Agent, Settings
from chamvi_store_db.worker.suspects import Suspects, is_suspect
from chamvi_store_db.worker.waits import store_answer

_WAIT: Final = timedelta(seconds=0.25)
"""How long one claim waits for a run, and so how long an idle worker may take to stop."""
_POLL: Final = 0.05
"""The seconds between two claims that cannot wait in the store, since something here may change first."""
_CHORES: Final = 0.25
_LAST_WRITES: Final = 3.0
"""The seconds after `grace` in which cancelled steps end, and their runs are released."""
_BATCH: Final = 250


class Shift:
    def __init__(
        self, settings: Settings, agents: dict[str, Agent], chores: Chores, job: Callable[[Attempt], Any]
    ) -> None:
        self._settings = settings
        self._runtime = settings.runtime
        self._store = settings.store
        self._agents = agents
        self._chores = chores
        self._job = job
        self._suspects = Suspects(settings)
        self._lock = threading.Lock()
        self._hand: set[Attempt] = set()
        self._suspect: Attempt | None = None
        self._ended = 0
        self._renewed_at: datetime | None = None
        """By the store's clock, a time at which every lease in hand was whole."""
        self._loops: set[Signal] = set()
        """For each loop that is running in the background, what wakes it."""
        self._room, self._beat, self._changed = Signal(), Signal(), Signal()
        self._is_stopping = self._is_hurried = self._is_over = False

    def stop(self) -> None:
        """It takes no lock, since a signal handler calls it."""
        if not self._is_stopping:
            self._is_stopping = True
            for attempt in self._hand.copy():
                attempt.is_draining = True
            for signal in (*self._loops.copy(), self._changed):
                signal.set()

    def hurry(self) -> None:
        """Ends the grace of a drain."""
        self._is_hurried = True
        self.stop()
        self._changed.set()

    async def serve(self) -> None:
        ticks, purges = Signal(), Signal()
        self._spawn(self._keep_alive(), self._beat)
        self._spawn(self._repeat("claim", self._claim_or_wait, self._room, 0), self._room)
        self._spawn(self._repeat("start the scheduled runs", self._tick, ticks, _CHORES), ticks)
        self._spawn(self._repeat("purge", self._chores.purge, purges, _CHORES), purges)
        try:
            while not self._is_stopping:
                await self._runtime.wait(self._changed)
        finally:
            await self._drain()

    async def work_until_idle(self) -> None:
        """A test should hear of a store that stays down, so this gives up after a lease."""
        self._spawn(self._keep_alive(), self._beat)
        failing_since = None
        try:
            while not self._is_stopping:
                ended = self._ended
                try:
                    await self._tick()
                    await self._chores.purge()
                    is_busy = await self._claim(None)
                except Exception as error:
                    failing_since = failing_since or time.monotonic()
                    waited = time.monotonic() - failing_since
                    if isinstance(error, ChamviError) or waited > self._settings.lease.total_seconds():
                        raise
                    await self._runtime.sleep(FIRST_PAUSE)
                    continue
                failing_since = None
                if not is_busy and self._hand:
                    await self._runtime.wait(self._room, _POLL)
                elif not is_busy and ended == self._ended:
                    return
        finally:
            await self._drain()

    async def _tick(self) -> None:
        await self._chores.tick({name: agent.schedule for name, agent in self._agents.copy().items()})

    async def _repeat(
        self, what: str, work: Callable[[], Awaitable[None]], wake: Signal, every: float
    ) -> None:
        pause = 0.0
        while not self._is_stopping:
            try:
                await work()
                pause = 0
            except Exception as error:
                if not pause:
                    cause = str(error) if isinstance(error, SchemaError) else type(error).__name__
                    log.warning("the worker cannot %s, and keeps trying: %s", what, cause)
                pause = min(max(pause * 2, FIRST_PAUSE), LONGEST_PAUSE)
            if pause or every:
                await self._runtime.wait(wake, max(pause, every))

    async def _claim_or_wait(self) -> None:
        if len(self._hand) >= self._settings.concurrency or not self._agents:
            await self._runtime.wait(self._room, LONGEST_PAUSE)
        elif self._suspects.waiting:
            if not await self._claim(None):
                await self._runtime.wait(self._room, _WAIT.total_seconds())
        else:
            await self._claim(_WAIT)
            await self._runtime.breathe()

    async def _claim(self, wait: timedelta | None) -> bool:
        """Whether it found any run, or has one to start next."""
        settings = self._settings
        if (room := settings.concurrency - len(self._hand)) <= 0:
            return False
        if self._suspect is None and (run := await self._suspects.take_next()):
            self._start(run)
            return True
        if self._may_have_lapsed():
            await self._renew()
        runs: list[Run] = await self._runtime.result(
            self._store.queue.claim_next(
                settings.name,
                settings.lease,
                agent=list(self._agents),
                limit=min(room, _BATCH),
                wait=wait,
                unless=lambda: self._is_stopping or self._may_have_lapsed(),
            )
        )
        if taken_over := {run.id for run in runs if run.lost_claims}:
            for attempt in self._hand.copy():
                if attempt.run.id in taken_over:
                    attempt.lease.hear(None)
        for run in runs:
            if not is_suspect(run):
                self._start(run)
        await self._suspects.set_aside([run for run in runs if is_suspect(run)])
        return bool(runs) or (self._suspect is None and bool(self._suspects.waiting))

    def _may_have_lapsed(self) -> bool:
        """After an outage or a stall, a claim would take this worker's own runs from it."""
        if not self._hand or self._renewed_at is None:
            return False
        return bool(self._store.clock.now() - self._renewed_at > self._settings.lease * 0.8)

    def _start(self, run: Run) -> None:
        attempt = Attempt(self._settings, self._agents[run.agent], run)
        with self._lock:
            if not self._hand:
                self._renewed_at = attempt.lease.expires_at - self._settings.lease
            self._hand.add(attempt)
            if is_suspect(run):
                self._suspect = attempt
        attempt.is_draining |= self._is_stopping
        self._runtime.spawn(attempt.work(self._job(attempt), store_answer), lambda: self._forget(attempt))

    def _forget(self, attempt: Attempt) -> None:
        attempt.lease.is_kept = False
        with self._lock:
            self._ended += 1  # before the hand is seen to be empty
            self._hand.discard(attempt)
            if self._suspect is attempt:
                self._suspect = None
        self._room.set()
        if self._is_stopping:
            self._changed.set()

    async def _keep_alive(self) -> None:
        pause = interval = self._settings.lease.total_seconds() / 3
        while not self._is_over:
            if await self._runtime.wait(self._beat, pause) and self._is_over:
                return
            began = time.monotonic()
            try:
                await self._renew()
                pause = max(interval - (time.monotonic() - began), interval / 4)
            except Exception as error:
                log.warning("a heartbeat failed with %s", type(error).__name__)
                pause = min(interval / 4, LONGEST_PAUSE)

    async def _renew(self) -> None:
        lease, now, attempts = self._settings.lease, time.monotonic(), []
        for attempt in self._hand.copy():
            if (overdue := attempt.overdue(now)) > lease.total_seconds():
                attempt.lease.hear(None)  # its step cannot be stopped, and its lease is over
                self._forget(attempt)
            elif overdue <= 0 and attempt.lease.is_kept:
                attempts.append(attempt)
        began = self._store.clock.now() if self._hand else None
        if attempts:
            renewed = self._store.queue.renew([attempt.run for attempt in attempts], lease)
            for attempt, progress in zip(attempts, await self._runtime.result(renewed), strict=True):
                attempt.lease.hear(progress)
        self._renewed_at = began or self._renewed_at

    async def _drain(self) -> None:
        self.stop()
        try:
            await self._until(
                lambda: self._is_hurried or not (self._hand or self._room in self._loops),
                self._settings.grace.total_seconds(),
            )
        finally:
            for attempt in self._hand.copy():
                if not attempt.cut_short():
                    log.warning(
                        "run %r is left to its lease, since a thread is at work on it", attempt.run.id
                    )
                    self._forget(attempt)
            try:
                await self._until(lambda: not self._hand and self._loops <= {self._beat}, _LAST_WRITES)
            finally:
                self._is_over = True
                self._beat.set()
                for attempt in self._hand.copy():
                    self._forget(attempt)
        await self._until(lambda: self._beat not in self._loops, _LAST_WRITES)

    async def _until(self, is_met: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not is_met() and (left := deadline - time.monotonic()) > 0:
            await self._runtime.wait(self._changed, left)

    def _spawn(self, loop: Work[None], wake: Signal) -> None:
        def done() -> None:
            self._loops.discard(wake)
            self._changed.set()

        self._loops.add(wake)
        self._runtime.spawn(loop, done)
