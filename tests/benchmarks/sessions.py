"""`ChamviSession` against the OpenAI Agents SDK's `SQLAlchemySession`, whose best set-up is shown."""

import asyncio
from contextlib import asynccontextmanager
from copy import copy
from functools import partial

from agents.extensions.memory import SQLAlchemySession
from sqlalchemy import make_url
from sqlalchemy.ext.asyncio import create_async_engine

from chamvi_store_db.integrations.openai_agents import ChamviSession
from tests.benchmarks.harness import table, unique
from tests.benchmarks.loads import some
from tests.benchmarks.ours import async_store
from tests.benchmarks.peers import Result, Row
from tests.benchmarks.rounds import OURS, PROCESSES, Setup, compare

SECONDS = 4


def turn(number):
    """The SDK adds the user's message, then a tool's call and output, and then the reply."""
    text, id = f"{number} " + "The parcel left the depot this morning. " * 10, f"call-{number}"
    reply = [{"type": "output_text", "text": text, "annotations": []}]
    return [
        [{"role": "user", "content": text[:100]}],
        [
            {"type": "function_call", "call_id": id, "name": "track", "arguments": '{"parcel": 7}'},
            {"type": "function_call_output", "call_id": id, "output": text},
        ],
        [{"type": "message", "role": "assistant", "status": "completed", "id": id, "content": reply}],
    ]


def batches(turns):
    return [batch for number in range(turns) for batch in turn(number)]


def items(turns):
    return [item for batch in batches(turns) for item in batch]


@asynccontextmanager
async def ours(url):
    async with async_store(url) as (store, _):
        yield partial(ChamviSession, store=store)


@asynccontextmanager
async def theirs(url, *, driver, connections=20):
    """Autocommit is no option, since it creates a session in a savepoint."""
    address = make_url(url).set(drivername=f"postgresql+{driver}")
    engine = create_async_engine(address, pool_size=connections, max_overflow=0)
    session = SQLAlchemySession("first", engine=engine, create_tables=True)
    await session.get_items()

    def renamed(id):
        """A new object would define its tables again, and compile its statements again."""
        twin = copy(session)
        twin.session_id = id
        return twin

    yield renamed
    await engine.dispose()


async def adding(setup, meter, *, turns=25):
    async with setup() as new_session:
        while True:
            session, work = new_session(unique()), batches(turns)
            with meter.timing(len(work)) as sample:
                for batch in work:
                    await session.add_items(batch)
            assert await session.get_items() == items(turns)
            yield sample


async def getting(setup, meter, *, turns, limit=None, calls=40):
    async with setup() as new_session:
        session = new_session(unique())
        await session.add_items(items(turns))
        while True:
            with meter.timing(calls) as sample:
                for _ in range(calls):
                    found = await session.get_items(limit)
            assert found == items(turns)[-(limit or 0) :]
            yield sample


async def chatting(setup, meter, *, chats=1, turns=25):
    work = [turn(number) for number in range(turns)]

    async def chat(session):
        for each in work:
            await session.get_items()
            for batch in each:
                await session.add_items(batch)

    async with setup() as new_session:
        while True:
            sessions = [new_session(unique()) for _ in range(chats)]
            with meter.timing(chats * turns) as sample:
                await asyncio.gather(*map(chat, sessions))
            for session in some(sessions):
                assert await session.get_items() == items(turns)
            yield sample


SIDES = {
    OURS: Setup("sessions:ours"),
    "SQLAlchemySession, asyncpg": Setup("sessions:theirs", driver="asyncpg"),
    "SQLAlchemySession, psycopg": Setup("sessions:theirs", driver="psycopg"),
}
CROWDED = SIDES | {
    "SQLAlchemySession, asyncpg, a pool of 4": Setup("sessions:theirs", driver="asyncpg", connections=4)
}
ROWS = (
    Row("A turn's calls, in a chat of 25", 3, chatting, SIDES),
    Row("A turn's calls, 16 chats of 10 at once", 3, partial(chatting, chats=16, turns=10), CROWDED),
    Row("A turn's calls, 200 chats of 2 at once", 3, partial(chatting, chats=200, turns=2), CROWDED),
    Row("`add_items`", 3, adding, SIDES),
    Row("`get_items`, 100 items", 3, partial(getting, turns=25), SIDES),
    Row("`get_items`, the last 20 of 2,000", 3, partial(getting, turns=500, limit=20), SIDES),
    Row("`get_items`, 2,000 items", 3, partial(getting, turns=500, calls=5), SIDES),
)


def main(server):
    PROCESSES.set_forkserver_preload([__name__])
    results = [Result(row, compare(server, row, loop="uvloop", seconds=SECONDS)) for row in ROWS]
    header = "Work", "Best peer", "Ours", "Theirs", "Ratio", "Target"
    table("An OpenAI Agents session", header, map(Result.against_best, results))
    header = "Work", "Side", "Median", "Best", "Client's CPU", "Server's CPU", "Rounds"
    table("Each side", header, (line for result in results for line in result.each_side()))
