"""A real worker process is killed after each write of a graph with parallel tools and an approval."""

import asyncio
import itertools
import json
import os
import signal
from collections import Counter
from datetime import timedelta

import pytest
from click.testing import CliRunner
from langchain_core.messages import HumanMessage, ToolMessage
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.types import Send, interrupt

import chamvi_store_db as db
from chamvi_store_db import asyncio as aio
from chamvi_store_db.cli.commands import app
from chamvi_store_db.integrations.langgraph import ChamviSaver, run_graph
from chamvi_store_db.repositories.queue import Queue
from chamvi_store_db.repositories.streams import Streams
from chamvi_store_db.testing import ManualClock
from tests.integrations.graphs.samples import ask_model, thread
from tests.support.processes import context

TOOLS = ["find", "check", "refund"]
HISTORY = ["Refund me", "plan", "find done", "check done", "refund yes", "answer"]


def build(note):
    def model(state):
        if len(state["messages"]) > 1:
            return {"messages": [ask_model(note("answer"))]}
        calls = [{"name": name, "args": {}, "id": name} for name in TOOLS]
        return {"messages": [ask_model(note("plan"), tool_calls=calls)]}

    def tool(call):
        result = interrupt("Refund?") if call["name"] == "refund" else "done"
        return {"messages": [ToolMessage(f"{note(call['name'])} {result}", tool_call_id=call["id"])]}

    def route(state):
        return [Send(call["name"], call) for call in state["messages"][-1].tool_calls] or END

    graph = StateGraph(MessagesState).add_node(model).add_edge(START, "model")
    for name in TOOLS:
        graph.add_node(name, tool).add_edge(name, "model")
    return graph.add_conditional_edges("model", route)


def work(url, is_async, now, log, writes):
    """Works until idle, unless it first makes that many writes. Each node notes its start in `log`."""
    made = itertools.count(1)

    def deadly(method):
        def call(*args, **options):
            result = method(*args, **options)
            if next(made) == writes:
                os.kill(os.getpid(), signal.SIGKILL)
            return result

        return call

    def note(word):
        with log.open("a") as file:
            file.write(f"{word}\n")
        return word

    Streams.write, Queue.record_progress = deadly(Streams.write), deadly(Queue.record_progress)
    api = aio if is_async else db
    store = api.create_database_store(api.create_store_engine(url), clock=ManualClock(now))
    graph, worker = build(note).compile(ChamviSaver(store)), api.Worker(store)
    given = {"messages": [HumanMessage("Refund me")]}

    async def async_agent(job, _):
        return contents(await run_graph(job, graph, given))

    worker.agent("agent")(async_agent if is_async else lambda job, _: contents(run_graph(job, graph, given)))
    asyncio.run(worker.run_until_idle()) if is_async else worker.run_until_idle()


def work_in_forks(connection):
    """Imports LangGraph once, and forks a worker for each order. It starts no thread of its own."""
    while order := connection.recv():
        if (child := os.fork()) == 0:
            try:
                work(*order)
                os._exit(0)
            finally:
                os._exit(1)
        connection.send(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))


@pytest.fixture(scope="module")
def in_process():
    ours, theirs = context.Pipe()
    process = context.Process(target=work_in_forks, args=[theirs])
    process.start()

    def exit_code(*order):
        ours.send(order)
        assert ours.poll(120)
        return ours.recv()

    yield exit_code
    ours.send(None)
    process.join()


def contents(state):
    return [message.content for message in state["messages"]]


@pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
def test_nothing_that_was_stored_runs_again(store, database_url, clock, in_process, tmp_path, is_async):
    graph, kills = build(str).compile(ChamviSaver(store)), 0

    def advance(id, log, writes):
        """Whether the worker was killed. If so, a second one runs only the nodes that were not stored."""
        code = in_process(database_url, is_async, clock.now(), log, writes)
        if code == 0:
            return False
        assert code == -signal.SIGKILL
        state = graph.get_state(thread(id)).values
        done = {text.split()[0] for text in contents(state)} if state.get("messages") else set()
        assert {step.name for step in store.steps.find(id)} & set(TOOLS) <= done
        log.write_text("")
        clock.advance(timedelta(minutes=1))
        assert in_process(database_url, is_async, clock.now(), log, None) == 0
        again = Counter(log.read_text().split())
        assert not done & set(again)
        assert set(again.values()) <= {1}
        return True

    for writes in itertools.count(1):
        id, log = store.queue.submit("agent").run_id, tmp_path / f"{writes}.log"
        killed = advance(id, log, writes)
        store.queue.resume(id, store.runs.find_one(id).waiting.approval_id, "yes")
        killed += advance(id, log, writes)
        run = store.runs.find_one(id)
        assert (run.status, run.output, run.usage) == ("completed", HISTORY, db.Usage(20, 6)), writes
        assert contents(graph.get_state(thread(id)).values) == HISTORY
        shown = CliRunner().invoke(app, ["show", id, "--url", database_url, "--json"])
        steps = [step["name"] for step in json.loads(shown.stdout)["steps"]]
        assert [steps[0], *sorted(steps[1:3]), *steps[3:]] == [
            *["model", "check", "find"],
            *["Refund?", "refund", "model", "graph"],
        ]
        kills += killed
        if not killed:
            break
    assert kills >= 18
