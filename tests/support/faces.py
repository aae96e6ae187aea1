"""Ways to reach a store, so that one synchronous suite runs on all of them."""

import asyncio
import inspect
import threading
from contextlib import contextmanager
from functools import partial

from sqlalchemy import text

from chamvi_store_db.models import metadata


@contextmanager
def loop_thread():
    """Runs an event loop in a thread. Yields a function that waits for an awaitable's result on it."""
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()

    async def result_of(awaitable):
        return await awaitable

    def wait(awaitable):
        return asyncio.run_coroutine_threadsafe(result_of(awaitable), loop).result()

    try:
        yield wait
    finally:
        wait(loop.shutdown_default_executor())
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


class Blocking:
    """An async store, or one of its repositories, whose calls block."""

    def __init__(self, target, wait):
        self._target, self._wait = target, wait

    def __getattr__(self, name):
        part = getattr(self._target, name)
        if name == "clock":
            return part
        if name == "transaction":
            return partial(self._transaction, part)
        if not callable(part):
            return Blocking(part, self._wait)
        if inspect.isasyncgenfunction(part):
            return partial(self._iterate, part)
        assert inspect.iscoroutinefunction(part)

        def call(*args, **kwargs):
            if is_settled := kwargs.get("is_settled"):  # it may call the store, so it cannot run on the loop
                kwargs["is_settled"] = partial(asyncio.to_thread, is_settled)
            return self._wait(part(*args, **kwargs))

        return call

    def _iterate(self, generate, *args, **kwargs):
        items = generate(*args, **kwargs)
        while (item := self._wait(anext(items, None))) is not None:
            yield item

    @contextmanager
    def _transaction(self, begin):
        block = begin()
        view = self._wait(block.__aenter__())
        try:
            yield Blocking(view, self._wait)
        except BaseException as error:
            self._wait(block.__aexit__(type(error), error, error.__traceback__))
            raise
        self._wait(block.__aexit__(None, None, None))


def empty(engine, schema="public"):
    """Deletes every row of the store, in a small part of the time that TRUNCATE takes."""
    deletes = (f'd{n} AS (DELETE FROM "{schema}".{table})' for n, table in enumerate(metadata.tables))
    with engine.begin() as connection:  # one statement, since runs and conversations refer to each other
        connection.execute(text(f"WITH {', '.join(deletes)} SELECT"))
