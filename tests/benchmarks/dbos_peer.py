"""DBOS's side: async workflows, with its logs and traces off."""

import asyncio
from contextlib import asynccontextmanager

from dbos import DBOS

from tests.benchmarks.loads import SMALL, Jobs, Runs
from tests.benchmarks.workload import flat


def configure(url, connections):
    settings = {"system_database_url": url, "sys_db_pool_size": connections}
    DBOS(config={"name": "bench", "log_level": "ERROR", "enable_otlp": False, **settings})


@asynccontextmanager
async def steps(url, turns, *, connections=20):
    """The workflow is called directly, its fastest form: through a queue it would also wait for a poll."""
    configure(url, connections)

    @DBOS.step()
    async def turn(index):
        return turns[index]

    @DBOS.workflow()
    async def run():
        for index in range(len(turns)):
            await turn(index)
        return DBOS.workflow_id

    async def read(id):
        assert (await DBOS.get_workflow_status_async(id)).status == "SUCCESS"
        return flat(step["output"] for step in await DBOS.list_workflow_steps_async(id))

    DBOS.launch()
    yield Runs(run, read)
    DBOS.destroy()


@asynccontextmanager
async def jobs(url, *, connections=20):
    """Only for submitting: the queue polls too seldom to start anything."""
    configure(url, connections)

    @DBOS.workflow()
    async def job(payload):
        pass

    async def queued():
        return [found.input["args"][0] for found in await DBOS.list_workflows_async(status="ENQUEUED")]

    async def clear():
        found = await DBOS.list_workflows_async(load_input=False)
        await DBOS.delete_workflows_async([each.workflow_id for each in found])

    DBOS.launch()
    await DBOS.register_queue_async("jobs", polling_interval_sec=3600)
    await asyncio.sleep(1.2)  # until its first poll is over
    yield Jobs(lambda: DBOS.enqueue_workflow_async("jobs", job, SMALL), None, queued, clear)
    DBOS.destroy()
