"""`run_graph`, on both workers and both stores."""

import threading
from dataclasses import dataclass

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint, task
from langgraph.types import Command, interrupt

from chamvi_store_db import InvalidRunStateError, StepError, Usage, create_memory_store, current_job
from chamvi_store_db import asyncio as aio
from chamvi_store_db.integrations.langgraph import ChamviSaver, run_graph
from tests.integrations.graphs.samples import DeltaLog, Log, ask_model, fan, line, says, thread
from tests.worker.rig import DAY, HOUR, LEASE, SECOND, eventually, only_async, outage

EMPTY = {"log": []}


async def run(rig, job, graph, given=EMPTY, **options):
    return await rig.result(run_graph(getattr(job, "real", job), graph, given, **options))


def serve(rig, builder, given=EMPTY, **options):
    """Registers an agent that runs the graph, which it gives."""
    graph = builder.compile(ChamviSaver(rig.real_store))

    @rig.agent(max_attempts=3)
    async def agent(job, payload):
        return await run(rig, job, graph, payload or given, **options)

    return graph


def did(rig, word):
    return lambda state: {"log": [rig.did(word)]}


def asks(*values):
    return lambda state: {"log": [interrupt(value) for value in values]}


def names(rig, run):
    return [step.name for step in rig.steps(run.id)]


def threads(rig):
    return [stream.id.removeprefix("langgraph/") for stream in rig.store.streams.find_streams()]


@pytest.mark.filterwarnings("ignore:`durability` has no effect")
def test_nodes_are_steps_with_their_usage(rig):
    def model(state):
        return {"log": [ask_model().content]}

    kept, unkept = line(model=model).compile(), line(model=model).compile(checkpointer=False)
    serve(
        rig,
        line(
            model=model,
            tool=says("tool"),
            kept=lambda _: kept.invoke(EMPTY),
            unkept=lambda _: unkept.invoke(EMPTY, durability="async"),
        ),
    )
    done = rig.once()
    assert done.output == {"log": ["hello", "tool", "hello", "hello"]}
    assert [(step.name, step.kind, step.usage) for step in rig.steps(done.id)] == [
        ("model", "llm", Usage(10, 3)),
        ("tool", "tool", None),
        ("kept/model", "llm", Usage(10, 3)),
        ("kept", "tool", None),
        ("unkept", "llm", Usage(10, 3)),
        ("graph", "tool", None),
    ]
    assert done.usage == Usage(30, 9)


@pytest.mark.parametrize("state", [Log, DeltaLog])
def test_each_interrupt_pauses_the_run_and_gets_its_own_answer(rig, state):
    serve(rig, line(state, a=did(rig, "a"), b=asks("Same?", "Same?", {"sum": 5}, "x" * 999)), {"log": ["in"]})
    run = rig.once()
    assert (run.status, run.waiting.title, run.waiting.tool_name) == ("waiting", "Same?", "b")
    run = rig.answer(rig.answer(run, False), {"any": ["thing"]})
    assert (run.waiting.title, run.waiting.body) == ("b", '{"sum":5}')
    run = rig.later(run, 7 * DAY)
    assert run.waiting.body == "x" * 999
    assert rig.answer(run).output == {"log": ["in", "a", False, {"any": ["thing"]}, None, "yes"]}
    assert rig.calls == ["a"]


def test_parallel_and_nested_interrupts_are_asked_one_by_one(rig):
    inner = line(first=did(rig, "first"), ask=asks("B1", "B2")).compile()
    serve(rig, fan(a=asks("A"), b=lambda _: inner.invoke(EMPTY), c=did(rig, "c")))
    run = rig.once()
    for _ in range(3):
        run = rig.answer(run, run.waiting.title.lower())
    assert run.output == {"log": ["a", "first", "b1", "b2", "c"]}
    assert sorted(rig.calls) == ["c", "first"]


def test_an_answer_that_a_failing_node_has_had_is_not_given_to_its_next_question(rig):
    serve(rig, line(a=lambda _: {"log": [interrupt("One?"), rig.flaky("tried"), interrupt("Two?")]}))
    run = rig.later(rig.answer(rig.once(), "one"))
    assert run.waiting.title == "Two?"
    assert rig.answer(run, "two").output == {"log": ["one", "tried", "two"]}


def test_the_usage_of_a_try_that_asks_or_fails_counts(rig):
    serve(rig, line(a=lambda _: {"log": [ask_model().content, interrupt("?"), rig.flaky("a")]}))
    run = rig.later(rig.answer(rig.once()))
    assert (run.status, run.usage) == ("completed", Usage(30, 9))
    codes = [step.error and step.error["code"] for step in rig.steps(run.id) if step.name == "a"]
    assert codes == ["interrupted", "ValueError", None]


