"""A FastAPI service that answers webhooks in the background.

DATABASE_URL=postgresql://... uvicorn --app-dir docs/examples --factory fastapi_service:create_app
"""

import asyncio
import logging
import os
import socket
import uuid
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime, timedelta

from fastapi import FastAPI, HTTPException
from pydantic import BaseModel

from chamvi_store_db import Run, RunError, Trigger, ValidationError
from chamvi_store_db.asyncio import create_database_store, create_store_engine, migrate_store

AGENT = "support"
LEASE = timedelta(seconds=60)
MAX_ATTEMPTS = 5
log = logging.getLogger("service")


class Event(BaseModel):
    id: str
    text: str


async def scripted_model(text):
    return f"You said: {text}"


async def work(store, model, backoff):
    """Answers one run, if one is due. That takes at most half the lease, so it needs no heartbeat."""
    for run in await store.queue.claim_next(socket.gethostname(), LEASE, agent=AGENT):
        if run.cancel_requested:
            await store.queue.finish(run, "cancelled")
        elif run.attempts > MAX_ATTEMPTS:
            error = RunError("too_many_attempts", f"{MAX_ATTEMPTS} attempts gave no answer")
            await store.queue.finish(run, "failed", error=error)
        else:
            try:
                async with asyncio.timeout(LEASE.total_seconds() / 2):
                    answer = await model(run.trigger.payload)
            except Exception:
                log.exception("run %s failed, and is tried again", run.id)
                await store.queue.release(run, delay=backoff * 2 ** (run.attempts - 1))
            else:
                await store.queue.finish(run, "completed", output=answer)
        return True
    return False


async def purge(store):
    """Safe on every replica at once."""
    await store.purge_expired()
    await store.retention.purge_finished(datetime.now(UTC) - timedelta(days=30), agent=AGENT)


async def repeat(chore, pause, stopping):
    """Does the chore until `stopping` is set, with a pause unless it returns True."""
    while not stopping.is_set():
        try:
            if await chore():
                continue
        except Exception:  # the database is away, or another replica took the run over
            log.exception("a background task failed, and goes on")
        with suppress(TimeoutError):
            await asyncio.wait_for(stopping.wait(), pause.total_seconds())


def create_app(model=scripted_model, poll=timedelta(seconds=1), purge_every=timedelta(hours=1)):
    engine = create_store_engine(os.environ["DATABASE_URL"])
    store = create_database_store(engine)

    @asynccontextmanager
    async def lifespan(app):
        stopping = asyncio.Event()
        try:
            await migrate_store(engine)
            async with asyncio.TaskGroup() as tasks:  # which waits for the run in hand
                tasks.create_task(repeat(lambda: work(store, model, backoff=5 * poll), poll, stopping))
                tasks.create_task(repeat(lambda: purge(store), purge_every, stopping))
                yield
                stopping.set()
        finally:
            await engine.dispose()

    app = FastAPI(lifespan=lifespan)

    @app.post("/webhook", status_code=202)
    async def webhook(event: Event):
        now = datetime.now(UTC)
        trigger = Trigger(
            id=event.id,
            agent=AGENT,
            trigger="message",
            channel="webhook",
            payload=event.text,
            received_at=now,
            idempotency_key=event.id,
        )
        run = Run(
            id=uuid.uuid4().hex, agent=AGENT, status="queued", trigger=trigger, created_at=now, updated_at=now
        )
        try:
            claim = await store.queue.enqueue(run)
        except ValidationError as error:  # such as an id that is too long
            raise HTTPException(422, str(error)) from None
        return {"run_id": claim.run_id, "duplicate": not claim.created}

    @app.get("/runs/{run_id}")
    async def read_run(run_id: str):
        run = await store.runs.find_one(run_id)
        if run is None:
            raise HTTPException(404, "no such run")
        return {"status": run.status, "output": run.output}

    return app
