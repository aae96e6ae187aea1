"""Waiting, for code that runs both on threads and, through the greenlet bridge, on an event loop."""

import asyncio
import contextvars
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Generic, TypeVar

from sqlalchemy.util import await_only, greenlet_spawn
from sqlalchemy.util.concurrency import in_greenlet

W = TypeVar("W")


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


class Waiters(Generic[W]):
    """Those who wait for something, and one thread, or one task on each loop, that serves them all.

    `serve` works for as long as `remain()` says so.
    """

    def __init__(self, serve: Callable[[], None] | None) -> None:
        self._serve = serve
        self._lock = threading.Lock()
        self._topics: dict[object, set[W]] = {}
        self._had_visitor = False
        self._servers: dict[object, object] = {}

    @contextmanager
    def joined(self, topic: object, waiter: W) -> Iterator[None]:
        with self._lock:
            self._topics.setdefault(topic, set()).add(waiter)
            self._had_visitor = True
        try:
            yield
        finally:
            with self._lock:
                self._topics[topic].remove(waiter)
                if not self._topics[topic]:
                    del self._topics[topic]

    def of(self, topic: object) -> list[W]:
        return list(self._topics.get(topic, ()))

    def all(self) -> list[W]:
        if not self._topics:
            return []
        with self._lock:
            return [waiter for waiters in self._topics.values() for waiter in waiters]

    def remain(self) -> bool:
        """Whether anyone waits, or has since the last time. After `False`, this server is retired."""
        with self._lock:
            needed, self._had_visitor = self._had_visitor or bool(self._topics), False
            if not needed:
                del self._servers[_place()]
            return needed

    def ensure_served(self) -> None:
        if self._serve is None:
            return
        with self._lock:
            server = self._servers.get(place := _place())
            if isinstance(server, threading.Thread) and server.is_alive():
                return
            if not in_greenlet():
                thread = threading.Thread(
                    target=contextvars.copy_context().run, args=[self._serve], daemon=True
                )
                self._servers[place] = thread
                thread.start()
            elif server is None:
                task = self._servers[place] = asyncio.ensure_future(greenlet_spawn(self._serve))
                task.add_done_callback(
                    lambda _: self._servers.get(place) is task and self._servers.pop(place)
                )


def _place() -> object:
    """Where a server runs. Neither a thread nor a loop lives on in a forked process."""
    return os.getpid(), asyncio.get_running_loop() if in_greenlet() else None
