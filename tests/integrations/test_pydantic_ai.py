import asyncio
import json
import uuid

import pytest
from pydantic_ai import (
    Agent,
    FunctionToolset,
    ModelHTTPError,
    ModelResponse,
    ModelRetry,
    RequestUsage,
    TextPart,
    Tool,
    ToolCallPart,
)
from pydantic_ai.capabilities import AbstractCapability, ModelFallback
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.test import TestModel

import chamvi_store_db as db
from chamvi_store_db import Usage
from chamvi_store_db.integrations.pydantic_ai import ChamviDurability
from tests.integrations.kills import called, killed_everywhere
from tests.worker.rig import DAY, MINUTE


def call(name, call_id=None, **arguments):
    return ToolCallPart(name, arguments, call_id or f"call-{name}")


def fake(*turns, note=str, name="fake"):
    """Plays the turns, and then repeats the prompt and what the tools gave."""

    async def respond(messages, info):
        note("support (fake)")
        turn = sum(isinstance(message, ModelResponse) for message in messages)
        said = [str(part.content) for message in messages[::2] for part in message.parts]
        parts = turns[turn] if turn < len(turns) else [TextPart(" | ".join(said))]
        return ModelResponse(parts, usage=RequestUsage(input_tokens=10, output_tokens=2))

    return FunctionModel(respond, model_name=name)


def durable(model, *tools, capabilities=(), name="support", **options):
    return Agent(model, name=name, tools=tools, capabilities=[*capabilities, ChamviDurability(**options)])


def refunder(note, **options):
    async def order(number: int):
        note("order")
        await asyncio.sleep(0.005)  # so that it ends after the call that follows it
        return {"number": number, "total": 42}

    def customer():
        note("customer")
        return "Ada"

    def refund(amount: int, currency: str = "EUR"):
        note("refund")
        return f"refunded {amount}"

    model = fake([call("order", number=7), call("customer")], [call("refund", amount=42)], note=note)
    return durable(model, order, customer, Tool(refund, requires_approval=True), **options)


async def support(job, store):
    messages = (await refunder(called).run("Refund me")).all_messages()
    assert len({(message.run_id, message.conversation_id) for message in messages}) == 1
    return [[getattr(part, "content", None) or part.tool_name for part in each.parts] for each in messages]


def start(rig, agent, *, then_ask=False, options=dict):
    """Starts a run. `then_ask` has it pause at its end, so that an answer replays the whole of it."""

    @rig.agent("agent")
    async def work(job, payload):
        result = await agent.run("Go", **options())
        if then_ask:
            await job.ask("Again?")
        return result.output

    return rig.once()


def test_a_worker_that_is_killed_anywhere_repeats_nothing_stored(database_url):
    expected = {"support (fake)": 3, "order": 1, "customer": 1, "refund": 1}
    for each in killed_everywhere(database_url, support, expected):
        assert each.run.output == [
            ["Refund me"],
            ["order", "customer"],
            [{"number": 7, "total": 42}, "Ada"],
            ["refund"],
            ["refunded 42"],
            ["Refund me | {'number': 7, 'total': 42} | Ada | refunded 42"],
        ]
        assert each.run.usage == Usage(30, 6)


def test_outside_a_job_it_does_nothing():
    agent = durable(fake([call("one")]), Tool(lambda: 1, name="one"))
    assert asyncio.run(agent.run("Go", toolsets=[FunctionToolset()])).output == "Go | 1"


@pytest.mark.parametrize("answer", ["yes", "no", None])
def test_an_approval_pauses_the_run_and_a_timeout_is_a_no(rig, answer):
    run = start(rig, refunder(rig.did))
    waiting = run.waiting
    assert (waiting.tool_name, waiting.tool_call_id) == ("refund", "call-refund")
    assert json.loads(waiting.body) == {"amount": 42, "currency": "EUR"}
    assert [option.id for option in waiting.options] == ["yes", "no"]
    run = rig.answer(run, answer) if answer else rig.later(run, 8 * DAY)
    assert run.output.endswith("refunded 42" if answer == "yes" else "denied.")
    assert (rig.calls.count("refund"), rig.calls.count("support (fake)")) == (answer == "yes", 3)
    assert [step.usage for step in rig.steps(run.id) if step.kind == "llm"] == [Usage(10, 2)] * 3


def test_calls_of_one_tool_keep_their_own_answers_and_results_and_an_id_may_repeat(rig):
    async def pay(to: str):
        await asyncio.sleep(0.02 if to == "a" else 0)
        return rig.did(to)

    turns = [call("pay", "x" * 5000 + to, to=to) for to in "abc"], [call("pay", "x" * 5000 + "a", to="d")]
    run = start(rig, durable(fake(*turns), Tool(pay, requires_approval=True)), then_ask=True)
    for answer in ("yes", "no", "yes", "yes", "again"):
        run = rig.answer(run, answer)
    assert run.output == "Go | a | The tool call was denied. | c | d"
    assert sorted(rig.calls) == ["a", "c", "d"]


