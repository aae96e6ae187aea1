import asyncio
import json
import time
from datetime import date

import httpx
import pytest
from agents import (
    Agent,
    GuardrailFunctionOutput,
    InputGuardrailTripwireTriggered,
    LocalShellTool,
    ModelProvider,
    ModelRetrySettings,
    ModelSettings,
    OpenAIProvider,
    RunConfig,
    RunHooks,
    Runner,
    SQLiteSession,
    ToolOutputText,
    WebSearchTool,
    function_tool,
    handoff,
    input_guardrail,
)
from agents.testing import assistant_message
from openai import AsyncOpenAI
from pydantic import BaseModel

import chamvi_store_db as db
from chamvi_store_db import Usage, current_job
from chamvi_store_db.integrations.openai_agents import ChamviSession, run_agent
from tests.integrations.kills import called, killed_everywhere
from tests.integrations.openai_fakes import FakeModel, call
from tests.worker.rig import DAY, HOUR


def tool(function, name, **options):
    return function_tool(function, name_override=name, **options)


def refunder(note, model="support (fake)"):
    async def order(number: int):
        note("order")
        await asyncio.sleep(0.005)  # so that it ends after the call that follows it
        return {"number": number, "total": 42}

    def customer():
        note("customer")
        return "Ada"

    def refund(amount: int):
        note("refund")
        return f"refunded {amount}"

    turns = [call("order", number=7), call("customer")], [call("refund", amount=42)]
    tools = [tool(order, "order"), tool(customer, "customer"), tool(refund, "refund", needs_approval=True)]
    return Agent("support", model=FakeModel(*turns, step=model), tools=tools)


async def unaided(agent, session, input="Refund me"):
    """What the SDK does with no worker, when each answer is yes."""
    result = await Runner.run(agent, input, session=session)
    while result.interruptions:
        state = result.to_state()
        for item in result.interruptions:
            state.approve(item)
        result = await Runner.run(agent, state, session=session)
    return {"items": result.to_input_list(), "session": await session.get_items()}


async def support(job, store):
    session = ChamviSession(job.run.id, store)
    result = await run_agent(job, refunder(called), "Refund me", session=session)
    return {"items": result.to_input_list(), "session": await session.get_items()}


def start(rig, agent, input="Go", *, then_ask=False, **options):
    """Starts a run. `then_ask` has it pause at its end, so that an answer replays the whole of it."""
    rig.results = []

    @rig.agent("agent")
    async def work(job, payload):
        rig.results.append(await run_agent(job, agent, input, **options))
        if then_ask:
            await job.ask("Again?")
        return rig.results[-1].final_output

    return rig.once()


def test_a_worker_that_is_killed_anywhere_repeats_nothing_stored(database_url):
    whole = asyncio.run(unaided(refunder(str), ChamviSession("chat", db.asyncio.create_memory_store())))
    expected = {"support (fake)": 3, "order": 1, "customer": 1, "refund": 1}
    for each in killed_everywhere(database_url, support, expected):
        assert each.run.output == whole
        assert each.run.usage == Usage(30, 6)


@pytest.mark.parametrize("answer", ["yes", "no", None])
def test_an_approval_pauses_the_run_and_a_timeout_is_a_no(rig, answer):
    run = start(rig, refunder(rig.did, None))
    waiting = run.waiting
    assert (waiting.tool_name, waiting.tool_call_id) == ("refund", "call-refund")
    assert json.loads(waiting.body) == {"amount": 42}
    assert [option.id for option in waiting.options] == ["yes", "no"]
    run = rig.answer(run, answer) if answer else rig.later(run, 8 * DAY)
    assert run.status == "completed"
    assert ("refunded 42" in run.output) == (answer == "yes")
    assert sorted(rig.calls) == ["customer", "order", *["refund"] * (answer == "yes")]
    assert [step.usage for step in rig.steps(run.id) if step.kind == "llm"] == [Usage(10, 2)] * 3


