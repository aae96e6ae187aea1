"""What the sync and the async worker share: their settings, their agents and their signals."""

import inspect
import os
import signal
import socket
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from typing import Any, ClassVar, Final, Generic, TypeVar

from chamvi_store_db import limits
from chamvi_store_db.errors import invalid, quoted
from chamvi_store_db.records.runs import Run
from chamvi_store_db.worker.runtime import Runtime, is_async
from chamvi_store_db.worker.schedule import Chores, Schedule
from chamvi_store_db.worker.settings import Agent, Settings
from chamvi_store_db.worker.shift import Shift
from chamvi_store_db.worker.tenants import Tenant

S = TypeVar("S")
F = TypeVar("F", bound=Callable[..., Any])

_SIGNALS: Final = (signal.SIGTERM, signal.SIGINT)


class BaseWorker(Generic[S]):
    _RUNTIME: ClassVar[type[Runtime]]
    _JOB: ClassVar[type]
    _CONCURRENCY: ClassVar[int]

    def __init__(
        self,
        store: S | Collection[S],
        *,
        concurrency: int | None = None,
        lease: timedelta = timedelta(seconds=30),
        step_timeout: timedelta = timedelta(minutes=15),
        grace: timedelta = timedelta(seconds=25),
        name: str | None = None,
        notify: Callable[[Run], object] | None = None,
    ) -> None:
        """`concurrency` is the most runs that it has in hand. `notify` gets each that it pauses or ends.

        Several stores, such as one for each tenant, share that room fairly.
        """
        runtime = self._RUNTIME()
        self.stores: tuple[S, ...] = _checked(store, runtime)
        if notify is not None and not callable(notify):
            raise invalid("notify", f"must be a function, not {type(notify).__name__}")
        if is_async(notify) and not runtime.is_async:
            raise invalid("notify", f"is {_other_face(runtime)}")
        concurrency = self._CONCURRENCY if concurrency is None else concurrency
        self._settings = Settings(
            store=self.stores[0],
            runtime=runtime,
            name=limits.text(
                f"{socket.gethostname()[:180]}:{os.getpid()}" if name is None else name, "name", limits.WORKER
            ),
            concurrency=limits.integer(concurrency, "concurrency", least=1),
            lease=limits.duration(lease, "lease"),
            step_timeout=limits.duration(step_timeout, "step_timeout"),
            grace=limits.duration(grace, "grace", zero=True),
            notify=notify,
        )
        self._agents: dict[str, Agent] = {}
        self._chores = [Chores(each, runtime) for each in self.stores]
        self._lock = threading.Lock()
        self._shift: Shift | None = None
        self._is_stopped = False

    @property
    def store(self) -> S:
        if len(self.stores) > 1:
            raise invalid("worker", "has several stores: use job.store in an agent, or else worker.stores")
        return self.stores[0]

    def agent(
        self,
        name: str | None = None,
        *,
        max_attempts: int = 8,
        backoff: timedelta = timedelta(seconds=5),
        cron: str | None = None,
        timezone: str = "UTC",
    ) -> Callable[[F], F]:
        """Registers a function of a job and a payload, under its own name by default."""
        if callable(name):
            raise invalid("name", "must be text: write @worker.agent(), with the brackets")
        limits.integer(max_attempts, "max_attempts", least=1)
        limits.duration(backoff, "backoff", zero=True)
        schedule = None if cron is None else Schedule(cron, timezone)

        def register(function: F) -> F:
            self._check(function)
            known_as = getattr(function, "__name__", None) if name is None else name
            if (known_as := limits.text(known_as, "name", limits.AGENT)) in self._agents:
                raise invalid("name", f"{quoted(known_as)} is already that of an agent of this worker")
            self._agents[known_as] = Agent(function, max_attempts, backoff, schedule)
            return function

        return register

    def stop(self) -> None:
        """Begins a drain, and returns at once. Any thread may call it, even just before `run` begins."""
        self._is_stopped = True
        if shift := self._shift:
            shift.stop()

    def _check(self, function: Callable[..., Any]) -> None:
        if (
            not callable(function)
            or inspect.isgeneratorfunction(function)
            or inspect.isasyncgenfunction(function)
        ):
            raise invalid("function", "must be a function that returns the run's output")
        if is_async(function) != self._settings.runtime.is_async:
            raise invalid("function", f"is {_other_face(self._settings.runtime)}")
        try:
            inspect.signature(function, follow_wrapped=False).bind(None, None)
        except TypeError:
            raise invalid("function", "must take two arguments: the job and the run's payload") from None

    def _begin(self, *, heeds_earlier_stop: bool = False) -> Shift:
        with self._lock:
            if self._shift is not None:
                raise invalid("worker", "is already running")
            self._is_stopped &= heeds_earlier_stop
            tenants = [
                Tenant(replace(self._settings, store=store), chores)
                for store, chores in zip(self.stores, self._chores, strict=True)
            ]
            shift = self._shift = Shift(tenants, self._agents, self._JOB)
        if self._is_stopped:
            shift.stop()
        return shift

    def _end(self) -> None:
        self._shift, self._is_stopped = None, False

    @contextmanager
    def _stopping_on_signals(self, shift: Shift) -> Iterator[None]:
        """A second Ctrl-C ends the grace. A second SIGTERM does not, since wrappers pass theirs on."""
        seen: set[int] = set()

        def handle(number: int, frame: object) -> None:
            if number == signal.SIGINT and number in seen:
                shift.hurry()
            seen.add(number)
            shift.stop()

        is_main = threading.current_thread() is threading.main_thread()
        before = {number: signal.signal(number, handle) for number in _SIGNALS if is_main}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)


def _checked(given: Any, runtime: Runtime) -> tuple[Any, ...]:
    stores = tuple(given) if isinstance(given, Collection) and not isinstance(given, str) else (given,)
    if not stores:
        raise invalid("store", "must be a store, or a list of at least one")
    for store in stores:
        if (purge := getattr(store, "purge_expired", None)) is None:
            raise invalid("store", f"must be a database or a memory store, not {type(store).__name__}")
        if is_async(purge) != runtime.is_async:
            raise invalid("store", f"is {_other_face(runtime)}")
    if len(set(map(id, stores))) < len(stores):
        raise invalid("store", "has the same store twice")
    return stores


def _other_face(runtime: Runtime) -> str:
    if runtime.is_async:
        return "not async, as this worker needs: make it so, or use chamvi_store_db.Worker"
    return "async, which needs chamvi_store_db.asyncio.Worker"
