"""Runs whose last two claims died. One of them may be what killed those workers."""

from typing import Final

from chamvi_store_db.errors import InvalidRunStateError, RunNotFoundError
from chamvi_store_db.records.runs import Run
from chamvi_store_db.worker.settings import Settings

_DEATHS: Final = 2


def is_suspect(run: Run) -> bool:
    return run.lost_claims >= _DEATHS


class Suspects:
    """Those that this worker has claimed, and starts one at a time.

    A release would clear them of suspicion. So each gets its attempt back and is left to its lease, after
    which any worker may take it. This one takes it sooner, if its turn comes.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._store = settings.store
        self.waiting: dict[str, Run] = {}
        self._may_be_more = False
        """None starts until all are set aside, or it might kill this process with others just claimed."""

    async def set_aside(self, runs: list[Run]) -> None:
        self._may_be_more = any(run.id not in self.waiting for run in runs)
        for run in runs:
            if await self._count(run, run.attempts - 1):
                self.waiting[run.id] = run

    async def take_next(self) -> Run | None:
        result, queue = self._settings.runtime.result, self._store.queue
        while self.waiting and not self._may_be_more:
            run = self.waiting.pop(next(iter(self.waiting)))
            (progress,) = await result(queue.renew([run], self._settings.lease))
            if progress and (taken := await self._count(run, run.attempts)):
                return taken
        return None

    async def _count(self, run: Run, attempts: int) -> Run | None:
        assert run.claim is not None
        try:
            changed: Run = await self._settings.runtime.result(
                self._store.runs.update(run.id, expect_owner=run.claim.owner, attempts=attempts)
            )
        except (InvalidRunStateError, RunNotFoundError):
            return None
        return changed
