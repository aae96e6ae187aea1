"""How long a call waits, and how its clean-up gets done although its task is cancelled."""

import asyncio
import math
import selectors
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from contextvars import ContextVar, copy_context
from time import monotonic
from typing import Any, Final, TypeVar

import psycopg
from psycopg.pq.abc import PGconn
from sqlalchemy.util import await_only

from chamvi_store_db.database.execution import driver_errors, internals
from chamvi_store_db.database.execution.driver_errors import NoAnswer
from chamvi_store_db.database.execution.internals import Steps
from chamvi_store_db.greenlets import bridged

T = TypeVar("T")

_LONGEST_GRACE: Final = 2.0


class Patience:
    """The store's `timeout`, divided so that the error arrives within it and says as much as can be known.

    The server gives up a lock first, which proves that nothing was stored. Then the client stops
    listening, and uses what is left to cancel the statement.
    """

    def __init__(self, seconds: float | None) -> None:
        self.seconds = seconds
        whole = math.inf if seconds is None else seconds
        self.for_lock = whole * 0.8
        self.for_answer = whole * 0.9
        self.for_cancel = min(whole * 0.1, _LONGEST_GRACE)
        self.for_interruption = min(whole, _LONGEST_GRACE)
        self.interval = min(max(whole * 0.02, 0.002), 0.1)

    def limit(self, steps: Steps, pgconn: PGconn) -> Steps:
        """`steps`, which fail with `NoAnswer` once their socket has been quiet for too long."""
        quiet_since = None
        try:
            wanted = next(steps)
            while True:
                before = monotonic()
                ready = yield wanted
                # psycopg 3.2.3 reports the end of an interval as input.
                if ready and (monotonic() - before < self.interval / 2 or _is_ready(pgconn.socket, wanted)):
                    quiet_since = None
                elif quiet_since is None:  # not sooner, or a pause of this process would count as silence
                    quiet_since = monotonic() - self.interval
                elif monotonic() - quiet_since >= self.for_answer - self.interval:
                    raise NoAnswer.within(self.seconds)
                wanted = steps.send(ready)
        except StopIteration as stop:
            return stop.value

    def over(self, work: Callable[..., T], *args: Any) -> T:
        """Also limits what the pool and the engine's listeners do on the way: connecting, pings and SQL."""
        token = _current.set(self)
        try:
            return work(*args)
        finally:
            _current.reset(token)


_current: Final[ContextVar[Patience | None]] = ContextVar("chamvi_patience", default=None)


def _is_ready(socket: int, events: int) -> bool:
    with selectors.DefaultSelector() as selector:
        selector.register(socket, events)
        return bool(selector.select(0))


def watch(driver: Any) -> None:
    """Puts a psycopg connection under `Patience.over`. Outside the store's calls it works as before."""

    def limited(steps: Steps, patience: Patience) -> Steps:
        try:
            return (yield from patience.limit(steps, driver.pgconn))
        except NoAnswer:
            driver.pgconn.finish()
            raise
        except psycopg.Error as error:
            driver_errors.blank(error)
            raise

    internals.intercept_waits(
        driver, lambda steps: limited(steps, patience) if (patience := _current.get()) else steps
    )


def connect_in_time(connect: Callable[[], Any], *, is_async: bool) -> Any:
    """Opens a connection for the pool, whose own limit on that can be minutes."""
    patience = _current.get()
    if patience is None or patience.seconds is None:
        opened = connect()
    elif is_async:
        opened = await_only(_connect_on_loop(connect, patience))
    else:
        opened = _connect_on_thread(connect, patience)
    watch(opened.driver_connection if is_async else opened)
    return opened


async def _connect_on_loop(connect: Callable[[], Any], patience: Patience) -> Any:
    with suppress(TimeoutError):
        async with asyncio.timeout(patience.for_answer):
            return await bridged(connect)
    raise NoAnswer.within(patience.seconds)


def _connect_on_thread(connect: Callable[[], Any], patience: Patience) -> Any:
    outcome: Future[Any] = Future()

    def attempt() -> None:
        try:
            outcome.set_result(connect())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=copy_context().run, args=[attempt], name="chamvi-connect", daemon=True).start()
    try:
        if not wait([outcome], patience.for_answer).done:
            raise NoAnswer.within(patience.seconds)
    except BaseException:
        outcome.add_done_callback(lambda late: late.exception() or late.result().close())
        raise
    return outcome.result()


def shielded(work: Callable[[], object], *, is_async: bool) -> None:
    """Finishes `work`, which must end soon, for a caller that is about to raise its own cancellation.

    anyio cancels every await of a cancelled task, so the work gets a task of its own.
    """
    if is_async:
        await_only(_outlast_cancellation(work))
    else:
        work()


async def _outlast_cancellation(work: Callable[[], object]) -> None:
    task = asyncio.ensure_future(bridged(work))
    while not task.done():
        with suppress(asyncio.CancelledError):
            await asyncio.wait([task])
    task.result()
