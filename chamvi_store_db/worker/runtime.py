"""What differs between threads and an event loop.

The worker's logic is written once, as coroutines. On threads each wait blocks, so they never suspend, and
`complete` runs one to its end.
"""

import asyncio
import inspect
import math
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine, Set
from contextlib import AbstractAsyncContextManager, suppress
from typing import Any, Final, NamedTuple, TypeVar

from chamvi_store_db.concurrency import Signal
from chamvi_store_db.greenlets import bridged
from chamvi_store_db.worker import threads

A = TypeVar("A")
T = TypeVar("T")
Work = Coroutine[Any, Any, T]

_LULL_TURNS: Final = 12
"""Enough turns of the loop for a result to pass through a few layers of `gather` and reach the next call."""
_LULL_SECONDS: Final = 0.002


class Outcome(NamedTuple):
    value: Any = None
    error: BaseException | None = None


class Overdue(TimeoutError):
    """A function has run past its timeout."""

    def __init__(self, seconds: float) -> None:
        super().__init__(f"it did not end within {seconds:g} seconds")


class Flight:
    """A user's function that is being called, and what can be done to stop it."""

    __slots__ = ("deadline", "has_expired", "is_wanted", "on_thread", "task", "was_cancelled")

    def __init__(self) -> None:
        self.deadline = math.inf
        self.has_expired = False
        self.is_wanted = True
        self.on_thread = False
        self.was_cancelled = False
        self.task: asyncio.Task[Any] | None = None
        """Set only while cancelling it reaches the user's code, and no write of the worker's."""

    def cancel(self) -> None:
        self.is_wanted = False
        if self.task is not None and self.task is not branch():
            self.was_cancelled = self.task.cancel()

    def expire(self, task: asyncio.Task[Any]) -> None:
        self.has_expired = True
        task.cancel()


def branch() -> object:
    """The task that is running, or else the thread."""
    try:
        return asyncio.current_task() or threading.current_thread()
    except RuntimeError:
        return threading.current_thread()


def complete(work: Work[T]) -> T:
    try:
        work.send(None)
    except StopIteration as stop:
        result: T = stop.value
        return result
    raise AssertionError("the worker's own code has suspended on a thread")


def is_async(function: object) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def _outcome_of(function: Callable[..., Any], *args: Any) -> Outcome:
    try:
        return Outcome(function(*args))
    except BaseException as error:
        return Outcome(error=error)


def _work_then(work: Work[T], done: Callable[[A], None], subject: A) -> T:
    try:
        return complete(work)
    finally:
        done(subject)


class Runtime(ABC):
    is_async: bool

    @abstractmethod
    def result(self, returned: Any) -> Awaitable[Any]:
        """What a call of the store gives."""

    @abstractmethod
    def plain(self, store: Any) -> Any:
        """The sync store behind a store, for `blocking`."""

    @abstractmethod
    async def blocking(self, function: Callable[..., T], *args: Any) -> T:
        """Calls code that uses a `plain` store."""

    @abstractmethod
    async def wait(self, signal: Signal, seconds: float | None = None) -> bool: ...

    @abstractmethod
    async def lull(self, signal: Signal) -> bool:
        """Lets the other branches reach their next job call. `True` if the signal has cut that short."""

    @abstractmethod
    def lock(self) -> AbstractAsyncContextManager[Any]: ...

    @abstractmethod
    def branches(self) -> Set[object]:
        """The tasks or threads that exist now."""

    @abstractmethod
    def spawn(self, work: Work[None], done: Callable[[A], None], subject: A) -> None:
        """Runs `work` in the background, and then `done(subject)`, whatever happens."""

    @abstractmethod
    def shielded(self, work: Work[T], done: Callable[[A], None], subject: A) -> Awaitable[T]:
        """Runs `work` and then `done(subject)`, even if the caller is cancelled meanwhile."""

    @abstractmethod
    async def call(
        self, flight: Flight, function: Callable[..., Any], args: tuple[Any, ...], seconds: float, apart: bool
    ) -> Outcome:
        """Calls a user's function. With `apart`, the caller goes on at the timeout, whatever that does."""

    @abstractmethod
    async def breathe(self) -> None:
        """Lets others run. A call of the memory store never does."""

    async def sleep(self, seconds: float) -> None:
        await self.wait(Signal(), seconds)


class _ThreadLock:
    def __init__(self) -> None:
        self._lock = threading.Lock()

    async def __aenter__(self) -> None:
        self._lock.acquire()

    async def __aexit__(self, *exception: object) -> None:
        self._lock.release()


