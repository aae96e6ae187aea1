"""LangGraph's side. A real graph runs once, and the saver calls that it made are what is timed."""

import itertools
import operator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, contextmanager
from copy import deepcopy
from functools import partial
from typing import Annotated, TypedDict

from langgraph.channels.delta import DeltaChannel
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.graph import END, START, StateGraph
from psycopg.rows import dict_row
from psycopg_pool import AsyncConnectionPool, ConnectionPool

from tests.benchmarks.harness import unique
from tests.benchmarks.loads import Runs
from tests.benchmarks.workload import flat

# What `from_conn_string` sets on the connection that it opens.
CONNECTION = {"autocommit": True, "prepare_threshold": 0, "row_factory": dict_row}


def extend(state, writes):
    return [*state, *flat(writes)]


class Snapshots(TypedDict):
    messages: Annotated[list, operator.add]


class Deltas(TypedDict):
    messages: Annotated[list, DeltaChannel(extend)]


class Recorder(InMemorySaver):
    def __init__(self):
        super().__init__()
        self.calls = []

    def put(self, config, *arguments):
        self._record("put", config, arguments)
        return super().put(config, *arguments)

    def put_writes(self, config, *arguments, **options):
        self._record("put_writes", config, (list(arguments[0]), *arguments[1:], *options.values()))
        return super().put_writes(config, *arguments, **options)

    def _record(self, method, config, arguments):
        self.calls.append((method, config["configurable"].get("checkpoint_id"), deepcopy(arguments)))


def thread(id, checkpoint_id=None):
    return {"configurable": {"thread_id": id, "checkpoint_ns": "", "checkpoint_id": checkpoint_id}}


def record(turns, state=Deltas):
    """The graph and its saver calls. One node runs for each turn, which is one `put_writes` and one `put`."""
    graph = StateGraph(state)
    graph.add_node("turn", lambda state: {"messages": turns[len(state["messages"]) // 2]})
    graph.add_edge(START, "turn")
    graph.add_conditional_edges(
        "turn", lambda state: END if len(state["messages"]) == 2 * len(turns) else "turn"
    )
    recorder = Recorder()
    config = {"configurable": {"thread_id": "recorded"}, "recursion_limit": len(turns) + 9}
    graph.compile(recorder).invoke({"messages": []}, config, durability="sync")
    return graph, recorder.calls


def replay(saver, id, calls):
    for method, checkpoint_id, arguments in calls:
        getattr(saver, method)(thread(id, checkpoint_id), *arguments)
    return id


def load(saver, id):
    """The saver calls that resuming takes, without the graph's own work."""
    latest = saver.get_tuple(thread(id))
    if (snapshot := latest.checkpoint["channel_values"].get("messages")) is not None:
        return getattr(snapshot, "value", snapshot)
    history = saver.get_delta_channel_history(config=latest.config, channels=["messages"])["messages"]
    seed = history.get("seed", [])
    return extend(getattr(seed, "value", seed), [write[2] for write in history["writes"]])


@contextmanager
def sync_savers(url, *, connections=1, pool=False, pipeline=False):
    """One saver on a pool, or savers that hold a connection each, for the runs to take turns at."""
    with PostgresSaver.from_conn_string(url) as saver:
        saver.setup()  # which cannot run in a pipeline
    with ExitStack() as stack:
        if pool:
            source = stack.enter_context(ConnectionPool(url, min_size=connections, kwargs=CONNECTION))
            yield [PostgresSaver(source)]
        else:
            opening = partial(PostgresSaver.from_conn_string, url, pipeline=pipeline)
            yield [stack.enter_context(opening()) for _ in range(connections)]


@asynccontextmanager
async def async_savers(url, *, connections=1, pool=False, pipeline=False):
    async with AsyncPostgresSaver.from_conn_string(url) as saver:
        await saver.setup()
    async with AsyncExitStack() as stack:
        if pool:
            source = AsyncConnectionPool(url, min_size=connections, kwargs=CONNECTION, open=False)
            yield [AsyncPostgresSaver(await stack.enter_async_context(source))]
        else:
            opening = partial(AsyncPostgresSaver.from_conn_string, url, pipeline=pipeline)
            yield [await stack.enter_async_context(opening()) for _ in range(connections)]


@contextmanager
def sync_turns(url, turns, *, deltas=True, **settings):
    _, calls = record(turns, Deltas if deltas else Snapshots)
    with sync_savers(url, **settings) as savers:
        ring = itertools.cycle(savers)
        yield Runs(lambda: replay(next(ring), unique("thread"), calls), partial(load, savers[0]))


@asynccontextmanager
async def async_turns(url, turns, **settings):
    graph, calls = record(turns)
    async with async_savers(url, **settings) as savers, AsyncPostgresSaver.from_conn_string(url) as reader:
        ring, compiled = itertools.cycle(savers), graph.compile(reader)

        async def run():
            saver, id = next(ring), unique("thread")
            for method, checkpoint_id, arguments in calls:
                await getattr(saver, f"a{method}")(thread(id, checkpoint_id), *arguments)
            return id

        async def read(id):
            return (await compiled.aget_state(thread(id))).values["messages"]

        yield Runs(run, read)


@contextmanager
def turns_in_transactions(url, turns):
    """The saver is on the caller's connection, and the two calls of a turn share one commit."""
    _, calls = record(turns)
    ends = [number + 1 for number, (method, *_) in enumerate(calls) if method == "put"]
    transactions = [calls[start:end] for start, end in itertools.pairwise([0, *ends])]
    with PostgresSaver.from_conn_string(url) as saver:
        saver.setup()

        def run():
            id = unique("thread")
            for together in transactions:
                with saver.conn.transaction():
                    replay(saver, id, together)
            return id

        yield Runs(run, partial(load, saver))
