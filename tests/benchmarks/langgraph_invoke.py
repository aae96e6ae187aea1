"""A whole `invoke` of an unchanged LangGraph graph, on `ChamviSaver` and on the official Postgres saver."""

import asyncio
import itertools
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager, nullcontext
from functools import partial

from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import END, START, MessagesState, StateGraph

from chamvi_store_db.integrations.langgraph import ChamviSaver
from tests.benchmarks.harness import duration, table, unique
from tests.benchmarks.loads import some
from tests.benchmarks.ours import async_store, sync_store
from tests.benchmarks.peers import Result, Row, langgraph
from tests.benchmarks.rounds import OURS, PROCESSES, Setup, compare, median
from tests.benchmarks.workload import text

SECONDS = 3
# The threads that talk at once, the invokes on each, the turns of an invoke, and the characters of a message.
LOADS = {
    "2 turns": (1, 1, 2, 400),
    "25 turns": (1, 1, 25, 400),
    "25 turns of 4 kB messages": (1, 1, 25, 4000),
    "100 turns": (1, 1, 100, 400),
    "25 invokes on one thread": (1, 25, 1, 400),
    "16 at once, 10 turns": (16, 1, 10, 400),
    "16 at once, 10 invokes on each thread": (16, 10, 1, 400),
    "200 at once, 2 turns": (200, 1, 2, 400),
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


@contextmanager
def sync_savers(url):
    with sync_store(url) as (store, _):
        yield [ChamviSaver(store)]


@asynccontextmanager
async def async_savers(url):
    async with async_store(url) as (store, _):
        yield [ChamviSaver(store)]


def in_memory(url):
    return nullcontext([InMemorySaver()])


def new_thread():
    return {"configurable": {"thread_id": unique("thread")}}


def question():
    return {"messages": [HumanMessage("Where is my order?")]}


async def invoking(setup, meter, threads, invokes, turns, size):
    with setup() as savers, ThreadPoolExecutor(threads) as pool:
        graphs = [agent(turns, size, False).compile(saver) for saver in savers]

        def talk(graph):
            config = new_thread()
            for _ in range(invokes):
                graph.invoke(question(), config)
            return config["configurable"]["thread_id"]

        while True:
            with meter.timing(threads) as sample:
                ids = list(pool.map(talk, itertools.islice(itertools.cycle(graphs), threads)))
            for id in some(ids):
                state = graphs[0].get_state({"configurable": {"thread_id": id}})
                assert len(state.values["messages"]) == 2 * invokes * turns
            yield sample


async def ainvoking(setup, meter, threads, invokes, turns, size):
    async with setup() as savers:
        graphs = [agent(turns, size, True).compile(saver) for saver in savers]

        async def talk(graph):
            config = new_thread()
            for _ in range(invokes):
                await graph.ainvoke(question(), config)
            return config["configurable"]["thread_id"]

        while True:
            with meter.timing(threads) as sample:
                ids = await asyncio.gather(*map(talk, itertools.islice(itertools.cycle(graphs), threads)))
            for id in some(ids):
                state = await graphs[0].aget_state({"configurable": {"thread_id": id}})
                assert len(state.values["messages"]) == 2 * invokes * turns
            yield sample


def rows():
    for method, workload, savers in (
        ("invoke", invoking, "sync_savers"),
        ("ainvoke", ainvoking, "async_savers"),
    ):
        for name, (threads, invokes, turns, size) in LOADS.items():
            if threads <= 16 or method == "ainvoke":
                peers = langgraph(savers, connections=min(threads, 16))
                work = partial(workload, threads=threads, invokes=invokes, turns=turns, size=size)
                yield Row(
                    f"`{method}`, {name}", 2, work, {OURS: Setup(f"langgraph_invoke:{savers}"), **peers}
                )


ROWS = tuple(rows())


def main(server):
    """The time is for each thread. With `InMemorySaver`, nearly all of it is LangGraph's own."""
    PROCESSES.set_forkserver_preload([__name__, "tests.benchmarks.langgraph_peer"])

    def measure(row):
        alone = row._replace(sides={OURS: Setup("langgraph_invoke:in_memory")})
        floor = median(compare(server, alone, loop="uvloop", seconds=0)[OURS])
        result = Result(row, compare(server, row, loop="uvloop", seconds=SECONDS))
        return *result.against_best(), duration(floor)

    header = "Work", "Best peer", "Ours", "Theirs", "Ratio", "Target", "`InMemorySaver`"
    table("A LangGraph invoke", header, map(measure, ROWS))
