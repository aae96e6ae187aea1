"""PgQueuer's side, on asyncpg, its fastest driver. Its tables are logged, as they are by default."""

import asyncio
import itertools
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

import asyncpg
from msgspec import json
from pgqueuer import AsyncpgDriver, AsyncpgPoolDriver, Queries, QueueManager

from tests.benchmarks.loads import SMALL, Jobs


@asynccontextmanager
async def jobs(url, *, producers=1, batch=10, pool=False):
    """Producers hold a connection each. The worker holds one too, or has a pool.

    Its payloads are bytes, so it is given the fastest JSON codec to carry the same values as ours.
    """
    async with AsyncExitStack() as stack:

        async def connect():
            connection = await asyncpg.connect(url)
            stack.push_async_callback(connection.close)
            return connection

        observer = await connect()
        ring = itertools.cycle([Queries(AsyncpgDriver(await connect())) for _ in range(producers)])
        await next(ring).install()
        if pool:
            connections = await stack.enter_async_context(asyncpg.create_pool(url, min_size=5, max_size=5))
            driver = partial(AsyncpgPoolDriver, connections)
        else:
            driver = partial(AsyncpgDriver, await connect())

        async def submit_many(number):
            payloads = [json.encode(SMALL) for _ in range(number)]
            await next(ring).enqueue(["job"] * number, payloads, [0] * number)

        async def queued():
            rows = await observer.fetch("SELECT payload FROM pgqueuer WHERE status = 'queued'")
            return [json.decode(payload) for (payload,) in rows]

        @asynccontextmanager
        async def working(started):
            manager = QueueManager(Queries(driver()))

            @manager.entrypoint("job")
            async def job(job):
                started(json.decode(job.payload))

            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(manager.run(batch_size=batch))
                yield
                manager.shutdown.set()

        yield Jobs(
            submit=lambda: next(ring).enqueue("job", json.encode(SMALL)),
            submit_many=submit_many,
            queued=queued,
            clear=partial(observer.execute, "DELETE FROM pgqueuer; DELETE FROM pgqueuer_log"),
            working=working,
            busy=partial(observer.fetchval, "SELECT EXISTS (SELECT FROM pgqueuer)"),
            completed=partial(
                observer.fetchval, "SELECT count(*) FROM pgqueuer_log WHERE status = 'successful'"
            ),
        )
