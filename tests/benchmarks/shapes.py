"""Large and awkward inputs, through both faces of both stores."""

import asyncio
import inspect
import math
import random
from datetime import UTC, datetime

import numpy
from openai.types.chat import ChatCompletionMessage

import chamvi_store_db.asyncio as aio
from chamvi_store_db import CheckpointAppend, Usage, create_memory_store
from chamvi_store_db.testing.contract import samples
from tests.benchmarks.harness import duration, medians, new_store, table
from tests.benchmarks.workload import CORPUS, flat, new_run, text, transcript

RNG = random.Random(7)
ENGLISH, OTHER = flat(transcript(125, seed=1)), flat(transcript(125, seed=2, english=False))
TINY = [{"speaker": "user", "content": f"ok {n}"} for n in range(5050)]
HUGE = [{"content": (CORPUS * 20)[:5_000_000]}, *ENGLISH[:50]]
OBJECTS = [ChatCompletionMessage(role="assistant", content=text(RNG, 1000)) for _ in range(250)]
NUMBERS = [RNG.random() for _ in range(100_000)]
MANY = {f"key-{n}": {"n": n, "text": text(RNG, 100)} for n in range(10_000)}
ROWS = [{"id": n, "name": f"row {n}", "score": n / 7 if n % 10 else math.nan} for n in range(10_000)]
DATA = RNG.randbytes(20 * 2**20)
LARGE_DATA = DATA * 3
SYSTEM = {"role": "system", "content": text(RNG, 4000)}
EMBEDDINGS = numpy.random.default_rng(7).random((100, 1536), "float32")
EMBEDDED = {"embedding": EMBEDDINGS[0]}
LONG = flat(transcript(10_000, size=500))

# Each gives the transcript of 25 turns in a row.
TRANSCRIPTS = {
    "200 KB of English": lambda turn: ENGLISH[: 200 + 2 * turn],
    "the same, in new dicts each turn": lambda turn: [dict(each) for each in ENGLISH[: 200 + 2 * turn]],
    "500 KB of Greek and Chinese letters": lambda turn: OTHER[: 200 + 2 * turn],
    "5,000 tiny messages": lambda turn: TINY[: 5000 + 2 * turn],
    "one 5 MB message": lambda turn: HUGE[: 1 + 2 * turn],
    "200 OpenAI SDK objects": lambda turn: OBJECTS[: 200 + 2 * turn],
    "a sliding window of 40 KB": lambda turn: ENGLISH[2 * turn : 40 + 2 * turn],
    "the same, in new dicts behind a system prompt": lambda turn: [
        dict(each) for each in (SYSTEM, *ENGLISH[2 * turn : 40 + 2 * turn])
    ],
    "200 KB behind an array": lambda turn: [EMBEDDED, *ENGLISH[: 200 + 2 * turn]],
}


def long_run(store, wait):
    """The id of a run with 20,000 messages, saved two at a time, and 2,000 steps."""
    run = new_run()
    wait(store.runs.insert(run))
    wait(store.checkpoints.save(samples.make_checkpoint(run.id, messages=LONG[:2])))
    for at in range(2, len(LONG), 2):
        turn = CheckpointAppend(
            run_id=run.id, step_index=at, after=at, messages=LONG[at : at + 2], created_at=samples.START
        )
        wait(store.checkpoints.save(turn))
    for n in range(2000):
        wait(
            store.steps.insert(
                samples.make_step(run.id, n, output=LONG[n], usage=Usage(n, 9), key=f"step {n}")
            )
        )
    return run.id


def cases(store, wait):
    """Each prepares its data, and yields a name and the call to time."""
    for name, messages in TRANSCRIPTS.items():
        run, turns = new_run(), iter(range(25))
        wait(store.runs.insert(run))

        def save(id=run.id, messages=messages, turns=turns):
            turn = next(turns)
            return store.checkpoints.save(samples.make_checkpoint(id, turn, messages=messages(turn)))

        yield f"Save a turn: {name}", save
        yield "Load it", lambda id=run.id: store.checkpoints.find_one(id)
    long = long_run(store, wait)
    yield "Load 20,000 messages, saved turn by turn", lambda: store.checkpoints.find_one(long)
    yield "`steps.find`, 2,000 steps", lambda: store.steps.find(long)
    yield "`state.set`, an array of 100 embeddings", lambda: store.state.set("a", "array", EMBEDDINGS)
    yield "`state.set`, 100,000 floats", lambda: store.state.set("a", "numbers", NUMBERS)
    yield "`state.find_one`, the same", lambda: store.state.find_one("a", "numbers")
    yield "`state.set`, 10,000 rows, a tenth with NaN", lambda: store.state.set("a", "rows", ROWS)
    yield "`state.find_one`, those rows", lambda: store.state.find_one("a", "rows")
    yield "`state.set`, 1 MiB of bytes", lambda: store.state.set("a", "bytes", DATA[: 2**20])
    yield "`state.find_one`, those bytes", lambda: store.state.find_one("a", "bytes")
    yield "`state.set_many`, 10,000 keys", lambda: store.state.set_many("b", MANY)
    yield "`state.find_many`, the same", lambda: store.state.find_many("b", MANY)
    yield "`artifacts.save`, 20 MiB", lambda: store.artifacts.save(samples.make_artifact(), DATA)
    yield "`artifacts.read`, the same", lambda: store.artifacts.read("file")
    yield "`artifacts.save`, 60 MiB", lambda: store.artifacts.save(samples.make_artifact(), LARGE_DATA)
    yield "`artifacts.read`, those 60 MiB", lambda: store.artifacts.read("file")
    for _ in range(1000):
        wait(store.runs.insert(new_run(agent="listed", status="completed", finished_at=datetime.now(UTC))))
    yield "`runs.find`, 1,000 runs", lambda: store.runs.find(agent="listed", limit=1000)


def column(store, runner):
    async def finish(awaitable):
        await awaitable  # not returned: on Python 3.11, `Runner.run` would take the result's repr

    def wait(result):
        if inspect.isawaitable(result):
            runner.run(finish(result))

    for name, call in cases(store, wait):
        yield name, medians({name: lambda call=call: wait(call())}, rounds=9, warm=7)[name]


def main(server):
    with new_store(server) as (store, _), new_store(server) as (_, other), asyncio.Runner() as runner:
        engine = aio.create_store_engine(other.url)
        faces = [store, aio.create_database_store(engine), create_memory_store(), aio.create_memory_store()]
        columns = zip(*(column(face, runner) for face in faces), strict=True)
        rows = ((cells[0][0], *(duration(seconds) for _, seconds in cells)) for cells in columns)
        table("Large and awkward inputs", ("Call", "Database", "Async", "Memory", "Async memory"), rows)
        runner.run(engine.dispose())