def test_parallel_approvals_with_long_ids_each_get_their_own_answer(rig):
    def pay(to: str):
        return rig.did(to)

    model = FakeModel([call("pay", "x" * 5000 + to, to=to) for to in "ab"])
    run = start(rig, Agent("a", model=model, tools=[tool(pay, "pay", needs_approval=True)]))
    run = rig.answer(run, "no")
    assert json.loads(run.waiting.body) == {"to": "b"}
    assert rig.answer(run, "yes").status == "completed"
    assert rig.calls == ["b"]


def test_an_approval_policy_is_asked_once_and_only_about_whole_arguments(rig):
    async def policy(context, arguments, call_id):
        return rig.calls.count(rig.did("policy")) == 1

    def pay(amount: int = 1000):
        return rig.did(amount)

    model = FakeModel([call("pay", "1", amount=5)], [call("pay", "2")])
    tools = [tool(pay, "pay", needs_approval=policy, strict_mode=False)]
    run = rig.answer(start(rig, Agent("a", model=model, tools=tools)), "no")
    assert run.waiting.tool_call_id == "2"
    assert rig.answer(run, "no").status == "completed"
    assert rig.calls == ["policy"]


def test_a_replay_reads_the_first_history_and_adds_each_item_once(rig):
    session, agent = ChamviSession("chat", rig.real_store), refunder(rig.did, None)
    earlier, later = ({"role": "user", "content": text} for text in ("earlier", "later"))
    rig.wait(session.add_items([later, earlier]))
    run = start(rig, agent, session=session, run_config={"session_settings": {"limit": 1}}, then_ask=True)
    assert rig.wait(session.get_items())[2] == {"role": "user", "content": "Go"}
    rig.wait(session.add_items([later]))
    run = rig.answer(run)
    assert [item["content"] for item in agent.model.inputs[-1] if "role" in item] == ["earlier", "Go"]
    assert len(rig.wait(session.get_items())) == 3 + 8
    rig.wait(session.clear_session())
    assert rig.answer(run).status == "completed"
    assert rig.wait(session.get_items()) == []


def test_a_failed_model_call_is_tried_again_and_the_session_is_exact(rig):
    session, agent = ChamviSession("chat", rig.real_store), refunder(rig.did, None)
    agent.model.failures = [None, ConnectionError("down"), None, ConnectionError("down")]
    run = start(rig, agent, "Refund me", session=session)
    assert run.error.code == "ConnectionError"
    assert rig.later(rig.answer(rig.later(run))).status == "completed"
    assert sorted(rig.calls) == ["customer", "order", "refund"]
    whole = rig.wait(unaided(refunder(str), ChamviSession("other", rig.real_store)))
    assert rig.wait(session.get_items()) == whole["session"]


def test_a_guardrail_fails_the_run_at_once_and_a_retry_adds_the_input_once(rig):
    @input_guardrail
    def moody(context, agent, input):
        return GuardrailFunctionOutput(None, rig.calls.count(rig.did("guard")) == 1)

    session = ChamviSession("chat", rig.real_store)
    run = start(rig, Agent("a", model=FakeModel(), input_guardrails=[moody]), session=session)
    assert run.error.code == InputGuardrailTripwireTriggered.__name__
    assert run.status == "failed"
    assert rig.retry(run).output == "re: Go"
    assert [item["role"] for item in rig.wait(session.get_items())] == ["user", "assistant"]


def test_a_stored_response_does_not_let_a_tool_outrun_a_guardrail(rig):
    @input_guardrail
    async def slow(context, agent, input):
        await asyncio.sleep(0.05)
        return GuardrailFunctionOutput(None, True)

    class Slower(FakeModel):
        async def get_response(self, *args, **options):
            await rig.until(lambda: rig.calls)
            return await super().get_response(*args, **options)

    model = Slower([call("pay")])
    guarded = Agent("a", model=model, tools=[tool(lambda: rig.did("paid"), "pay")], input_guardrails=[slow])

    @rig.agent()
    async def agent(job, payload):
        try:
            await run_agent(job, guarded, "Go")
        except InputGuardrailTripwireTriggered:
            rig.did("tripped")
        await job.ask("Again?")

    run = rig.answer(rig.once())
    assert [step.kind for step in rig.steps(run.id)].count("llm") == 1
    assert (run.status, rig.calls) == ("completed", ["tripped"] * 2)


