"""One spell of a worker's work, from its start to the end of its drain."""

import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from datetime import timedelta
from functools import partial
from itertools import takewhile
from typing import Any, Final

from chamvi_store_db.concurrency import Signal
from chamvi_store_db.errors import ChamviError, SchemaError
from chamvi_store_db.records.runs import Run
from chamvi_store_db.repositories.waiting import BACKSTOP
from chamvi_store_db.worker.attempt import Attempt
from chamvi_store_db.worker.failures import log
from chamvi_store_db.worker.lease import FIRST_PAUSE, LONGEST_PAUSE
from chamvi_store_db.worker.runtime import Work
from chamvi_store_db.worker.settings import Agent
from chamvi_store_db.worker.suspects import is_suspect
from chamvi_store_db.worker.tenants import Rota, Tenant, for_each
from chamvi_store_db.worker.waits import store_answer

_WAIT: Final = timedelta(seconds=0.25)
"""How long one claim waits for a run, and so how long an idle worker may take to stop."""
_POLL: Final = 0.05
"""The seconds between two claims that cannot wait in the store, since something here may change first."""
_CHORES: Final = 0.25
_LAST_WRITES: Final = 3.0
"""The seconds after `grace` in which cancelled steps end, and their runs are released."""
_BATCH: Final = 250


def _cause(error: Exception) -> str:
    return str(error) if isinstance(error, SchemaError) else type(error).__name__


