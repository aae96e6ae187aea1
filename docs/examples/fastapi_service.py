"""A support desk. Run it with: DATABASE_URL=... uvicorn --app-dir docs/examples fastapi_service:app"""

import os
from contextlib import asynccontextmanager, suppress
from datetime import datetime, timedelta
from typing import Annotated

from fastapi import Body, Depends, FastAPI, Header, Query, responses, sse

from chamvi_store_db import InvalidRunStateError, NotFoundError, Run, ValidationError
from chamvi_store_db.asyncio import Worker, create_database_store, create_store_engine, migrate_store

engine = create_store_engine(os.environ["DATABASE_URL"])
store = create_database_store(engine)
worker = Worker(store, concurrency=200)


async def model(prompt):
    return f"<{prompt}>"  # call yours here


@worker.agent()
async def support(job, text):
    topic = await job.step("triage", model, f"Topic of {text}", kind="llm")
    draft = await job.call("research", topic)
    return draft if await job.ask("Send this reply?", body=draft, options=["yes", "no"]) == "yes" else None


@worker.agent()
async def research(job, topic):
    return await job.step("draft", model, f"Reply on {topic}", kind="llm")


@worker.agent(cron="30 2 * * *")
async def nightly(job, tick):
    for agent in ("support", "research", "nightly"):
        await store.retention.purge_finished(datetime.fromisoformat(tick) - timedelta(days=30), agent=agent)


@asynccontextmanager
async def lifespan(app):
    await migrate_store(engine)
    async with worker:
        yield
    await engine.dispose()


app = FastAPI(lifespan=lifespan)
for kind, code in {NotFoundError: 404, InvalidRunStateError: 409, ValidationError: 422}.items():
    app.add_exception_handler(kind, lambda _, error, code=code: responses.JSONResponse(str(error), code))
Text, Found = Annotated[str, Body()], Annotated[Run, Depends(store.runs.find_one_or_fail)]


@app.post("/webhook", status_code=202)
async def webhook(id: Annotated[str | int, Body()], text: Text, urgent: Annotated[bool, Body()] = False):
    submitted = await store.queue.submit("support", text, key=id, priority=10 if urgent else 0)
    return {"run_id": submitted.run_id, "duplicate": not submitted.created}


@app.get("/runs/{run_id}")
async def read(run_id: str, wait: Annotated[float, Query(ge=0, le=300)] = 0):
    with suppress(TimeoutError):
        await store.queue.wait(run_id, timeout=timedelta(seconds=wait))
    run = await store.runs.find_one_or_fail(run_id)
    return {"status": run.status, "question": run.waiting, "output": run.output, "error": run.error}


@app.post("/runs/{run_id}/answer", status_code=204)
async def approve(run_id: str, approval_id: Text, answer: Text):
    await store.queue.resume(run_id, approval_id, answer)


@app.get("/runs/{id}/events", response_class=sse.EventSourceResponse)
async def events(run: Found, last_event_id: Annotated[int, Header(ge=0, lt=2**31)] = 0):
    async for step in store.steps.follow(run.id, after=last_event_id):
        last_event_id += 1
        yield sse.ServerSentEvent(id=str(last_event_id), data={"step": step.name, "output": step.output})
