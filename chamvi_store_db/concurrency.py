"""Waiting, for code that runs both on threads and, through the greenlet bridge, on an event loop."""

import asyncio
import contextvars
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Generic, TypeVar

from sqlalchemy.util import await_only
from sqlalchemy.util.concurrency import in_greenlet

from chamvi_store_db.greenlets import bridged, detach

W = TypeVar("W")


class Signal:
    """An event for one waiter, which any thread or loop may set. On a loop, waiting blocks only its task."""

    _is_set = False
    _wake: Callable[[], object] | None = None

    def set(self) -> None:
        self._is_set = True
        if wake := self._wake:
            try:  # noqa: SIM105
                wake()
            except RuntimeError:  # the waiter is awake already, or its loop has closed
                pass

    def wait(self, seconds: float | None = None) -> bool:
        """Whether it was set since the last wait. Returning clears it."""
        try:
            if in_greenlet():
                self._wait_on_loop(seconds)
            else:
                lock = threading.Lock()
                lock.acquire()
                self._wake = lock.release
                if not self._is_set:
                    lock.acquire(timeout=-1 if seconds is None else max(seconds, 0))
        finally:
            self._wake = None
        if was_set := self._is_set:
            self._is_set = False
        return was_set

    def _wait_on_loop(self, seconds: float | None) -> None:
        loop = asyncio.get_running_loop()
        woken = loop.create_future()
        self._wake = wake = partial(_resolve, woken, threading.get_ident())
        if not self._is_set:
            timer = None if seconds is None else loop.call_later(seconds, wake)
            try:
                await_only(woken)
            finally:
                if timer:
                    timer.cancel()


def _resolve(future: asyncio.Future[None], thread: int) -> None:
    if threading.get_ident() != thread:
        future.get_loop().call_soon_threadsafe(_resolve, future, thread)
    elif not future.done():
        future.set_result(None)


def let_others_run() -> None:
    """One turn of the event loop, if this runs on one."""
    if in_greenlet():
        await_only(asyncio.sleep(0))


def run_detached(work: Callable[[], None]) -> None:
    """Runs `work` out of reach of the caller's cancellation, or of Ctrl-C. It may end after this returns."""
    if in_greenlet():
        detach(work)
    elif threading.current_thread() is threading.main_thread():
        threading.Thread(target=contextvars.copy_context().run, args=[work]).start()
    else:
        work()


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
                del self._servers[place()]
            return needed

    def ensure_served(self) -> None:
        if self._serve is None:
            return
        with self._lock:
            server = self._servers.get(here := place())
            if isinstance(server, threading.Thread) and server.is_alive():
                return
            if not in_greenlet():
                thread = threading.Thread(
                    target=contextvars.copy_context().run, args=[self._serve], daemon=True
                )
                self._servers[here] = thread
                thread.start()
            elif server is None:
                # An eager task factory would start it here, under the lock.
                task = self._servers[here] = asyncio.Task(bridged(self._serve))
                task.add_done_callback(lambda _: self._servers.get(here) is task and self._servers.pop(here))


def place() -> object:
    """Where the caller runs. Neither a thread nor a loop lives on in a forked process."""
    return os.getpid(), asyncio.get_running_loop() if in_greenlet() else None
