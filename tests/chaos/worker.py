"""A worker process. Beside the worker, it takes deliveries and answers questions."""

import asyncio
import logging
import multiprocessing
import os
import threading
import time
from contextlib import AsyncExitStack, contextmanager, suppress
from datetime import UTC, datetime, timedelta
from enum import IntEnum
from typing import Any, NamedTuple

from sqlalchemy import event

import chamvi_store_db
from chamvi_store_db import asyncio as aio
from chamvi_store_db import system_clock
from chamvi_store_db.database.execution import batches
from chamvi_store_db.records.runs import UNFINISHED
from tests.chaos.agents import Agents, Tasks, Threads
from tests.chaos.journal import OUTAGES, Journal, Overheard

LEASE = timedelta(seconds=0.5)
TIMEOUT = timedelta(seconds=1.5)
KINDS = ["sync", "async", "sync observed", "async observed"]
_THINKING = 0.02
"""The seconds that a step takes."""
_springing = threading.Lock()


class Trap(IntEnum):
    """Where one thread or task of a worker stops, to be frozen there, and how far it has got since."""

    NONE = 0
    IN_TURN = 1
    BEFORE_WRITE = 2
    SPRUNG = 3
    OPENED = 4


class Switches(NamedTuple):
    """Shared values, by which the cluster steers one worker."""

    backlog: Any
    """It takes deliveries while fewer runs than this are unfinished."""
    skew: Any
    """Seconds by which the host's clock is wrong."""
    trap: Any

    @contextmanager
    def spring(self, trap):
        """Clears the trap once the block has run."""
        with _springing:
            if is_caught := self.trap.value == trap:
                self.trap.value = Trap.SPRUNG
        while is_caught and self.trap.value == Trap.SPRUNG and multiprocessing.parent_process().is_alive():
            time.sleep(0.005)
        try:
            yield
        finally:
            if is_caught:
                self.trap.value = Trap.NONE


async def _deliver(face, store, backlog):
    """Workers that find room in the same quarter of a second deliver the same events."""
    moment = int(time.monotonic() * 4)
    if (await store.runs.find(status=UNFINISHED, limit=0)).total >= backlog.value:
        return

    async def deliver(numbers):
        for n in numbers:
            key, agent, group = f"{moment}-{n}", ("desk", "scribe", "chat")[n % 3], f"{moment // 2}-{n % 2}"
            shared = {"address": group} if agent == "chat" else {"concurrency_key": group} if n < 12 else {}
            with suppress(*OUTAGES):
                await store.queue.submit(agent, key, key=key, **shared)

    await face.gather(*(deliver(range(first, 24, 8)) for first in range(8)))


async def _repeat(face, journal, task, work):
    while multiprocessing.parent_process().is_alive():
        journal.pulse(task)
        with suppress(*OUTAGES):
            await work()
        await face.sleep(0.25 - time.monotonic() % 0.25)
    os._exit(0)


async def _serve(kind, url, journal, switches):
    is_async = kind.startswith("async")
    library, face = (aio, Tasks) if is_async else (chamvi_store_db, Threads)
    engine = library.create_store_engine(url)
    if kind.endswith("observed"):

        @event.listens_for(engine.sync_engine if is_async else engine, "after_cursor_execute")
        def observe(connection, cursor, statement, *rest):
            if "conversations.begin_turn" in statement:  # its first statement has locked the chat
                with switches.spring(Trap.IN_TURN):
                    pass

    store = Overheard(library.create_database_store(engine, timeout=TIMEOUT), journal)
    agents = Agents(
        face,
        store,
        journal.note,
        thinking=_THINKING,
        around_last_write=lambda: switches.spring(Trap.BEFORE_WRITE),
    )
    worker = library.Worker(store, lease=LEASE, notify=face.function(agents.settle))
    agents.register(worker)
    async with AsyncExitStack() as stack:
        await stack.enter_async_context(worker) if is_async else stack.enter_context(worker)
        await face.gather(
            _repeat(face, journal, "intake", lambda: _deliver(face, agents.store, switches.backlog)),
            _repeat(face, journal, "approver", agents.approve),
        )


def _note_batches(journal):
    end = batches._Line.end

    def noting(line, batch):
        if len(batch.calls) > 1:
            served = sum(call.rows is not None for call in batch.calls)
            journal.note("batch", served=served, is_unknown=batch.calls[0].error is not None)
        end(line, batch)

    batches._Line.end = noting


def main(kind, url, folder, switches, patch):
    logging.getLogger("chamvi_store_db.worker").disabled = True  # it warns of each fault
    type(system_clock).now = lambda _: datetime.now(UTC) + timedelta(seconds=switches.skew.value)
    if patch:
        patch()
    _note_batches(journal := Journal(folder))
    with suppress(KeyboardInterrupt):
        asyncio.run(_serve(kind, url, journal, switches))
