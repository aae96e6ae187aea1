"""The worker, which runs ordinary functions as durable agents. It uses only the store's public calls.

A `Shift` claims runs and keeps their leases. Each claim is an `Attempt`, whose agent makes `Calls`. A `Scope`
numbers those, the `Journal` stores and replays them, and `Turns` orders their results.
"""

from typing import Final, Self

from chamvi_store_db.concurrency import Signal
from chamvi_store_db.repositories.store import BuiltInStore
from chamvi_store_db.worker.base import BaseWorker
from chamvi_store_db.worker.job import Job, current_job
from chamvi_store_db.worker.runtime import Threads, complete
from chamvi_store_db.worker.shift import Shift

__all__ = ["Job", "Worker", "current_job"]

_SIGNAL_CHECK: Final = 0.25
"""Python handles a signal that comes just as a wait begins, or on another thread, only after that wait."""


class Worker(BaseWorker[BuiltInStore]):
    """Runs plain functions on threads, ten at once by default."""

    _RUNTIME = Threads
    _JOB = Job
    _CONCURRENCY = 10

    def run(self) -> None:
        """Works until `stop`, or on the main thread until SIGTERM or Ctrl-C, and then drains."""
        shift = self._begin(heeds_earlier_stop=True)
        with self._stopping_on_signals(shift):
            # On another thread, so that a signal's handler never meets a lock that its own thread holds.
            self._serve(shift)
            self._join(shift)

    def run_until_idle(self) -> None:
        """For tests: works until nothing is due or in hand."""
        shift = self._begin()
        try:
            complete(shift.work_until_idle())
        finally:
            self._end()

    def __enter__(self) -> Self:
        self._serve(self._begin())
        return self

    def __exit__(self, *exception: object) -> None:
        assert self._shift is not None
        self._shift.stop()
        self._join(self._shift)

    def _serve(self, shift: Shift) -> None:
        self._served = Signal()
        self._settings.runtime.spawn(shift.serve(), Signal.set, self._served)

    def _join(self, shift: Shift) -> None:
        try:
            while not self._served.wait(_SIGNAL_CHECK):
                pass
        except BaseException:
            shift.hurry()
            raise
        finally:
            self._end()
