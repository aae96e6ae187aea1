"""`ChamviDurability`."""

import asyncio
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, Final

from pydantic_ai import AgentRunResult, DeferredToolRequests, DeferredToolResults, RunContext, UserError
from pydantic_ai.capabilities import WrapRunHandler
from pydantic_ai.durable_exec import (
    JSON_CODEC,
    BaseDurabilityCapability,
    DurabilityEngineSpec,
    conversation_id_from_run_id,
)
from pydantic_ai.tools import AgentDepsT
from pydantic_ai.toolsets import AbstractToolset

from chamvi_store_db.errors import FatalError, JobStopped
from chamvi_store_db.integrations.pydantic_ai.backend import StepBackend, begin, trail_of
from chamvi_store_db.integrations.trail import make_fatal
from chamvi_store_db.worker import current_job

_WORTH_A_PAUSE: Final = timedelta(minutes=1)
"""A pause frees the worker, and costs a replay."""


@contextmanager
def _refusals_are_fatal() -> Iterator[None]:
    """A `UserError` would only come again on the next attempt."""
    try:
        yield
    except UserError as error:
        if current_job() is not None:
            make_fatal(error)
        raise


class ChamviDurability(BaseDurabilityCapability[AgentDepsT]):
    """In an async worker's job, makes each model and tool call a step, and each approval a pause."""

    engine_spec = DurabilityEngineSpec(
        engine_name="Chamvi",
        durable_unit_noun="step",
        durable_container_noun="job",
        codec=JSON_CODEC,
        serialization_failure=lambda error: FatalError(f"the result has no JSON form: {error}"),
        toolset_lifecycles={
            "function": "enter-always",
            "mcp": "enter-in-durable-unit",
            "dynamic": "enter-never",
        },
        unsupported_runtime_toolset_kinds=frozenset({"function", "mcp", "dynamic"}),
        control_flow_error_types=(JobStopped,),
        _suspends_by_ending_run=True,
    )

    @property
    def in_durable_context(self) -> bool:
        return current_job() is not None

    def get_durable_operation_backend(self) -> StepBackend:
        return StepBackend(self.name, self.default_model_id)

    async def _get_default_run_id_for_inputs(self, get_inputs: Callable[[], Any]) -> str | None:
        """The one hook that is awaited in the caller's own task, where the worker can tell branches apart."""
        if not self.in_durable_context:
            return None
        inputs = get_inputs()
        return await begin(self.name, inputs["prompt"], inputs["deps"])

    def get_default_conversation_id(self, run_id: str) -> str | None:
        return conversation_id_from_run_id(run_id) if self.in_durable_context else None

    def get_wrapper_toolset(self, toolset: AbstractToolset[AgentDepsT]) -> AbstractToolset[AgentDepsT] | None:
        with _refusals_are_fatal():
            return super().get_wrapper_toolset(toolset)

    async def wrap_run(self, ctx: RunContext[AgentDepsT], *, handler: WrapRunHandler) -> AgentRunResult[Any]:
        with _refusals_are_fatal():
            return await super().wrap_run(ctx, handler=handler)

    async def durable_sleep(self, seconds: float) -> None:
        job, duration = current_job(), timedelta(seconds=seconds)
        if duration >= _WORTH_A_PAUSE:
            await job.sleep(duration)
        else:
            await job.step(f"{self.name} waits", lambda: asyncio.sleep(seconds), kind="wait")

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[AgentDepsT], *, requests: DeferredToolRequests
    ) -> DeferredToolResults | None:
        if not (self.in_durable_context and requests.approvals):
            return None
        trail, approvals = await trail_of(self.name, ctx), {}
        for call in requests.approvals:
            arguments = requests.validated_args.get(call.tool_call_id) or call.args_as_dict()
            body = json.dumps(arguments, ensure_ascii=False)
            approvals[call.tool_call_id] = await trail.approves(call.tool_name, call.tool_call_id, body)
        return requests.build_results(approvals=approvals)