class Threads(Runtime):
    is_async = False

    async def result(self, returned: Any) -> Any:
        return returned

    def plain(self, store: Any) -> Any:
        return store

    async def blocking(self, function: Callable[..., T], *args: Any) -> T:
        return function(*args)

    async def wait(self, signal: Signal, seconds: float | None = None) -> bool:
        return signal.wait(seconds)

    async def lull(self, signal: Signal) -> bool:
        return signal.wait(_LULL_SECONDS)

    async def breathe(self) -> None:
        pass

    def lock(self) -> AbstractAsyncContextManager[Any]:
        return _ThreadLock()

    def branches(self) -> Set[object]:
        return set(threading.enumerate())

    def spawn(self, work: Work[None], done: Callable[[A], None], subject: A) -> None:
        threads.start(_work_then, work, done, subject)

    async def shielded(self, work: Work[T], done: Callable[[A], None], subject: A) -> T:
        return _work_then(work, done, subject)

    async def call(
        self, flight: Flight, function: Callable[..., Any], args: tuple[Any, ...], seconds: float, apart: bool
    ) -> Outcome:
        if not apart:
            flight.deadline = time.monotonic() + seconds
            outcome = _outcome_of(function, *args)
            is_late, flight.deadline = time.monotonic() > flight.deadline, math.inf
            return Outcome(error=Overdue(seconds)) if is_late else outcome
        outcomes: list[Outcome] = []
        ended = Signal()

        def work() -> None:
            outcomes.append(_outcome_of(function, *args))
            ended.set()

        threads.start(work)
        return outcomes[0] if ended.wait(seconds) else Outcome(error=Overdue(seconds))


class Loop(Runtime):
    is_async = True

    def __init__(self) -> None:
        self._tasks: dict[
            asyncio.Task[Any], tuple[Callable[[Any], None], Any, asyncio.Future[Any] | None]
        ] = {}
        """What follows the end of each. The loop itself keeps only weak references to them."""

    def result(self, returned: Awaitable[Any]) -> Awaitable[Any]:
        return returned

    def plain(self, store: Any) -> Any:
        return store._sync

    async def blocking(self, function: Callable[..., T], *args: Any) -> T:
        return await bridged(function, *args)

    async def wait(self, signal: Signal, seconds: float | None = None) -> bool:
        return await bridged(signal.wait, seconds)

    async def lull(self, signal: Signal) -> bool:
        for _ in range(_LULL_TURNS):
            await asyncio.sleep(0)
        return False

    async def breathe(self) -> None:
        await asyncio.sleep(0)

    def lock(self) -> AbstractAsyncContextManager[Any]:
        return asyncio.Lock()

    def branches(self) -> Set[object]:
        return asyncio.all_tasks()

    def spawn(self, work: Work[None], done: Callable[[A], None], subject: A) -> None:
        self._tasks[task := asyncio.create_task(work)] = done, subject, None
        task.add_done_callback(self._end)

    def shielded(self, work: Work[T], done: Callable[[A], None], subject: A) -> Awaitable[T]:
        """With one callback, where `asyncio.shield` would make it three."""
        loop = asyncio.get_running_loop()
        result: asyncio.Future[T] = loop.create_future()
        self._tasks[task := loop.create_task(work)] = done, subject, result
        task.add_done_callback(self._end)
        return result

    async def call(
        self, flight: Flight, function: Callable[..., Any], args: tuple[Any, ...], seconds: float, apart: bool
    ) -> Outcome:
        task = asyncio.current_task()
        assert task is not None
        flight.deadline = time.monotonic() + seconds
        timer = task.get_loop().call_later(
            seconds, flight.expire, task
        )  # a fifth of `asyncio.timeout`'s cost
        try:
            if is_async(function):
                value = function(*args)
            else:
                value, raised = await self._on_thread(flight, function, args)
                if raised is not None:
                    return Outcome(error=raised)
            if not inspect.isawaitable(value):
                return Outcome(value)
            flight.task = task
            if not flight.is_wanted:  # since its thread began
                asyncio.ensure_future(value).cancel()
                flight.was_cancelled = True
                return Outcome()
            return Outcome(await value)
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            return Outcome(error=Overdue(seconds) if flight.has_expired else error)
        finally:
            timer.cancel()
            flight.deadline, flight.task = math.inf, None
            if flight.has_expired:
                task.uncancel()

    async def _on_thread(
        self, flight: Flight, function: Callable[..., Any], args: tuple[Any, ...]
    ) -> Outcome:
        loop = asyncio.get_running_loop()
        future: asyncio.Future[Outcome] = loop.create_future()

        def deliver(outcome: Outcome) -> None:
            if not future.done():
                future.set_result(outcome)

        def work() -> None:
            outcome = _outcome_of(function, *args)
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(deliver, outcome)

        threads.start(work)
        flight.on_thread = True
        outcome = await future
        flight.on_thread = False
        return outcome

    def _end(self, task: asyncio.Task[Any]) -> None:
        done, subject, result = self._tasks.pop(task)
        done(subject)
        if result is None or result.cancelled():
            return
        if task.cancelled():
            result.cancel()
        elif (error := task.exception()) is not None:
            result.set_exception(error)
        else:
            result.set_result(task.result())


def is_cancelled(error: BaseException | None) -> bool:
    """Whether the error is this task's own cancellation, and not that of something that it awaited."""
    task = branch() if isinstance(error, asyncio.CancelledError) else None
    return isinstance(task, asyncio.Task) and task.cancelling() > 0