def test_a_failing_node_is_tried_again_alone_and_the_input_is_stored_once(rig):
    serve(rig, line(a=did(rig, "a"), b=lambda _: {"log": [rig.flaky("b", 5)]}), {"log": ["in"]})
    run = rig.later(rig.later(rig.later(rig.once())))
    assert (run.status, run.error.message) == ("failed", "no luck")
    assert rig.later(rig.retry(run)).output == {"log": ["in", "a", "b"]}
    assert rig.calls.count("a") == 1


def test_each_call_has_its_own_thread_and_on_a_replay_its_own_final_state(rig):
    graph = line(a=did(rig, "a")).compile(ChamviSaver(rig.real_store))

    @rig.agent()
    async def agent(job, _):
        states = [await run(rig, job, graph, {"log": [n]}) for n in (1, 2)]
        states += [await run(rig, job, graph, {"log": [n]}, thread_id="chat") for n in (3, 4)]
        await job.ask("Go on?")
        return [state["log"] for state in states]

    done = rig.answer(rig.once())
    assert done.output == [[1, "a"], [2, "a"], [3, "a"], [3, "a", 4, "a"]]
    assert (len(rig.calls), threads(rig)) == (4, [done.id, f"{done.id}/2", "chat"])
    marks = graph.get_state(thread("chat")).metadata
    assert (marks["chamvi_run_id"], marks["chamvi_call"]) == (done.id, 4)
    rig.store.retention.delete_run(done.id)
    assert threads(rig) == ["chat"]


@only_async
def test_parallel_calls_keep_their_threads_across_pauses(rig):
    graph = line(a=lambda state: {"log": [interrupt(state["log"][0])]}).compile(ChamviSaver(rig.real_store))

    @rig.agent()
    async def agent(job, _):
        return await rig.gather(*(run_graph(job, graph, {"log": [name]}) for name in "AB"))

    done = rig.once()
    for _ in range(2):
        done = rig.answer(done, done.waiting.title.lower())
    assert done.output == [{"log": ["A", "a"]}, {"log": ["B", "b"]}]


def test_a_failure_that_the_agent_has_handled_is_final(rig):
    graph = line(a=lambda _: {"log": [rig.flaky("a")]}).compile(ChamviSaver(rig.real_store))

    @rig.agent()
    async def agent(job, _):
        try:
            return await run(rig, job, graph)
        except StepError:
            return await job.ask("By hand?")

    assert (rig.answer(rig.once()).output, rig.calls) == ("yes", ["a"])


def test_a_run_cannot_finish_on_a_thread_that_has_gone_on_without_it(rig):
    serve(rig, line(a=lambda state: {"log": [rig.flaky("a")]}), thread_id="chat")
    first = rig.once(payload={"log": [1]})
    assert rig.once(payload={"log": [2]}).output == {"log": [1, 2, "a"]}
    assert "has gone on without this run" in rig.later(first).error.message


def test_an_edit_during_a_pause_is_kept(rig):
    graph = serve(rig, line(a=asks("?"), b=says("b")), thread_id="chat")
    run = rig.once()
    graph.update_state(thread("chat"), {"log": ["by hand"]}, as_node="a")
    assert rig.answer(run).output == {"log": ["by hand", "b"]}


def test_a_command_as_input_is_applied_once(rig):
    builder = line(a=lambda _: {"log": [interrupt("?"), rig.flaky("a")]})
    graph = serve(rig, builder, Command(resume="yes", update={"log": ["new"]}), thread_id="chat")
    rig.wait((graph.ainvoke if rig.is_async else graph.invoke)(EMPTY, thread("chat")))
    assert rig.later(rig.once()).output == {"log": ["new", "yes", "a"]}


def test_the_functional_api_runs_each_task_once(rig):
    pay = task(lambda: rig.did("paid"), name="pay")

    @entrypoint(checkpointer=ChamviSaver(rig.real_store))
    def flow(given):
        return [given, pay().result(), interrupt("?")]

    @rig.agent()
    async def agent(job, _):
        return await run(rig, job, flow, "in")

    done = rig.answer(rig.once())
    assert (done.output, rig.calls) == (["in", "paid", "yes"], ["paid"])
    assert names(rig, done) == ["flow/pay", "?", "flow", "graph"]


def test_config_and_context_reach_the_nodes(rig):
    @dataclass
    class Context:
        user: str

    builder = line(
        a=lambda _, config, runtime: {"log": [config["configurable"]["model"], runtime.context.user]}
    )
    serve(rig, builder, config=thread("chat", model="small"), context=Context("ada"))
    assert (rig.once().output, threads(rig)) == ({"log": ["small", "ada"]}, ["chat"])