def test_a_replay_follows_the_sdks_own_retry(rig):
    agent = refunder(rig.did, None)
    agent.model.failures = [ConnectionError("down")]
    retry = ModelRetrySettings(
        max_retries=1,
        backoff={"initial_delay": 0},
        policy=lambda context: isinstance(context.error, ConnectionError),
    )
    agent.model_settings = ModelSettings(retry=retry)
    assert rig.answer(start(rig, agent)).status == "completed"
    assert len(agent.model.inputs) == 4


@pytest.mark.parametrize("is_handled", [True, False])
def test_a_tool_that_raises_is_an_answer_or_is_tried_again_without_its_sibling(rig, is_handled):
    async def good():
        await asyncio.sleep(0.05)
        return rig.did("good")

    def thread():
        time.sleep(0.05)
        return rig.did("thread")

    options = {} if is_handled else {"failure_error_function": None}
    tools = [tool(good, "good"), tool(thread, "thread"), tool(lambda: rig.flaky("flaky"), "flaky", **options)]
    run = start(
        rig, Agent("a", model=FakeModel([call(each.name) for each in tools]), tools=tools), then_ask=True
    )
    assert is_handled or "no luck" in run.error.message
    run = rig.answer(rig.later(run))
    assert ("error" in run.output) == is_handled
    assert sorted(rig.calls) == ["flaky"] * (1 if is_handled else 2) + ["good", "thread"]


class Order(BaseModel):
    total: int
    day: date


def test_results_read_to_the_model_as_they_do_without_a_worker(rig):
    order = Order(total=4, day=date(2026, 1, 2))

    def typed() -> Order:
        return order

    async def slow():
        await asyncio.sleep(5)

    def giving(name, value):
        return tool(lambda: value, name)

    plain = {"dict": {"b": 1, "a": [None]}, "none": None, "tuple": (1, 2), "order": order, "type": int}
    plain["text"] = [ToolOutputText(text="hi")]
    tools = [giving(*each) for each in plain.items()]
    tools += [tool(typed, "typed"), tool(slow, "slow", timeout=0.01), tool(typed, "json", output_type=Order)]
    agent = Agent("a", model=FakeModel([call(each.name) for each in tools]), tools=[*tools, WebSearchTool()])
    rig.answer(start(rig, agent, then_ask=True))
    expected = rig.wait(Runner.run(agent, "Go")).to_input_list()
    assert [result.to_input_list() for result in rig.results] == [expected] * 2
    assert rig.results[1].new_items[-4].output == order


def test_the_sdks_own_model_sends_the_same_requests_as_without_a_worker(rig):
    thought = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "x", "unknown": 1}
    turns = [[thought, call("pay").model_dump(exclude_unset=True)], [assistant_message("Paid").model_dump()]]

    def answer(request):
        body = rig.did(json.loads(request.content))
        return httpx.Response(200, json={"id": "resp_1", "output": turns[len(body["input"]) > 1]})

    mock = httpx.AsyncClient(transport=httpx.MockTransport(answer))
    provider = OpenAIProvider(openai_client=AsyncOpenAI(api_key="none", http_client=mock))
    options = {"run_config": RunConfig(model_provider=provider, group_id="chat")}
    agent = Agent("a", tools=[tool(lambda: "paid", "pay")])
    assert rig.answer(start(rig, agent, then_ask=True, **options)).output == "Paid"
    assert rig.results[1].last_response_id == "resp_1"
    rig.wait(Runner.run(agent, "Go", **options))
    assert rig.calls[:2] == rig.calls[2:]


