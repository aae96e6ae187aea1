"""A worker's hold on one run, and its calls of the store on that run's behalf."""

import time
from collections.abc import Callable
from datetime import datetime
from typing import Any, Final, Protocol

from chamvi_store_db.errors import ChamviError, InvalidRunStateError, JobStopped, SchemaError
from chamvi_store_db.records.runs import Progress, Run
from chamvi_store_db.worker.failures import log
from chamvi_store_db.worker.settings import Settings

FIRST_PAUSE: Final = 0.02
LONGEST_PAUSE: Final = 1.0
"""The seconds between two tries while the store is down, which double from the first to the longest."""


def is_outage(error: Exception) -> bool:
    return not isinstance(error, ChamviError) or isinstance(error, SchemaError)


class Holder(Protocol):
    def on_cancel(self) -> None: ...

    def on_loss(self) -> None: ...


class Lease:
    def __init__(self, settings: Settings, run: Run, holder: Holder) -> None:
        assert run.claim is not None
        self._settings = settings
        self.holder: Holder | None = holder
        """Who is told of a cancel or a takeover."""
        self.run = run
        self.expires_at = run.claim.expires_at
        self.is_kept = True
        """Whether the worker still renews it, and repeats a call that fails."""
        self.failed_calls = 0

    def hear(self, progress: Progress | None) -> None:
        """Takes in the store's answer to a heartbeat or a write."""
        if progress is None:
            self.is_kept = False
            if holder := self.holder:
                holder.on_loss()
            return
        self.expires_at = max(self.expires_at, progress.claim_expires_at)
        if progress.cancel_requested and (holder := self.holder):
            holder.on_cancel()

    async def call(self, method: Callable[..., Any], *args: Any, **options: Any) -> Any:
        """Makes a call that is safe to repeat, through any outage, for as long as the run is this worker's.

        A call that fails for longer than a step may take will never work, and gives the run up.
        """
        settings, pause, give_up = self._settings, FIRST_PAUSE, None
        while True:
            try:
                return await settings.runtime.result(method(*args, **options))
            except Exception as error:
                if not is_outage(error):
                    raise
                if give_up is None:
                    give_up = time.monotonic() + max(settings.step_timeout, settings.lease).total_seconds()
                    log.warning("run %r: the store failed with %s", self.run.id, type(error).__name__)
            self.failed_calls += 1
            if not self.is_kept or time.monotonic() > give_up:
                raise self._lost()
            await settings.runtime.sleep(pause)
            pause = min(pause * 2, LONGEST_PAUSE)

    async def record(self, **progress: Any) -> None:
        try:
            self.hear(await self.call(self._settings.store.queue.record_progress, self.run, **progress))
        except InvalidRunStateError:
            raise self._lost() from None

    async def now(self) -> datetime:
        clock = self._settings.store.clock
        try:
            now: datetime = clock.now()
        except Exception:  # it asks the server after this host has slept, and any other call does so too
            await self.record()
            now = clock.now()
        return now

    async def confirm(self, now: datetime) -> None:
        """After a stall, another worker may have the run, and no heartbeat has said so yet."""
        if now >= self.expires_at:
            await self.record(renew=self._settings.lease)

    def _lost(self) -> JobStopped:
        self.hear(None)
        return JobStopped("the run is no longer this worker's")
