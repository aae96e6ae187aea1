"""The agents of the chaos run, written once for both workers, and the people who answer their questions.

Each step and each run gives a `value` that follows from the payload alone, and says whose claim made it.
"""

import asyncio
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from contextvars import copy_context
from datetime import timedelta

from chamvi_store_db import TERMINAL, InvalidRunStateError, TurnBusy
from chamvi_store_db.testing.contract import samples
from chamvi_store_db.worker.runtime import complete
from tests.chaos.journal import OUTAGES, digest, holder
from tests.support.tour import Watched

NAP = timedelta(seconds=0.1)
QUESTION = "May I?"
TURNS = 3


def transcript(owners):
    """The messages after a turn by each of these owners. The third turn rewrites the first message."""
    opening = "a summary" if len(owners) > 2 else "a prompt"
    return [opening, *({"owner": owner, "text": f"turn {n} " * 30} for n, owner in enumerate(owners))]


class Tasks:
    sleep = staticmethod(asyncio.sleep)
    gather = staticmethod(asyncio.gather)
    awaitable = function = staticmethod(lambda same: same)


class Threads:
    """Lets a coroutine use a sync store or job. Each wait blocks, so it never suspends."""

    @staticmethod
    async def sleep(seconds):
        time.sleep(seconds)

    @staticmethod
    async def gather(*branches):
        with ThreadPoolExecutor(len(branches)) as pool:
            futures = [pool.submit(copy_context().run, complete, branch) for branch in branches]
        return [future.result() for future in futures]

    @staticmethod
    def awaitable(target):
        async def directly(name, call):
            return call()

        return Watched(target, directly)

    @staticmethod
    def function(coroutine_function):
        return lambda *args: complete(coroutine_function(*args))


class Agents:
    def __init__(self, face, store, note, *, thinking=0, around_last_write=nullcontext):
        self.face, self.store, self.note = face, face.awaitable(store), note
        self.thinking, self.around_last_write = thinking, around_last_write

    def register(self, worker):
        for agent in (self.desk, self.clerk, self.chat, self.scribe):
            worker.agent(agent.__name__, max_attempts=1000, backoff=NAP / 10)(self._signed(agent))

    async def desk(self, job, payload):
        """Parallel branches, two questions under one title, a sleep, and children of both kinds."""
        calls = self.face.awaitable(job)

        async def branch(side):
            found = await self._step(job, f"find {side}", payload, side)
            return await self._step(job, f"read {side}", found)

        values = [*await self.face.gather(branch("left"), branch("right"))]
        for number in range(2):
            values.append((await calls.ask(QUESTION, body=f"{payload} {number}"))["to"])
        await calls.sleep(NAP)
        started = await calls.start("clerk", f"{payload} started")
        values.append((await calls.call("clerk", f"{payload} called"))["value"])
        values += [child.output["value"] for child in await calls.wait(started)]
        return await self._step(job, "reply", *values)

    async def clerk(self, job, payload):
        return await self._step(job, "work", await self._step(job, "work", payload))

    async def chat(self, job, payload):
        """Runs of one chat share no concurrency key, so only the turn keeps them apart."""
        run, chats = job.run, self.store.conversations
        scope = await chats.resolve(samples.make_identity(run.address))
        while isinstance(turn := await chats.begin_turn(scope, run.id, "hello"), TurnBusy):
            owner = await self.store.runs.find_one(turn.run_id)
            if owner.status in TERMINAL:  # its worker died at the end
                await self.settle(owner)
            else:
                await self.face.awaitable(job).sleep(3 * NAP)
        self.note("admitted", run=run.id, chat=run.address)
        reply = await self._step(job, "reply", payload)
        await chats.prepare_emit(scope, item_id=run.id, run_id=run.id, text=reply)
        self.note("replied", **holder(run))
        return reply

    async def scribe(self, job, payload):
        """Keeps its own steps and checkpoint. Those steps have no key, so only the fence stops a repeat."""
        run, owners = job.run, []
        if checkpoint := await self.store.checkpoints.find_one(run.id):
            self.note("loaded", index=checkpoint.step_index, digest=digest(checkpoint.messages), run=run.id)
            owners = [message["owner"] for message in checkpoint.messages[1:]]
        if await self.store.effects.insert(run.id, run.claim.owner, run_id=run.id):
            self.note("marked", **holder(run))
        for index in range(len(owners), TURNS):
            await self.face.sleep(self.thinking)
            owners.append(run.claim.owner)
            step = samples.make_step(run.id, index, name="turn", output={"by": run.claim.owner})
            checkpoint = samples.make_checkpoint(run.id, index, messages=transcript(owners))
            # The last write is the one that only the fence can refuse: the others have earlier checkpoints.
            with self.around_last_write() if index == TURNS - 1 else nullcontext():
                await self.store.queue.record_progress(run, steps=[step], checkpoint=checkpoint)
        return payload

    async def settle(self, run):
        if run.address and run.status in TERMINAL:
            scope = await self.store.conversations.resolve(samples.make_identity(run.address))
            self.note("leaving", run=run.id)
            await self.store.conversations.end_turn(scope, run.id, confirmed_emit_ids=[run.id])

    async def approve(self):
        """Several people may answer one question at once, and each answer is unlike any other."""
        for run in (await self.store.runs.find(agent="desk", status="waiting")).data:
            if run.waiting and run.waiting.kind == "approval":
                answer = {"to": run.waiting.body, "from": os.urandom(8).hex()}
                with suppress(InvalidRunStateError):
                    await self.store.queue.resume(run.id, run.waiting.approval_id, answer)

    async def _step(self, job, name, *inputs):
        async def work(*inputs):
            self.note("ran", step=job.step_key, **holder(job.run))
            await self.face.sleep(self.thinking)
            return {"value": digest([name, *inputs]), "by": job.run.claim.owner, "step": job.step_key}

        return (await self.face.awaitable(job).step(name, self.face.function(work), *inputs))["value"]

    def _signed(self, agent):
        async def signed(job, payload):
            try:
                return {"value": await agent(job, payload), "by": job.run.claim.owner}
            except Exception as error:
                if not isinstance(error, (*OUTAGES, InvalidRunStateError)):
                    self.note("surprised", call=agent.__name__, error=repr(error))
                raise

        return self.face.function(signed)
