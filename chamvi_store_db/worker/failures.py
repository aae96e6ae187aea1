"""What is stored and logged of an exception, and when a step's failure becomes final."""

import inspect
import logging
import sys
import traceback
from collections.abc import Collection, Iterator
from typing import Final

from chamvi_store_db.errors import ChamviError, StepError
from chamvi_store_db.records.runs import RunError
from chamvi_store_db.worker.runtime import Overdue

log = logging.getLogger("chamvi_store_db.worker")

_MESSAGE: Final = 2000


def leaves(error: BaseException | None) -> Iterator[BaseException]:
    """The error itself, or each of a group's."""
    if isinstance(error, BaseExceptionGroup):
        for member in error.exceptions:
            yield from leaves(member)
    elif error is not None:
        yield error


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


class Failure:
    """A `StepError` that the agent has been given, and may yet act on.

    `lineage` is the task or thread that got it, after those that it descends from, as far as job calls have
    shown them. `others` are all that existed then: those outside the lineage are its siblings.
    """

    def __init__(
        self, error: StepError, index: int, lineage: tuple[object, ...], others: Collection[object]
    ) -> None:
        self.error = error
        self.index = index
        self._lineage = lineage
        self._others = others

    def concerns(self, lineage: tuple[object, ...]) -> bool:
        """Whether the caller, which has that lineage, belongs to the branch that failed."""
        frames = [frame for frame, _ in traceback.walk_tb(self.error.__traceback__)]
        stack = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
        if (frames and frames[0] in stack) or self.error in leaves(sys.exception()):
            return True
        if any(frame.f_globals.get("__name__") == "concurrent.futures.thread" for frame in frames):
            return lineage[-1] in self._lineage[:-1]  # the pool's thread has gone on to other work
        # asyncio keeps this set on a task whose exception nobody has looked at.
        if any(getattr(each, "_log_traceback", False) for each in self._lineage):
            return False
        return not any(each in self._others and each not in self._lineage for each in lineage)