@pytest.mark.parametrize("has_events", [False, True])
def test_a_tool_that_raises_is_tried_again_without_its_sibling(rig, has_events):
    async def drain(context, events):
        async for _ in events:
            pass

    async def good():
        await asyncio.sleep(0.05)
        return rig.did("good")

    tools = good, Tool(lambda: rig.flaky("flaky"), name="flaky")
    run = start(rig, durable(TestModel(), *tools, event_stream_handler=drain if has_events else None))
    assert run.error.code == "ValueError"
    assert json.loads(rig.later(run).output) == {"good": "good", "flaky": "flaky"}
    assert sorted(rig.calls) == ["flaky", "flaky", "good"]


def test_a_handled_failure_is_its_own_exception_first_and_a_step_error_in_a_replay(rig):
    class Forgiving(AbstractCapability):
        async def on_tool_execute_error(self, ctx, *, error, **details):
            return rig.did(type(error).__name__)

    def picky():
        raise ModelRetry(rig.did("try again"))

    tools = Tool(lambda: rig.flaky("flaky"), name="flaky"), picky
    agent = durable(fake([call("flaky")], [call("picky")]), *tools, capabilities=[Forgiving()])
    assert rig.answer(start(rig, agent, then_ask=True)).status == "completed"
    assert rig.calls == ["flaky", "ValueError", "try again", "StepError"]


def test_a_replay_falls_back_as_the_first_try_did(rig):
    def overloaded(_):
        raise ModelHTTPError(503, rig.did("first"))

    spare = fake(note=rig.did, name="spare")
    agent = durable(fake(note=overloaded), capabilities=[ModelFallback(spare)], models={"spare": spare})
    assert rig.answer(start(rig, agent, then_ask=True)).output == "Go"
    assert rig.calls == ["first", "support (fake)"]


def test_events_are_live_and_not_replayed_and_a_stream_gives_its_text(rig):
    async def note(context, events):
        async for event in events:
            rig.did(event.event_kind)

    talker = durable(
        TestModel(custom_output_text="a b"), Tool(lambda: 1, name="one"), event_stream_handler=note
    )

    @rig.agent()
    async def agent(job, payload):
        await talker.run("Go")
        async with talker.run_stream("Go") as stream:
            texts = [text async for text in stream.stream_text()]
        await job.ask("Again?")
        return texts[-1]

    run = rig.once()
    events = list(rig.calls)
    assert {"part_delta", "function_tool_call", "function_tool_result"} <= set(events)
    run = rig.answer(run)
    assert (run.output, rig.calls) == ("a b", events)
    assert all(step.usage.input_tokens for step in rig.steps(run.id) if step.kind == "llm")


def test_a_tool_can_run_a_durable_agent_that_asks(rig):
    inner = refunder(rig.did)

    async def delegate():
        return (await inner.run("Refund me")).output

    run = rig.answer(start(rig, durable(fake([call("delegate")]), delegate, name="boss"), then_ask=True))
    run = rig.answer(run)
    assert run.output.endswith("refunded 42")
    assert (len(rig.calls), run.usage) == (6, Usage(50, 10))


def test_parallel_runs_of_one_agent_keep_their_own_results(rig):
    shared = durable(fake(note=rig.did))

    @rig.agent()
    async def agent(job, payload):
        results = await asyncio.gather(*(shared.run(text) for text in "abc"))
        await job.ask("Again?")
        return [result.output for result in results]

    assert rig.answer(rig.once()).output == ["a", "b", "c"]
    assert len(rig.calls) == 3


def test_a_prompt_or_a_run_id_that_differs_on_each_attempt_repeats_nothing(rig):
    shared = durable(fake(note=rig.did))

    @rig.agent()
    async def agent(job, payload):
        for run_id in (None, None, str(uuid.uuid4())):
            await shared.run("Go" if run_id else str(uuid.uuid4()), run_id=run_id)
        await job.ask("Again?")

    assert rig.answer(rig.once()).status == "completed"
    assert len(rig.calls) == 3


def test_a_long_wait_for_a_provider_pauses_the_run_and_a_short_one_is_a_step(rig):
    @rig.agent()
    async def agent(job, payload):
        for seconds in (0.001, 600):
            await ChamviDurability(name="support").durable_sleep(seconds)

    run = rig.later(rig.once(), MINUTE)
    assert run.waiting.kind == "sleep"
    assert rig.later(run).status == "completed"
    assert [step.name for step in rig.steps(run.id)] == ["support waits", "sleep"]


def test_what_cannot_be_durable_fails_the_run_with_a_message(rig):
    late = FunctionToolset([Tool(lambda: rig.did("late"), name="late")], id="late")
    run = start(rig, durable(fake([call("late")])), options=lambda: {"toolsets": [late]})
    assert (run.status, rig.calls) == ("failed", [])
    assert "at runtime" in run.error.message
    run = start(rig, durable(fake([call("odd")]), Tool(lambda: object(), name="odd")))
    assert run.status == "failed"
    assert "no JSON form" in run.error.message
    run = start(rig, durable(fake()), options=lambda: {"model": fake(name="other")})
    assert run.status == "failed"
    assert "was not registered" in run.error.message


def test_a_sync_worker_is_refused():
    store = db.create_memory_store()
    worker = db.Worker(store)
    worker.agent("agent")(lambda job, payload: asyncio.run(durable(fake()).run("Go")))
    id = store.queue.submit("agent").run_id
    worker.run_until_idle()
    assert "needs the job of an async worker" in store.runs.find_one(id).error.message