def test_a_job_call_in_a_node_fails_the_run_even_if_it_is_caught(rig):
    def node(state):
        with pytest.raises(Exception, match="job calls"):
            current_job().step("pay", rig.did, "pay")

    serve(rig, line(a=node, b=did(rig, "b")))
    run = rig.once()
    assert (run.status, rig.calls) == ("failed", [])
    assert "interrupt() to ask, and @task" in run.error.message


def test_what_cannot_be_made_durable_fails_the_run_at_once(rig):
    builder, saver = line(a=says("a"), b=says("b")), ChamviSaver(rig.real_store)
    elsewhere = ChamviSaver(aio.create_memory_store() if rig.is_async else create_memory_store())
    for graph, message in [
        (builder.compile(InMemorySaver()), "compiled with ChamviSaver"),
        (line(sub=builder.compile(checkpointer=False)).compile(saver), "without checkpointer=False"),
        (builder.compile(elsewhere), "database and schema that hold the run"),
        (builder.compile(saver, interrupt_before=["b"]), "interrupt_before"),
        (line(sub=builder.compile(interrupt_after=["a"])).compile(saver), "interrupt_before"),
        (
            line(a=says("a")).add_edge("a", "a").compile(saver).with_config(recursion_limit=3),
            "recursion_limit",
        ),
    ]:

        @rig.agent()
        async def agent(job, _, graph=graph):
            return await run(rig, job, graph)

        failed = rig.once()
        assert (failed.status, message in failed.error.message) == ("failed", True), failed.error


@pytest.mark.parametrize("how", ["run_graph", "invoke"])
def test_a_replaced_worker_writes_nothing(rig, how):
    refusals, taken = [], threading.Event()

    def claim():
        rig.clock.advance(2 * LEASE)
        return rig.store.queue.claim_next("rival", HOUR)

    def take_over(state):
        eventually(claim)  # a claim passes over the run while an earlier write is behind its fence
        rig.calls.append(rig.store.streams.find("langgraph/chat"))
        taken.set()
        return {"log": ["late"]}

    builder = fan(a=take_over, beside=lambda _: {"log": [taken.wait(20)]})
    graph = builder.add_node("b", did(rig, "b")).add_edge("a", "b").compile(ChamviSaver(rig.real_store))

    @rig.agent()
    async def agent(job, _):
        if how == "run_graph":
            return await run(rig, job, graph, thread_id="chat")
        try:
            await rig.result(
                (graph.ainvoke if rig.is_async else graph.invoke)(EMPTY, thread("chat"), durability="sync")
            )
        except InvalidRunStateError as error:
            refusals.append(error)

    assert rig.once().claim.owner.startswith("rival")
    assert rig.calls == [rig.store.streams.find("langgraph/chat")]
    assert len(refusals) == (how == "invoke")


def test_an_outage_or_a_lost_reply_repeats_the_write_and_not_the_node(rig, monkeypatch):
    graph = serve(rig, line(a=did(rig, "a"), b=did(rig, "b")), {"log": ["in"]})
    streams, count = graph.checkpointer._store.streams, iter(range(999))

    def write(*args, real=streams.write, **options):
        number = next(count) % 3
        result = real(*args, **options) if number else None
        if number < 2:
            raise outage()
        return result

    monkeypatch.setattr(streams, "write", write)
    run = rig.once()
    assert (run.output, rig.calls, names(rig, run)) == (
        {"log": ["in", "a", "b"]},
        ["a", "b"],
        ["a", "b", "graph"],
    )
    assert len(list(graph.get_state_history(thread(run.id)))) == 4


def test_a_drain_stops_the_graph_after_the_node_in_hand(rig):
    stopped = threading.Event()
    serve(rig, line(a=lambda _: {"log": [rig.did("a"), stopped.wait(20)]}, b=did(rig, "b")))
    id = rig.submit()
    with rig.working() as worker:
        eventually(lambda: rig.calls)
        worker.stop()
        eventually(lambda: all(attempt.is_draining for attempt in worker._shift._hand))
        stopped.set()
    assert (rig.run(id).status, rig.run(id).attempts, rig.calls) == ("interrupted", 0, ["a"])
    rig.work()
    assert (rig.run(id).output, rig.calls) == ({"log": ["a", True, "b"]}, ["a", "b"])


@only_async
@pytest.mark.parametrize("new_rig", ["memory"], indirect=True)
def test_step_timeout_is_for_each_node(rig):
    async def slow(state):
        await rig.nap(0.15 if len(state["log"]) < 8 else 60)
        return {"log": ["slow"]}

    serve(rig, line(a=slow).add_edge("a", "a"))
    run = rig.once(step_timeout=SECOND)
    assert run.error.code == "step_timeout"
    assert sum(step.error is None for step in rig.steps(run.id)) == 8
