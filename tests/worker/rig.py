"""Lets one test, whose agents are written with `await`, drive the sync worker and the async one."""

import asyncio
import contextvars
import inspect
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta
from functools import partial

import pytest
from sqlalchemy.exc import OperationalError

import chamvi_store_db as db
from chamvi_store_db import asyncio as aio
from chamvi_store_db.worker.runtime import complete
from tests.support.faces import Blocking

SECOND, MINUTE, HOUR, DAY = (timedelta(seconds=n) for n in (1, 60, 3600, 86400))
MOMENT = timedelta(seconds=0.05)
LEASE = 30 * SECOND

only_async = pytest.mark.parametrize("face", ["async"])
only_sync = pytest.mark.parametrize("face", ["sync"])


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never came about"
        time.sleep(0.005)
    return found


def outage():
    return OperationalError(None, None, ConnectionError("the store is down"))


def fail(message="no luck"):
    raise ValueError(message)


def plain(function):
    """A coroutine function that never suspends, as a plain one."""
    return (lambda *args: complete(function(*args))) if inspect.iscoroutinefunction(function) else function


class AwaitedJob:
    """A sync job whose calls are awaited."""

    def __init__(self, job):
        self.real = job

    def __getattr__(self, name):
        if name not in ("ask", "sleep", "start", "wait", "call"):
            return getattr(self.real, name)

        async def call(*args, **options):
            return getattr(self.real, name)(*args, **options)

        return call

    async def step(self, name, function, *args, **options):
        return self.real.step(name, plain(function), *args, **options)


class Wrapped:
    """A store or a repository whose calls go through `around(name, call)`, a coroutine function."""

    def __init__(self, target, around, is_async, path=""):
        self._target, self._around, self._is_async, self._path = target, around, is_async, path

    def __getattr__(self, name):
        part = getattr(self._target, name)
        if name == "clock":
            return part
        if not callable(part):
            return Wrapped(part, self._around, self._is_async, f"{name}.")

        async def method(*args, **options):
            async def call():
                return await part(*args, **options) if self._is_async else part(*args, **options)

            return await self._around(self._path + name, call)

        self.__dict__[name] = method if self._is_async else lambda *a, **k: complete(method(*a, **k))
        return self.__dict__[name]


class Rig:
    def __init__(self, store, wait=None):
        self.is_async = wait is not None
        self.wait = wait or (lambda result: result)
        self.real_store = store
        self.store = Blocking(store, wait) if wait else store
        self.clock = store.clock
        self.calls = []
        self._agents = []

    def agent(self, *args, **options):
        """Registers the function with each worker that is made from now on, in place of an earlier one."""

        def register(function):
            name = args[0] if args else function.__name__
            self._agents = [each for each in self._agents if each[0] != name] + [(name, function, options)]
            return function

        return register

    def worker(self, around=None, **options):
        store = self.real_store if around is None else Wrapped(self.real_store, around, self.is_async)
        worker = (aio if self.is_async else db).Worker(store, **options)
        for name, function, options in self._agents:
            adapted = function if self.is_async else partial(self._on_thread, function)
            worker.agent(name, **options)(adapted)
        return worker

    @staticmethod
    def _on_thread(function, job, payload):
        return complete(function(AwaitedJob(job), payload))

    def work(self, worker=None, **options):
        self.wait((worker or self.worker(**options)).run_until_idle())

    @contextmanager
    def working(self, **options):
        worker = self.worker(**options)
        self.wait(worker.__aenter__() if self.is_async else worker.__enter__())
        try:
            yield worker
        finally:
            self.wait(worker.__aexit__() if self.is_async else worker.__exit__())

    def submit(self, agent="agent", payload=None, **options):
        return self.store.queue.submit(agent, payload, **options).run_id

    def run(self, id):
        return self.store.runs.find_one(id)

    def steps(self, id):
        return self.store.steps.find(id)

    def once(self, agent="agent", payload=None, **options):
        """Submits a run, works until idle, and gives the run."""
        id = self.submit(agent, payload)
        self.work(**options)
        return self.run(id)

    def later(self, run, span=HOUR, **options):
        self.clock.advance(span)
        self.work(**options)
        return self.run(run.id)

    def answer(self, run, answer="yes"):
        self.store.queue.resume(run.id, run.waiting.approval_id, answer)
        self.work()
        return self.run(run.id)

    def retry(self, run):
        self.store.queue.retry(run.id)
        self.work()
        return self.run(run.id)

    def did(self, value):
        """A step's function that notes its call."""
        self.calls.append(value)
        return value

    def flaky(self, value, failures=1):
        """Like `did`, but its first calls fail."""
        return fail() if self.calls.count(self.did(value)) <= failures else value

    async def nap(self, seconds):
        await asyncio.sleep(seconds) if self.is_async else time.sleep(seconds)

    async def until(self, condition):
        deadline = time.monotonic() + 20
        while not condition():
            assert time.monotonic() < deadline, "it never came about"
            await self.nap(0.002)

    async def result(self, returned):
        """What a call of `job.store` gives."""
        return await returned if self.is_async else returned

    async def gather(self, *branches, return_exceptions=False):
        """On threads, each branch has its own, and all of them end first."""
        if self.is_async:
            return await asyncio.gather(*branches, return_exceptions=return_exceptions)
        all_started = threading.Barrier(len(branches))

        def work(branch):
            all_started.wait()
            return complete(branch)

        with ThreadPoolExecutor(len(branches)) as pool:
            futures = [pool.submit(contextvars.copy_context().run, work, each) for each in branches]
        return [(return_exceptions and each.exception()) or each.result() for each in futures]
