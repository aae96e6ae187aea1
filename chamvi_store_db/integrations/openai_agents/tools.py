"""Function tools as steps."""

import copy
import typing
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, Final

import agents
from agents import FunctionTool, ItemHelpers, RunConfig, Tool, agent_tool_state
from agents import tool as sdk
from agents.tool_context import ToolContext
from agents.usage import deserialize_usage, serialize_usage
from agents.util._approvals import evaluate_needs_approval_setting
from pydantic import TypeAdapter
from pydantic_core import to_jsonable_python

from chamvi_store_db.asyncio.worker import Job
from chamvi_store_db.errors import FatalError, quoted
from chamvi_store_db.integrations.trail import Trail
from chamvi_store_db.records.runs import Usage

_HOSTED: Final = (
    agents.CodeInterpreterTool,
    agents.FileSearchTool,
    agents.HostedMCPTool,
    agents.ImageGenerationTool,
    agents.ProgrammaticToolCallingTool,
    agents.ToolSearchTool,
    agents.WebSearchTool,
)
"""The provider runs these, within the model's step."""


def report_usage(job: Job, usage: agents.Usage) -> None:
    job.add_usage(Usage(usage.input_tokens or 0, usage.output_tokens or 0))


def require_journaled(tools: Iterable[Tool]) -> None:
    for tool in tools:
        is_hosted = isinstance(tool, _HOSTED) or (isinstance(tool, agents.ShellTool) and not tool.executor)
        if not (is_hosted or isinstance(getattr(tool, "on_invoke_tool", None), _Invoker)):
            raise FatalError(
                f"run_agent cannot make the {type(tool).__name__} {quoted(tool.name)} durable: it takes"
                " hosted tools, and function tools that are in the agent's `tools` when the run starts"
            )


def journaled_tool(tool: FunctionTool, trail: Trail, config: RunConfig) -> FunctionTool:
    """A copy whose calls are steps. `config` is the caller's own, for an agent that the tool runs."""
    invoker, journaled = _Invoker(tool, trail, config), copy.copy(tool)
    journaled.on_invoke_tool = invoker
    journaled.timeout_seconds = None  # it applies inside the step, so that a replay has the same outcome
    if callable(tool.needs_approval):
        journaled.needs_approval = invoker.needs_approval
    return journaled


class _Invoker(sdk._FailureHandlingFunctionToolInvoker):
    """The SDK checks the arguments before it trusts an approval policy, but only for this base class."""

    def __init__(self, tool: FunctionTool, trail: Trail, config: RunConfig) -> None:
        self._tool, self._trail, self._config = tool, trail, config

    def __agents_bind_function_tool__(self, function_tool: FunctionTool) -> "_Invoker":
        return self

    def _get_wrapped_callable(self) -> object:
        return getattr(self._tool, "__wrapped__", None)

    def prepare_arguments(self, input: str, tool_name: str) -> Any:
        prepare = getattr(self._tool.on_invoke_tool, "prepare_arguments", None)
        return prepare and prepare(input, tool_name)

    async def needs_approval(self, context: Any, arguments: dict[str, Any], call_id: str) -> bool:
        """A step too: a policy that changed its mind in a replay would run a tool that was refused."""
        name, policy = self._tool.qualified_name, self._tool.needs_approval
        return bool(
            await self._trail.step(
                f"{name}: needs approval",
                self._trail.key("policy", name, call_id),
                lambda: evaluate_needs_approval_setting(policy, context, arguments, call_id),
            )
        )

    async def __call__(self, ctx: ToolContext[Any], input: str) -> Any:
        name = self._tool.qualified_name
        key = self._trail.key("tool", name, ctx.tool_call_id)
        stored = await self._trail.step(name, key, lambda: self._perform(ctx, input))
        if "usage" in stored:
            ctx.usage.add(deserialize_usage(stored["usage"]))
        setattr(ctx, sdk._DEFAULT_FAILURE_HANDLED_ATTR, "is_error" in stored)
        return self._typed(stored["typed"]) if "typed" in stored else stored["result"]

    async def _perform(self, context: ToolContext[Any], input: str) -> dict[str, Any]:
        context, usage = copy.copy(context), agents.Usage()
        context.usage, context.run_config = usage, self._config
        try:
            outcome = await sdk._invoke_function_tool_with_metadata(
                function_tool=self._tool, context=context, arguments=input
            )
        finally:
            if usage.requests:
                report_usage(self._trail.job, usage)
        self._refuse_inner_approval(context)
        stored = self._stored(outcome.output, context)
        if usage.requests:
            stored["usage"] = serialize_usage(usage)
        if outcome.is_sdk_generated_error:
            stored["is_error"] = True
        return stored

    def _refuse_inner_approval(self, context: ToolContext[Any]) -> None:
        scope = agent_tool_state.get_agent_tool_state_scope(context)
        inner = context.tool_call and agent_tool_state.consume_agent_tool_run_result(
            context.tool_call, scope_id=scope
        )
        if inner and inner.interruptions:
            raise FatalError(
                f"the agent behind the tool {quoted(self._tool.name)} needs an approval, but it is one step:"
                " hand off to that agent, or put needs_approval on as_tool()"
            )

    def _stored(self, output: Any, context: ToolContext[Any]) -> dict[str, Any]:
        """A form that reads to the model exactly as the output does, which for most objects is `str`."""
        if isinstance(output, str):
            return {"result": output}
        is_sent_as_json = (
            self._tool.output_json_schema is not None
            or sdk._is_programmatic_tool_call(context.tool_call)
            or ItemHelpers._convert_tool_output_as_structured(output) is not None
        )
        with suppress(Exception):  # it has no JSON form, or the function does not say what it returns
            plain = to_jsonable_python(output)
            if str(plain) == str(output):
                return {"result": plain}
            with suppress(Exception):
                if str(self._typed(plain)) == str(output):
                    return {"typed": plain}
            if is_sent_as_json:
                return {"result": plain}
        return {"result": str(output)}

    def _typed(self, plain: Any) -> Any:
        """The value as the type that the tool's function, or its agent, is declared to give."""
        agent = self._tool._agent_instance
        kind = agent.output_type if agent else typing.get_type_hints(self._tool.__wrapped__)["return"]
        return TypeAdapter(kind).validate_python(plain)