class Shift:
    def __init__(
        self, tenants: list[Tenant], agents: dict[str, Agent], job: Callable[[Attempt], Any]
    ) -> None:
        self._tenants = tenants
        self._settings = tenants[0].settings
        self._runtime = self._settings.runtime
        self._agents = agents
        self._job = job
        self._batch = min((self._settings.concurrency + 1) // 2, _BATCH)
        """Half of the room, so that the server has one half of a backlog while this process has the other."""
        self._lock = threading.Lock()
        self._hand: dict[Attempt, Tenant] = {}
        self._suspect: Attempt | None = None
        self._ended = 0
        self._promised = 0
        """The room that claims under way may fill."""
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
        self._spawn(self._keep_claiming(), self._room)
        self._spawn(self._repeat("start the scheduled runs", self._tick, ticks, _CHORES), ticks)
        self._spawn(self._repeat("purge", self._purge, purges, _CHORES), purges)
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
                    await self._purge()
                    is_busy = await self._claim_from_each()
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
        schedules = {name: agent.schedule for name, agent in self._agents.copy().items()}
        await for_each(self._still_served(), lambda tenant: tenant.chores.tick(schedules))

    async def _purge(self) -> None:
        await for_each(self._still_served(), lambda tenant: tenant.chores.purge())

    def _still_served(self) -> Iterator[Tenant]:
        return takewhile(lambda _: not self._is_stopping, self._tenants)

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
                    log.warning("the worker cannot %s, and keeps trying: %s", what, _cause(error))
                pause = min(max(pause * 2, FIRST_PAUSE), LONGEST_PAUSE)
            if pause or every:
                await self._runtime.wait(wake, max(pause, every))

    async def _keep_claiming(self) -> None:
        if len(self._tenants) == 1:
            await self._repeat("claim", partial(self._given_room, self._claim_or_wait), self._room, 0)
            return
        rota = Rota(self._tenants, lambda: list(self._agents), self._room)
        take_turn = partial(
            rota.take_turn, lambda tenant, among: self._claim(tenant, None, among), self._spawn
        )
        with rota.lookout.listening():
            for look, wake in (rota.sweep, Signal()), (rota.recheck, Signal()):
                self._spawn(self._repeat("look for due runs", look, wake, BACKSTOP), wake)
            await self._repeat("claim", partial(self._given_room, take_turn), self._room, 0)

    async def _given_room(self, claim: Callable[[], Awaitable[None]]) -> None:
        if self._free_room() <= 0 or not self._agents:
            await self._runtime.wait(self._room, LONGEST_PAUSE)
        else:
            await claim()

    def _free_room(self) -> int:
        return self._settings.concurrency - self._promised - len(self._hand)

    async def _claim_or_wait(self) -> None:
        (tenant,) = self._tenants
        if tenant.suspects.waiting:
            if not await self._claim(tenant, None):
                await self._runtime.wait(self._room, _WAIT.total_seconds())
        else:
            await self._claim(tenant, _WAIT)
            if (
                not tenant.has_backlog
            ):  # its runs start first. In a backlog, they start while the server claims
                await self._runtime.breathe()

    async def _claim_from_each(self) -> bool:
        return any([await self._claim(tenant, None, len(self._tenants)) for tenant in self._tenants])

    async def _claim(self, tenant: Tenant, wait: timedelta | None, among: int = 1) -> bool:
        """Whether it found any run, or has one to start next.

        It takes one of `among` shares of the room. A claim that hangs keeps its share from the other stores,
        so that grows only as the store fills it.
        """
        with self._lock:
            if (room := self._free_room()) <= 0:
                return False
            share = room if among == 1 else min(room // among, 2 * tenant.last_claimed)
            self._promised += (limit := min(max(share, 1), self._batch))
        try:
            return await self._take(tenant, wait, limit)
        finally:
            with self._lock:
                self._promised -= limit

    async def _take(self, tenant: Tenant, wait: timedelta | None, limit: int) -> bool:
        settings, suspects = self._settings, tenant.suspects
        if self._suspect is None and (run := await suspects.take_next()):
            self._start(tenant, run)
            return True
        if tenant.may_have_lapsed():
            await self._renew(tenant)
        runs: list[Run] = await self._runtime.result(
            tenant.store.queue.claim_next(
                settings.name,
                settings.lease,
                agent=list(self._agents),
                limit=limit,
                wait=wait,
                unless=lambda: self._is_stopping or tenant.may_have_lapsed(),
            )
        )
        tenant.last_claimed, tenant.has_backlog = len(runs), len(runs) == limit
        if taken_over := {run.id for run in runs if run.lost_claims}:
            for attempt in self._held_for(tenant):
                if attempt.run.id in taken_over:
                    attempt.lease.hear(None)
        for run in runs:
            if not is_suspect(run):
                self._start(tenant, run)
        await suspects.set_aside([run for run in runs if is_suspect(run)])
        return bool(runs) or (self._suspect is None and bool(suspects.waiting))

    def _held_for(self, tenant: Tenant) -> list[Attempt]:
        return [attempt for attempt, owner in self._hand.copy().items() if owner is tenant]

    def _start(self, tenant: Tenant, run: Run) -> None:
        attempt = Attempt(tenant.settings, self._agents[run.agent], run)
        with self._lock:
            if not tenant.held:
                tenant.renewed_at = attempt.lease.expires_at - self._settings.lease
            self._hand[attempt] = tenant
            tenant.held += 1
            if is_suspect(run):
                self._suspect = attempt
        attempt.is_draining |= self._is_stopping
        self._runtime.spawn(attempt.work(self._job(attempt), store_answer), self._forget, attempt)

    def _forget(self, attempt: Attempt) -> None:
        attempt.lease.is_kept = False
        with self._lock:
            self._ended += 1  # before the hand is seen to be empty
            if tenant := self._hand.pop(attempt, None):
                tenant.held -= 1
            if self._suspect is attempt:
                self._suspect = None
        self._room.set()
        if self._is_stopping:
            self._changed.set()

    async def _keep_alive(self) -> None:
        """Each store has a heartbeat of its own, so that one that hangs costs the others no lease."""
        interval = self._settings.lease.total_seconds() / 3
        while not self._is_over:
            if await self._runtime.wait(self._beat, interval) and self._is_over:
                return
            for tenant in self._tenants:
                if tenant.held and not tenant.is_renewing:
                    tenant.is_renewing, wake = True, Signal()
                    self._spawn(self._heartbeat(tenant, wake, min(interval / 4, LONGEST_PAUSE)), wake)

    async def _heartbeat(self, tenant: Tenant, wake: Signal, pause: float) -> None:
        has_failed = False
        try:
            while not self._is_over and tenant.held:
                try:
                    return await self._renew(tenant)
                except Exception as error:
                    if not has_failed:
                        log.warning("the worker cannot renew its leases, and keeps trying: %s", _cause(error))
                    has_failed = True
                    await self._runtime.wait(wake, pause)
        finally:
            tenant.is_renewing = False

    async def _renew(self, tenant: Tenant) -> None:
        lease, now, attempts = self._settings.lease, time.monotonic(), []
        for attempt in self._held_for(tenant):
            if (overdue := attempt.overdue(now)) > lease.total_seconds():
                attempt.lease.hear(None)  # its step cannot be stopped, and its lease is over
                self._forget(attempt)
            elif overdue <= 0 and attempt.lease.is_kept:
                attempts.append(attempt)
        began = tenant.store.clock.now() if tenant.held else None
        if attempts:
            renewed = tenant.store.queue.renew([attempt.run for attempt in attempts], lease)
            for attempt, progress in zip(attempts, await self._runtime.result(renewed), strict=True):
                attempt.lease.hear(progress)
        tenant.renewed_at = began or tenant.renewed_at

    async def _drain(self) -> None:
        self.stop()
        try:
            await self._until(
                lambda: self._is_hurried or not (self._hand or self._promised or self._room in self._loops),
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
        await self._until(
            lambda: not (self._beat in self._loops or any(each.is_renewing for each in self._tenants)),
            _LAST_WRITES,
        )

    async def _until(self, is_met: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not is_met() and (left := deadline - time.monotonic()) > 0:
            await self._runtime.wait(self._changed, left)

    def _spawn(self, loop: Work[None], wake: Signal) -> None:
        self._loops.add(wake)
        self._runtime.spawn(loop, self._end_loop, wake)

    def _end_loop(self, wake: Signal) -> None:
        self._loops.discard(wake)
        self._changed.set()
