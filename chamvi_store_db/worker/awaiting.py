"""Fails a run whose agent forgets `await`. Otherwise `if job.ask(...)` would go on with nobody asked."""

from collections.abc import Coroutine, Generator
from typing import Any, TypeVar

from chamvi_store_db.errors import JobStopped
from chamvi_store_db.records.runs import RunError
from chamvi_store_db.worker.attempt import Attempt
from chamvi_store_db.worker.runtime import Work

T = TypeVar("T")


class Awaited(Coroutine[Any, Any, T]):
    """A job call's coroutine, which notices if it is dropped unused, or is taken for its own result."""

    __slots__ = ("_attempt", "_is_used", "_method", "_work")

    def __init__(self, attempt: Attempt, method: str, work: Work[T]) -> None:
        self._attempt = attempt
        self._method = method
        self._work = work
        self._is_used = False

    def __await__(self) -> Generator[Any, None, T]:
        return self._use().__await__()

    def send(self, value: Any) -> Any:
        return self._use().send(value)

    def throw(self, *error: Any) -> Any:
        return self._use().throw(*error)

    def close(self) -> None:
        self._use().close()

    def __bool__(self) -> bool:
        if self._give_up():
            raise JobStopped("the run has failed")
        return True

    def __eq__(self, other: object) -> bool:
        return not self if isinstance(other, str) else self is other

    __hash__ = object.__hash__

    def __del__(self) -> None:
        self._give_up()

    def _use(self) -> Work[T]:
        self._is_used = True
        return self._work

    def _give_up(self) -> bool:
        """A call that a pause or an error has left behind is no mistake."""
        if self._is_used:
            return False
        self.close()
        if not self._attempt.root.closed:
            self._attempt.fail(RunError("not_awaited", f"job.{self._method}(...) was called with no await"))
        return True
