"""pydantic-ai's own suite for durable engines, on a worker and PostgreSQL."""

import pytest
from pydantic_ai.durable_exec.conformance import DurableEngineSuite, EngineRun
from sqlalchemy import delete

from chamvi_store_db import FatalError
from chamvi_store_db import asyncio as aio
from chamvi_store_db.integrations.pydantic_ai import ChamviDurability
from chamvi_store_db.models import StepModel


class Engine:
    """Recovers a run by removing the steps after the cut, and giving the run to a new worker."""

    name = "Chamvi"

    def __init__(self, engine):
        self.engine, self.store, self.started = engine, aio.create_database_store(engine), {}

    def durability(self):
        return ChamviDurability()

    async def run(self, agent, prompt):
        id = (await self.store.queue.submit("suite")).run_id
        self.started[id] = agent, prompt
        return await self.work(id)

    async def recover(self, run, *, after=None):
        if after is not None:
            async with self.engine.begin() as connection:
                await connection.execute(delete(StepModel).where(StepModel.step_index >= after))
        await self.store.queue.retry(run.id)
        return await self.work(run.id)

    async def work(self, id):
        (agent, prompt), worker, outputs = self.started[id], aio.Worker(self.store), []

        @worker.agent()
        async def suite(job, payload):
            try:
                outputs.append((await agent.run(prompt)).output)
            except Exception as error:
                outputs.append(error)
            raise FatalError("so that it can be retried")

        await worker.run_until_idle()
        steps = await self.store.steps.find(id)
        units = [step.name for step in steps if not step.error]
        return EngineRun(id, *outputs, units, failed=[step.name for step in steps if step.error])


class TestChamviDurability(DurableEngineSuite):
    @pytest.fixture
    def anyio_backend(self):
        return "asyncio"

    @pytest.fixture
    async def engine(self, database_url):
        engine = aio.create_store_engine(database_url)
        yield Engine(engine)
        await engine.dispose()