def test_hand_offs_are_steps_and_the_result_has_the_callers_agents(rig):
    class Provider(ModelProvider):
        def get_model(self, name):
            return FakeModel([call("transfer_to_support")])

    second = refunder(rig.did, None)
    first = Agent("triage", model="named", handoffs=[handoff(second, on_handoff=lambda _: rig.did("handed"))])
    second.handoffs = [first]
    tools = list(second.tools)
    run = rig.answer(start(rig, first, run_config=RunConfig(model_provider=Provider())))
    assert sorted(rig.calls) == ["customer", "handed", "order", "refund"]
    names = [step.name for step in rig.steps(run.id)]
    assert names[:4] == ["triage starts", "triage (fake)", "transfer_to_support", "support (fake)"]
    assert rig.results[0].last_agent is second
    assert rig.results[0].new_items[0].agent is first
    assert second.tools == tools


def test_an_agent_as_a_tool_is_one_step_with_its_usage(rig):
    inner = Agent("inner", model=FakeModel())
    outer = Agent("a", model=FakeModel([call("ask", input="hi")]), tools=[inner.as_tool("ask", None)])
    run = rig.answer(start(rig, outer, then_ask=True))
    assert (run.output, run.usage, len(inner.model.inputs)) == ("re: hi", Usage(30, 6), 1)
    assert [step.name for step in rig.steps(run.id)][1:4] == ["a (fake)", "ask", "a (fake)"]
    assert [result.context_wrapper.usage.input_tokens for result in rig.results] == [30, 30]


def test_a_tool_can_make_job_calls(rig):
    async def colour():
        return await current_job().ask("Which colour?")

    tools = [tool(colour, "colour"), tool(lambda: rig.did("other"), "other")]
    run = start(rig, Agent("a", model=FakeModel([call("colour"), call("other")]), tools=tools))
    assert rig.answer(run, "red").output == "red | other"
    assert rig.calls == ["other"]


def test_parallel_runs_of_one_agent_keep_their_own_results(rig):
    shared = Agent("a", model=FakeModel())

    @rig.agent()
    async def agent(job, payload):
        results = await asyncio.gather(*(run_agent(job, shared, text) for text in "abc"))
        await job.ask("Again?")
        return [result.final_output for result in results]

    assert rig.answer(rig.once()).output == ["re: a", "re: b", "re: c"]
    assert len(shared.model.inputs) == 3


def test_a_replaced_worker_adds_nothing_to_the_session(rig):
    class Replaced(RunHooks):
        async def on_agent_end(self, context, agent, output):
            rig.clock.advance(HOUR)
            await rig.real_store.queue.claim_next("another", HOUR)

    session = ChamviSession("chat", rig.real_store)
    run = start(rig, Agent("a", model=FakeModel()), session=session, hooks=Replaced())
    assert (run.status, rig.wait(session.get_items())) == ("running", [])


def test_what_cannot_be_durable_fails_the_run_with_a_message(rig):
    def refusal(agent, **options):
        run = start(rig, agent, **options)
        assert run.status == "failed"
        return run.error.message

    class Adding(RunHooks):
        async def on_agent_start(self, context, agent):
            agent.tools.append(tool(lambda: None, "late"))

    plain, session = Agent("a", model=FakeModel()), SQLiteSession("chat")
    assert "MCP servers of 'a'" in refusal(plain.clone(handoffs=[plain.clone(mcp_servers=[object()])]))
    assert "LocalShellTool" in refusal(plain.clone(tools=[LocalShellTool(str)]))
    assert "'late'" in refusal(plain, hooks=Adding())
    assert "use a ChamviSession" in refusal(plain, session=session)
    assert "no RunState" in refusal(plain, input=rig.wait(Runner.run(plain, "Go")).to_state())
    inner = refunder(rig.did, None).as_tool("ask", None)
    assert "needs an approval" in refusal(Agent("a", model=FakeModel([call("ask", input="")]), tools=[inner]))
    assert "refund" not in rig.calls
    session.close()
