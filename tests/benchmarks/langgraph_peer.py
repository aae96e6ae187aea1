"""LangGraph's side. A real graph runs once, and the saver calls that it made are what is timed."""

import operator
from contextlib import contextmanager
from copy import deepcopy
from typing import Annotated, TypedDict

from langgraph.channels.delta import DeltaChannel
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.graph import END, START, StateGraph

from tests.benchmarks.harness import libpq, unique
from tests.benchmarks.workload import flat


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


@contextmanager
def saver(url):
    """As its docs set it up: one connection, in autocommit, that prepares every statement."""
    with PostgresSaver.from_conn_string(libpq(url)) as postgres:
        postgres.setup()
        yield postgres


def thread(id, checkpoint_id=None):
    return {"configurable": {"thread_id": id, "checkpoint_ns": "", "checkpoint_id": checkpoint_id}}


class Peer:
    """One node runs once for each turn, so a turn is one `put_writes` and one `put`."""

    def __init__(self, postgres, turns, state=Snapshots):
        self.postgres = postgres
        graph = StateGraph(state)
        graph.add_node("turn", lambda state: {"messages": turns[len(state["messages"]) // 2]})
        graph.add_edge(START, "turn")
        graph.add_conditional_edges(
            "turn", lambda state: END if len(state["messages"]) == 2 * len(turns) else "turn"
        )
        recorder = Recorder()
        config = {"configurable": {"thread_id": "recorded"}, "recursion_limit": len(turns) + 9}
        graph.compile(recorder).invoke({"messages": []}, config, durability="sync")
        self.calls, self.graph = recorder.calls, graph.compile(postgres)

    def run(self):
        id = unique("thread")
        for method, checkpoint_id, arguments in self.calls:
            getattr(self.postgres, method)(thread(id, checkpoint_id), *arguments)
        return id

    def messages(self, id):
        return self.graph.get_state(thread(id)).values["messages"]


def load_snapshot(postgres, id):
    return postgres.get_tuple(thread(id)).checkpoint["channel_values"]["messages"]


def load_deltas(postgres, id):
    """The two saver calls that resuming a delta channel takes, without the graph's own work."""
    latest = postgres.get_tuple(thread(id))
    if isinstance(snapshot := latest.checkpoint["channel_values"].get("messages"), tuple):
        return snapshot.value
    history = postgres.get_delta_channel_history(config=latest.config, channels=["messages"])["messages"]
    seed = history.get("seed", [])
    return extend(getattr(seed, "value", seed), [write[2] for write in history["writes"]])
