"""`run_agent`, which runs journaled copies of the caller's agents."""

import copy
import dataclasses
import weakref
from contextlib import AsyncExitStack
from functools import partial
from typing import Any, Final

from agents import (
    Agent,
    FunctionTool,
    Handoff,
    InputGuardrail,
    Model,
    RunConfig,
    Runner,
    RunResult,
    RunState,
    SessionSettings,
    TResponseInputItem,
    exceptions,
    handoff,
)

from chamvi_store_db.asyncio.worker import Job
from chamvi_store_db.errors import FatalError, quoted
from chamvi_store_db.integrations.openai_agents.models import JournaledModel, JournaledProvider, Requests
from chamvi_store_db.integrations.openai_agents.session import ChamviSession, SessionDraft
from chamvi_store_db.integrations.openai_agents.tools import journaled_tool, require_journaled
from chamvi_store_db.integrations.trail import Trail, make_fatal

_TRIPWIRES: Final = (
    exceptions.InputGuardrailTripwireTriggered,
    exceptions.OutputGuardrailTripwireTriggered,
    exceptions.ToolInputGuardrailTripwireTriggered,
    exceptions.ToolOutputGuardrailTripwireTriggered,
)
"""Each further attempt would be another chance to get past the guardrail."""


async def run_agent(
    job: Job,
    agent: Agent[Any],
    input: str | list[TResponseInputItem],
    *,
    session: ChamviSession | None = None,
    run_config: RunConfig | dict[str, Any] | None = None,
    **options: Any,
) -> RunResult:
    """`Runner.run`, with each model call, tool call and hand-off as a step. An approval pauses the run."""
    config = run_config if isinstance(run_config, RunConfig) else RunConfig(**run_config or {})
    _refuse_what_cannot_be_replayed(input, session, config)
    read = None
    if session is not None:
        limit = (session.session_settings or SessionSettings()).resolve(config.session_settings).limit
        read = partial(session.get_items, limit)
    inputs = input, options.get("context"), session and session.session_id
    trail, history = await Trail.begin(job, agent.name, *inputs, read=read)
    draft = None if session is None else SessionDraft(session, trail, history)
    cast = _Cast(trail, config, agent.name)
    await cast.requests.load()
    run = partial(Runner.run, cast.copy_of(agent), session=draft, run_config=cast.journaled_config())

    async def leg(start: Any) -> RunResult:
        """Runs up to the end or an approval. After a failed step, the next try has the items to store."""
        try:
            result = await run(start, **options)
        except Exception as error:
            if isinstance(error, _TRIPWIRES):
                make_fatal(error)
            if draft is not None and not trail.is_failing:
                await draft.save()
            raise
        if draft is not None:
            await draft.save()
        return result

    async with AsyncExitStack() as stack:
        if not isinstance(run_config, RunConfig) and "model_provider" not in (run_config or {}):
            stack.push_async_callback(config.model_provider.aclose)
        result = await leg(input)
        while result.interruptions:
            result = await leg(await _answered(result, trail))
    if result.checkpoint_reason is not None:
        raise FatalError("the model paused at a checkpoint, which run_agent cannot resume")
    cast.restore(result)
    return result


def _refuse_what_cannot_be_replayed(input: object, session: object, config: RunConfig) -> None:
    if isinstance(input, RunState):
        raise FatalError("run_agent takes text or a list of items, and no RunState: it resumes by itself")
    if session is not None and not isinstance(session, ChamviSession):
        raise FatalError(f"a replay would add to a {type(session).__name__} twice: use a ChamviSession")
    for name in ("sandbox", "input_queue"):
        if getattr(config, name) is not None:
            raise FatalError(f"run_agent cannot make RunConfig.{name} durable")


async def _answered(result: RunResult, trail: Trail) -> RunState[Any]:
    state = result.to_state()
    for item in result.interruptions:
        is_approved = await trail.approves(item.name or "tool", item.call_id or "", item.arguments or "")
        (state.approve if is_approved else state.reject)(item)
    return state


class _Cast:
    """The copies of the agents in one run. Other runs share the caller's own, which stay as they are."""

    def __init__(self, trail: Trail, config: RunConfig, first: str) -> None:
        self.requests = Requests(trail, first)
        self._trail, self._config = trail, config
        self._copies: dict[int, Agent[Any]] = {}
        self._originals: dict[int, Agent[Any]] = {}

    def journaled_config(self) -> RunConfig:
        provider = JournaledProvider(self._config.model_provider, self.requests)
        return dataclasses.replace(
            self._config,
            model=self._model(self._config.model),
            model_provider=provider,
            input_guardrails=self._guardrails(self._config.input_guardrails or []),
        )

    def copy_of(self, agent: Agent[Any]) -> Agent[Any]:
        agent = self._originals.get(id(agent), agent)
        if id(agent) in self._copies:
            return self._copies[id(agent)]
        if agent.mcp_servers:
            raise FatalError(
                f"run_agent cannot make the MCP servers of {quoted(agent.name)} durable:"
                " call them from function tools, or use HostedMCPTool"
            )
        journaled = self._copies[id(agent)] = copy.copy(agent)
        self._originals[id(journaled)] = agent
        journaled.model = self._model(agent.model)
        journaled.input_guardrails = self._guardrails(agent.input_guardrails)
        journaled.tools = [
            journaled_tool(tool, self._trail, self._config) if isinstance(tool, FunctionTool) else tool
            for tool in agent.tools
        ]
        require_journaled(journaled.tools)
        journaled.handoffs = [
            self._handoff(each if isinstance(each, Handoff) else handoff(each)) for each in agent.handoffs
        ]
        return journaled

    def restore(self, result: RunResult) -> None:
        """Puts the caller's agents in the result, since `last_agent` often starts the next run."""
        result._last_agent = self._originals[id(result.last_agent)]
        for item in result.new_items:
            for name in ("agent", "source_agent", "target_agent"):
                if original := self._originals.get(id(getattr(item, name, None))):
                    setattr(item, name, original)

    def _guardrails(self, guardrails: list[InputGuardrail[Any]]) -> list[InputGuardrail[Any]]:
        """In a replay they go first, or the tools of a stored response would always outrun them."""
        if not self._trail.is_replay:
            return guardrails
        return [dataclasses.replace(each, run_in_parallel=False) for each in guardrails]

    def _model(self, model: str | Model | None) -> str | Model | None:
        """A name stays a name, by which the SDK picks default settings. The provider wraps its model."""
        return JournaledModel(model, self.requests) if isinstance(model, Model) else model

    def _handoff(self, original: Handoff[Any, Any]) -> Handoff[Any, Any]:
        """One that is built by hand names no agent, so its function must choose again in a replay."""
        target: Any = original._agent_ref and original._agent_ref()

        async def invoke(context: Any, arguments: str) -> Agent[Any]:
            async def perform() -> str:
                return str((await original.on_invoke_handoff(context, arguments)).name)

            if target is not None:
                await self._trail.step(name, self._trail.key("handoff", name), perform)
            agent = target or await original.on_invoke_handoff(context, arguments)
            self.requests.agent = agent.name
            return self.copy_of(agent)

        name, journaled = original.tool_name, copy.copy(original)
        journaled.on_invoke_handoff = invoke
        if target is not None:
            journaled._agent_ref = weakref.ref(self.copy_of(target))
        return journaled
