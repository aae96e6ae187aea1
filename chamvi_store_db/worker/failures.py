"""What is stored and logged of an exception, and when a step's failure becomes final."""

import asyncio
import inspect
import logging
import math
import sys
import traceback
from collections.abc import Container, Iterator
from typing import Final, NamedTuple

from chamvi_store_db.errors import ChamviError, StepError
from chamvi_store_db.records.runs import RunError
from chamvi_store_db.worker.runtime import Overdue, Runtime

log = logging.getLogger("chamvi_store_db.worker")

_MESSAGE: Final = 2000
_GROUP_WAITS: Final = (asyncio.wait.__code__, asyncio.TaskGroup.__aexit__.__code__)


def leaves(error: BaseException | None) -> Iterator[BaseException]:
    """The error itself, or each of a group's."""
    if isinstance(error, BaseExceptionGroup):
        for member in error.exceptions:
            yield from leaves(member)
    elif error is not None:
        yield error


def first(kind: type[BaseException], error: BaseException) -> BaseException | None:
    return next((each for each in leaves(error) if isinstance(each, kind)), None)


def described(error: BaseException) -> RunError:
    error = next(leaves(error))
    if isinstance(error, StepError):
        return RunError(error.error.code, error.error.message)
    code = error.code if isinstance(error, ChamviError) else type(error).__name__
    try:
        message = str(error)[:_MESSAGE]
    except Exception:
        message = ""
    return RunError("step_timeout" if isinstance(error, Overdue) else code, message or code)


def whereabouts(error: BaseException) -> str:
    """For a log: the error's type and its innermost frames. Its text may quote a payload or a result."""
    error = next(leaves(error))
    while isinstance(error, StepError) and error.__cause__:
        error = error.__cause__
    frames = [
        f"{frame.f_code.co_filename}:{line} in {frame.f_code.co_name}"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if not frame.f_globals.get("__name__", "").startswith(("chamvi_store_db.worker", "asyncio."))
    ]
    return " < ".join([type(error).__name__, *reversed(frames[-3:])])


class _Failure(NamedTuple):
    error: StepError
    place: int
    lineage: tuple[object, ...]
    """The task or thread that got the error, after those that it descends from, as job calls have shown."""
    census: int
    """The other branches that this census or an earlier one found are its siblings."""


class OpenFailures:
    """The `StepError`s that a scope's branches have been given, and may yet act on."""

    def __init__(self, runtime: Runtime, callers: Container[object]) -> None:
        self._runtime = runtime
        self._callers = callers
        self._failures: list[_Failure] = []
        self._first_seen: dict[object, float] = {}
        self._census = -1

    def add(self, error: StepError, index: int, lineage: tuple[object, ...], calls: int) -> None:
        """`calls` is the scope's count of them. While it stands still, one census serves all failures."""
        if calls != self._census:
            self._census = calls
            for each in self._runtime.branches() - self._first_seen.keys():
                may_be_ancestor = each not in self._callers and _waits_for_tasks(each)
                self._first_seen[each] = math.inf if may_be_ancestor else calls
        self._failures.append(_Failure(error, index, lineage, calls))

    def settle(self, lineage: tuple[object, ...]) -> set[int]:
        """Makes final the failures of the branch that is now making a call, and gives their indexes."""
        if self._first_seen.get(lineage[-1]) == math.inf:
            del self._first_seen[lineage[-1]]  # from now on, lineages show what descends from it
        if not self._failures:
            return set()
        stack = {frame for frame, _ in traceback.walk_stack(inspect.currentframe())}
        handled = set(map(id, leaves(sys.exception())))
        for failure in self._failures:
            trail = failure.error.__traceback__
            is_caught_here = id(failure.error) in handled or (trail is not None and trail.tb_frame in stack)
            failure.error.final |= is_caught_here or self._concerns(failure, lineage)
        settled = {failure.place for failure in self._failures if failure.error.final}
        self._failures = [failure for failure in self._failures if not failure.error.final]
        return settled

    def _concerns(self, failure: _Failure, lineage: tuple[object, ...]) -> bool:
        if not self._runtime.is_async and _has_left_its_thread(failure.error):
            return lineage[-1] in failure.lineage and lineage[-1] is not failure.lineage[-1]
        for each in lineage:
            if self._first_seen.get(each, math.inf) <= failure.census and each not in failure.lineage:
                return False
        # asyncio keeps this set on a task whose exception nobody has looked at.
        return not any(getattr(each, "_log_traceback", False) for each in failure.lineage)


def _waits_for_tasks(branch: object) -> bool:
    """asyncio records no task's parent. One that has made no job call yet shows itself only by its wait."""
    if not isinstance(branch, asyncio.Task):
        return False
    awaited = getattr(branch, "_fut_waiter", None)
    if isinstance(awaited, asyncio.Task) or hasattr(awaited, "_children"):  # the future of `gather`
        return True
    coroutine: object = branch.get_coro()
    while inspect.iscoroutine(coroutine):
        if coroutine.cr_code in _GROUP_WAITS:
            return True
        coroutine = coroutine.cr_await
    return False


def _has_left_its_thread(error: BaseException) -> bool:
    """A pool's thread goes on to other work, which is another branch."""
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_globals.get("__name__") == "concurrent.futures.thread" for frame, _ in frames)
