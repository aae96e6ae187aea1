"""Runs sync code on an event loop, as SQLAlchemy's `greenlet_spawn` does, but on greenlets that it reuses.

Python maps fresh memory for each new greenlet's frames, which costs a tenth of a batched call.
"""

import asyncio
import contextvars
import threading
from collections.abc import Callable
from typing import Any, Final, ParamSpec, TypeVar

from greenlet import getcurrent, greenlet  # type: ignore[import-untyped]

P = ParamSpec("P")
T = TypeVar("T")

_MOST_IDLE: Final = 500


class _Runner(greenlet):  # type: ignore[misc]
    """It switches to its parent with something to await, or with the call's result in a list, to take out."""

    __slots__ = ()
    __sqlalchemy_greenlet_provider__ = True  # which lets SQLAlchemy's `await_only` suspend it


class _Idle(threading.local):
    def __init__(self) -> None:
        self.runners: list[_Runner] = []


_idle: Final = _Idle()
_detached: Final[set[asyncio.Task[None]]] = set()  # a loop keeps only weak references


def _serve() -> None:
    """It holds no value between two calls. An exception ends it."""
    result: list[Any] = []
    while True:
        function, args, options = getcurrent().parent.switch(result)
        result.append(function(*args, **options))
        del function, args, options


def _runner(context: contextvars.Context | None) -> _Runner:
    if idle := _idle.runners:
        runner = idle.pop()
        runner.parent = getcurrent()
    else:
        (runner := _Runner(_serve)).switch()
    runner.gr_context = context
    return runner


async def _follow(runner: _Runner, wanted: Any) -> Any:
    while type(wanted) is not list:
        try:
            value = await wanted
        except BaseException as error:
            runner.parent = getcurrent()
            wanted = runner.throw(type(error), error, error.__traceback__)
        else:
            runner.parent = getcurrent()  # it may have begun on another runner, as an eager task does
            wanted = runner.switch(value)
    if len(idle := _idle.runners) < _MOST_IDLE:
        runner.gr_context = None
        idle.append(runner)
    return wanted.pop()


async def bridged(function: Callable[P, T], /, *args: P.args, **options: P.kwargs) -> T:
    """The result of a function that may suspend itself with `await_only`."""
    runner = _runner(getcurrent().gr_context)
    return await _follow(runner, runner.switch(function, args, options))  # type: ignore[no-any-return]


def detach(work: Callable[[], object]) -> None:
    """From a bridged call: runs `work` at once until it first waits, and from there on as a task."""
    context = contextvars.copy_context()
    runner = _runner(context)
    wanted = runner.switch(work, (), {})
    if type(wanted) is not list:
        following = _follow(runner, _next_turn(wanted))
        following.send(None)  # so that even a task that is cancelled before its start tells the runner
        # Not by the loop's task factory, which may wrap it, and a coroutine that has begun cannot be awaited.
        _detached.add(task := asyncio.Task(following, context=context))
        task.add_done_callback(_detached.discard)


async def _next_turn(wanted: Any) -> Any:
    try:
        await asyncio.sleep(0)
    except BaseException:
        if asyncio.iscoroutine(wanted):
            wanted.close()
        raise
    return await wanted
