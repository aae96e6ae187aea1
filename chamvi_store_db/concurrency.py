"""Waiting, for code that runs both on threads and, through the greenlet bridge, on an event loop."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress

from sqlalchemy.util import await_only
from sqlalchemy.util.concurrency import in_greenlet


class Signal:
    """An event for one waiter, which any thread or loop may set. On a loop, waiting blocks only its task."""

    def __init__(self) -> None:
        self._is_set = False
        self._wake: Callable[[], object] | None = None

    def set(self) -> None:
        self._is_set = True
        if wake := self._wake:
            with suppress(RuntimeError):  # the waiter's loop has closed
                wake()

    def wait(self, seconds: float | None = None) -> bool:
        """Whether it was set since the last wait. Returning clears it."""
        try:
            if in_greenlet():
                await_only(self._wait_on_loop(seconds))
            else:
                event = threading.Event()
                self._wake = event.set
                if not self._is_set:
                    event.wait(seconds)
        finally:
            self._wake = None
        if was_set := self._is_set:
            self._is_set = False
        return was_set

    async def _wait_on_loop(self, seconds: float | None) -> None:
        loop, event = asyncio.get_running_loop(), asyncio.Event()
        self._wake = lambda: loop.call_soon_threadsafe(event.set)
        if not self._is_set:
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await event.wait()
