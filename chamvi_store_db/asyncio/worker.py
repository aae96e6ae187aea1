"""The worker for asyncio: the same names as the sync one, for an async store and coroutine functions."""

import asyncio
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Self, TypeVar

from chamvi_store_db.limits import Id
from chamvi_store_db.records.runs import ApprovalOption, Run, StepKind
from chamvi_store_db.worker.awaiting import Awaited
from chamvi_store_db.worker.base import BaseWorker
from chamvi_store_db.worker.job import ASK_TIMEOUT, BaseJob
from chamvi_store_db.worker.runtime import Loop, Work
from chamvi_store_db.worker.shift import Shift

if TYPE_CHECKING:
    from chamvi_store_db.asyncio import AsyncStore  # noqa: F401

T = TypeVar("T")


class Job(BaseJob["AsyncStore[Any]"]):
    """One run in the hands of an async worker.

    Its calls are plain methods that give coroutines, so that each is numbered where it is written, and not
    when its task happens to start.
    """

    def step(
        self,
        name: str,
        function: Callable[..., Any],
        *args: Any,
        kind: StepKind = "tool",
        returns: Any = None,
        timeout: timedelta | None = None,
        key: Id | None = None,
    ) -> Work[Any]:
        """Calls the function unless its result is stored. One that is not async gets a thread of its own."""
        return self._awaited("step", self._calls.step(name, function, args, kind, returns, timeout, key))

    def ask(
        self,
        title: str,
        *,
        options: Iterable[str | ApprovalOption] | None = None,
        body: str | None = None,
        timeout: timedelta = ASK_TIMEOUT,
        key: Id | None = None,
        **fields: Any,
    ) -> Work[Any]:
        """Pauses the run. Gives the answer of `queue.resume`, or `None` after the timeout."""
        return self._awaited("ask", self._calls.ask(title, options, body, timeout, key, fields))

    def sleep(self, duration: timedelta) -> Work[None]:
        """Pauses the run for that long, counted from the first call."""
        return self._awaited("sleep", self._calls.sleep(duration))

    def start(self, agent: str, payload: Any = None, **options: Any) -> Work[str]:
        """Submits a child run, once, and gives its id. The options are those of `queue.submit`."""
        return self._awaited("start", self._calls.start(agent, payload, options))

    def wait(self, *run_ids: Id) -> Work[list[Run]]:
        """Pauses the run until those have all ended."""
        return self._awaited("wait", self._calls.wait(run_ids))

    def call(self, agent: str, payload: Any = None, **options: Any) -> Work[Any]:
        """Starts a child and gives its output. Raises `StepError` if it fails or is cancelled."""
        return self._awaited("call", self._calls.call(agent, payload, options))

    def _awaited(self, method: str, work: Work[T]) -> Work[T]:
        return Awaited(self._calls.attempt, method, work)


class Worker(BaseWorker["AsyncStore[Any]"]):
    """Runs coroutine functions as tasks, a hundred at once by default."""

    _RUNTIME = Loop
    _JOB = Job
    _CONCURRENCY = 100

    async def run(self) -> None:
        """Works until `stop`, or on the main thread until SIGTERM or Ctrl-C. A cancelled one drains too."""
        shift = self._begin(heeds_earlier_stop=True)
        with self._stopping_on_signals(shift):
            serving = asyncio.create_task(shift.serve())
            try:
                await asyncio.wait([serving])
            finally:
                await self._join(shift, serving)

    async def run_until_idle(self) -> None:
        """For tests: works until nothing is due or in hand."""
        shift = self._begin()
        try:
            await shift.work_until_idle()
        finally:
            self._end()

    async def __aenter__(self) -> Self:
        self._serving = asyncio.create_task(self._begin().serve())
        return self

    async def __aexit__(self, *exception: object) -> None:
        assert self._shift is not None
        await self._join(self._shift, self._serving)

    async def _join(self, shift: Shift, serving: asyncio.Task[None]) -> None:
        shift.stop()
        try:
            await asyncio.shield(serving)
        except asyncio.CancelledError:
            shift.hurry()
            await asyncio.wait([serving])
            raise
        finally:
            self._end()
