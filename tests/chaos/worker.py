"""A worker process. It takes deliveries, runs them, and writes all that the store tells it to a journal."""

import asyncio
import hashlib
import json
import multiprocessing
import os
import signal
import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any, NamedTuple

from sqlalchemy import event
from sqlalchemy.exc import DBAPIError, TimeoutError

import chamvi_store_db
from chamvi_store_db import InvalidRunStateError, TurnBusy, system_clock
from chamvi_store_db import asyncio as aio
from chamvi_store_db.records.runs import TERMINAL
from chamvi_store_db.testing.contract import samples
from tests.support.tour import Watched

LEASE = timedelta(seconds=0.5)
TIMEOUT = timedelta(seconds=1.5)
TURNS = 3
KINDS = ["sync", "async", "sync observed", "async observed"]
_TASKS = 3  # in an async worker


def transcript(owners):
    """The messages after a turn by each of these owners. The third turn rewrites the first message."""
    opening = "a summary" if len(owners) > 2 else "a prompt"
    return [opening, *({"owner": owner, "text": f"turn {n} " * 30} for n, owner in enumerate(owners))]


def digest(messages):
    return hashlib.sha256(json.dumps(messages).encode()).hexdigest()


class Switches(NamedTuple):
    """Shared values, by which the cluster steers one worker."""

    intake: Any
    skew: Any
    """Seconds by which the host's clock is wrong."""
    trap: Any
    """Makes the worker freeze inside its next `begin_turn`. It then clears this."""


class Journal:
    def __init__(self, folder):
        self.file = os.open(folder / f"{os.getpid()}.jsonl", os.O_WRONLY | os.O_CREAT | os.O_APPEND)

    def note(self, event, **facts):
        """Unbuffered, so that it outlives SIGKILL. All processes share the monotonic clock."""
        os.write(self.file, f"{json.dumps({'event': event, 'at': time.monotonic(), **facts})}\n".encode())


class Worker:
    """One thread or task."""

    def __init__(self, store, journal, intake, number):
        self.store, self.intake = store, intake
        self.note = partial(journal.note, pid=os.getpid(), task=number)

    async def work(self):
        while multiprocessing.parent_process().is_alive():
            self.note("polling")
            try:
                sent = time.time()
                taken = await self.store.queue.claim_next("worker", LEASE)
                for run in taken:
                    self.note(
                        "leased", start=(run.claim.expires_at - LEASE).timestamp(), within=[sent, time.time()]
                    )
                await (self.attempt(*taken) if taken else self.deliver())
            except InvalidRunStateError:
                self.note("refused")
            except (DBAPIError, TimeoutError):  # the attempt ends here, and its lease runs out
                self.note("failed")
                await asyncio.sleep(0.05)

    async def deliver(self):
        """Workers that are idle in the same tenth of a second deliver the same events under different ids."""
        if not self.intake.value:
            await asyncio.sleep(0.02)
            return
        moment = int(time.monotonic() * 10)
        for n in range(15):
            key, id = f"{moment}-{n}", os.urandom(8).hex()
            shape, group = ("plain", "keyed", "chat")[n % 3], f"group-{(moment + n) % 8}"
            run = samples.make_run(
                id,
                created_at=datetime.now(UTC),
                concurrency_key=group if shape == "keyed" else None,
                address=group if shape == "chat" else None,
            )
            claim = await self.store.queue.enqueue(run, key=key)
            self.note("enqueued", key=key, run=claim.run_id)

    async def attempt(self, run):
        queue, who = self.store.queue, {"run": run.id, "owner": run.claim.owner}
        self.note("claimed", key=run.concurrency_key, **who)
        scope = run.address and await self.store.conversations.resolve(samples.make_identity(run.address))
        if scope and not await self.take_turn(scope, run):
            await queue.release(run, delay=LEASE / 5)
            return

        owners = []
        if checkpoint := await self.store.checkpoints.find_one(run.id):
            self.note("loaded", index=checkpoint.step_index, digest=digest(checkpoint.messages), **who)
            owners = [message["owner"] for message in checkpoint.messages[1:]]
        if await self.store.effects.insert(run.id, run.claim.owner, run_id=run.id):
            self.note("marked", **who)
        for index in range(len(owners), TURNS):
            await asyncio.sleep(0.002)  # the model
            owners.append(run.claim.owner)
            step = samples.make_step(run.id, index, name=run.claim.owner)
            checkpoint = samples.make_checkpoint(run.id, index, messages=transcript(owners))
            sent = time.monotonic()
            await queue.record_progress(run, steps=[step], checkpoint=checkpoint, renew=LEASE)
            self.note("recorded", index=index, sent=sent, **who)
        if scope:
            await self.store.conversations.prepare_emit(scope, item_id=run.id, run_id=run.id, text="reply")
            self.note("replied", **who)

        self.note("finishing", **who)
        sent = time.monotonic()
        await queue.finish(run, "completed", output=run.claim.owner)
        self.note("finished", sent=sent, **who)
        if scope:
            await self.end_turn(scope, run.id)

    async def take_turn(self, scope, run):
        turn = await self.store.conversations.begin_turn(scope, run.id, "hello")
        if not isinstance(turn, TurnBusy):
            self.note("admitted", run=run.id, chat=run.address)
            return True
        if (await self.store.runs.find_one(turn.run_id)).status in TERMINAL:  # its worker died at the end
            await self.end_turn(scope, turn.run_id)
        return False

    async def end_turn(self, scope, run_id):
        self.note("leaving", run=run_id)
        await self.store.conversations.end_turn(scope, run_id, confirmed_emit_ids=[run_id])


async def _directly(name, call):
    return call()


def _spring(trap, connection, cursor, statement, *rest):
    if trap.value and "conversations.begin_turn" in statement:  # its first statement has locked the chat
        trap.value = False
        os.kill(os.getpid(), signal.SIGSTOP)


def main(kind, url, folder, switches, patch):
    type(system_clock).now = lambda _: datetime.now(UTC) + timedelta(seconds=switches.skew.value)
    if patch:
        patch()
    is_async = kind.startswith("async")
    face = aio if is_async else chamvi_store_db
    engine = face.create_store_engine(url)
    if kind.endswith("observed"):
        event.listen(
            engine.sync_engine if is_async else engine,
            "after_cursor_execute",
            partial(_spring, switches.trap),
        )
    store = face.create_database_store(engine, timeout=TIMEOUT)
    worker = partial(
        Worker, store if is_async else Watched(store, _directly), Journal(folder), switches.intake
    )

    async def work():
        await asyncio.gather(*(worker(number).work() for number in range(_TASKS if is_async else 1)))

    with suppress(KeyboardInterrupt):
        asyncio.run(work())
