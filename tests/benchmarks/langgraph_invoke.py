"""A whole `invoke` of an unchanged LangGraph graph, on `ChamviSaver` and on the official Postgres saver."""

import asyncio
import random
from contextlib import AsyncExitStack, ExitStack
from functools import partial

from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.graph import END, START, MessagesState, StateGraph
from psycopg_pool import AsyncConnectionPool, ConnectionPool

from chamvi_store_db import asyncio as aio
from chamvi_store_db.integrations.langgraph import ChamviSaver
from tests.benchmarks.harness import duration, libpq, medians, new_store, table, unique
from tests.benchmarks.langgraph_peer import CONNECTION
from tests.benchmarks.workload import text

# The invokes on one thread, the turns of each, the characters of a message, and the rounds.
LOADS = {
    "2 turns": (1, 2, 400, 41),
    "10 turns": (1, 10, 400, 11),
    "25 turns": (1, 25, 400, 7),
    "25 turns of 4 kB messages": (1, 25, 4000, 5),
    "100 turns": (1, 100, 400, 3),
    "25 invokes on one thread": (25, 1, 400, 5),
}


def agent(turns, size, is_async):
    """A turn is a model's node that calls a tool, and that tool's node. In the last, the model answers."""
    rng = random.Random(0)
    texts = [text(rng, size) for _ in range(2 * turns + 100)]

    def model(state):
        count = len(state["messages"])
        calls = (
            [] if count % (2 * turns) == 2 * turns - 1 else [{"name": "find", "args": {}, "id": f"c{count}"}]
        )
        return {"messages": [AIMessage(texts[count], tool_calls=calls)]}

    def tool(state):
        count = len(state["messages"])
        return {"messages": [ToolMessage(texts[count], tool_call_id=f"c{count - 1}")]}

    def route(state):
        return "tool" if state["messages"][-1].tool_calls else END

    def fitted(function):
        async def awaitable(state):
            return function(state)

        return awaitable if is_async else function

    graph = StateGraph(MessagesState).add_node("model", fitted(model)).add_node("tool", fitted(tool))
    return (
        graph.add_edge(START, "model").add_edge("tool", "model").add_conditional_edges("model", fitted(route))
    )


def talk(invoke, invokes, turns):
    config = {"configurable": {"thread_id": unique("thread")}}
    for _ in range(invokes):
        state = invoke({"messages": [HumanMessage("Where is my order?")]}, config)
    assert len(state["messages"]) == 2 * invokes * turns


def rows(savers, run=None):
    for name, (invokes, turns, size, rounds) in LOADS.items():
        sides = {}
        for side, saver in savers.items():
            graph = agent(turns, size, run is not None).compile(saver)
            invoke = (lambda *args, graph=graph: run(graph.ainvoke(*args))) if run else graph.invoke
            sides[side] = partial(talk, invoke, invokes, turns)
        times = medians(sides, rounds=rounds, warm=1 + rounds // 5)
        best = min(times["connection"], times["pool"])
        ours, memory = times["ours"], times["memory"]
        yield name, duration(ours), duration(best), f"{best / ours:.2f}x", f"{best / memory:.2f}x"


def main(server):
    """The official saver is timed on one connection and on a pool, and its better time counts."""
    header = ["", "ChamviSaver", "Official saver", "Speed", "InMemorySaver's speed"]
    with new_store(server) as (store, engine), ExitStack() as stack:
        url = engine.url.render_as_string(hide_password=False)
        official = stack.enter_context(PostgresSaver.from_conn_string(libpq(url)))
        official.setup()
        pool = stack.enter_context(ConnectionPool(libpq(url), kwargs=CONNECTION))
        savers = {"ours": ChamviSaver(store), "connection": official, "pool": PostgresSaver(pool)}
        table("A LangGraph invoke", header, rows(savers | {"memory": InMemorySaver()}))

        async def open_savers(stack):
            engine = aio.create_store_engine(url)
            stack.push_async_callback(engine.dispose)
            pool = await stack.enter_async_context(
                AsyncConnectionPool(libpq(url), kwargs=CONNECTION, open=False)
            )
            return {
                "ours": ChamviSaver(aio.create_database_store(engine)),
                "connection": await stack.enter_async_context(
                    AsyncPostgresSaver.from_conn_string(libpq(url))
                ),
                "pool": AsyncPostgresSaver(pool),
                "memory": InMemorySaver(),
            }

        with asyncio.Runner() as runner:
            opened = AsyncExitStack()
            try:
                table("A LangGraph ainvoke", header, rows(runner.run(open_savers(opened)), runner.run))
            finally:
                runner.run(opened.aclose())
