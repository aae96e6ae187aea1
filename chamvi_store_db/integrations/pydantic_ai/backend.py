"""pydantic-ai's durable operations as steps."""

import asyncio
import dataclasses
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from pydantic_ai import ModelAPIError, ModelHTTPError, RunContext, exceptions
from pydantic_ai.durable_exec import (
    BoundDurableOperation,
    DurableOperation,
    DurableOperationId,
    EventStreamHandlerId,
    JournalCallableOperationBackend,
    ModelCompactMessagesId,
    ModelRequestId,
    RoleBasedOperationConfig,
    ToolsetCallToolId,
)

from chamvi_store_db.errors import StepError, ValidationError
from chamvi_store_db.integrations.trail import Trail
from chamvi_store_db.records.runs import Usage
from chamvi_store_db.worker import current_job


class _Trails:
    """Those of one job, by the step that they are in and the framework's id for the run."""

    def __init__(self) -> None:
        self.by_run: dict[tuple[str, str | None], Trail] = {}
        self.lock = asyncio.Lock()


def _place() -> tuple[_Trails, str]:
    """The job holds them, so that they end with its attempt."""
    job = current_job()
    trails: _Trails = vars(job).setdefault("_pydantic_ai_trails", _Trails())
    with suppress(ValidationError):  # outside a step
        return trails, job.step_key
    return trails, ""


async def begin(agent: str, prompt: object, deps: object) -> str:
    """Starts a run, and gives an id for it that each replay shares."""
    trails, step = _place()
    trail, _ = await Trail.begin(current_job(), agent, prompt, deps)
    trails.by_run[step, trail.id] = trail
    return trail.id


async def trail_of(agent: str, context: RunContext[Any] | None) -> Trail:
    """A run whose id the caller chose begins here, since that id may differ on each attempt.

    This is one of the framework's tasks, so its step has a name apart from those of the caller's task.
    """
    trails, step = _place()
    place = step, context.run_id if context else None
    async with trails.lock:
        if place not in trails.by_run:
            inputs = (context.prompt, context.deps) if context else ()
            trails.by_run[place], _ = await Trail.begin(current_job(), f"{agent}, by run_id,", *inputs)
    return trails.by_run[place]


class _WholeParameters:
    def project(self, params: object) -> tuple[object, ...]:
        return (params,)


class StepBackend(JournalCallableOperationBackend[None]):
    def __init__(self, agent: str, default_model_id: str | None) -> None:
        config = RoleBasedOperationConfig(model=None, event=None, capability=None, tool=None)
        super().__init__(agent_name=agent, default_model_id=default_model_id, config=config)
        self._agent = agent

    def bind(self, operation: DurableOperation[Any, Any, Any]) -> BoundDurableOperation[Any, Any, Any]:
        """Has `execute` given the parameters, and a model's step its usage."""

        async def metered(params: object) -> Any:
            result = await operation.handler(params)
            usage = getattr(result, "response", result).usage
            current_job().add_usage(Usage(usage.input_tokens, usage.output_tokens))
            return result

        handler = metered if _is_model_call(operation.operation_id) else operation.handler
        return super().bind(
            dataclasses.replace(operation, handler=handler, cache_identity=_WholeParameters())
        )

    async def execute(
        self,
        *,
        operation_id: DurableOperationId,
        name: str,
        body: Callable[[], Awaitable[object]],
        cache_key: tuple[Any, ...],
        config: None,
    ) -> object:
        if current_job() is None:
            return await body()
        (params,) = cache_key
        context = getattr(params, "ctx", None) or getattr(params, "run_context", None)
        trail = await trail_of(self._agent, context)
        identity: tuple[object, ...] = (name, context.run_step, context.tool_call_id) if context else (name,)
        match operation_id:
            case ModelRequestId(model_name=model):
                try:
                    return await trail.step(f"{self._agent} ({model})", trail.key(*identity), body, "llm")
                except StepError as error:
                    raise _model_error(error, model) or error from error.__cause__
            case ToolsetCallToolId():
                name = params.name
            case EventStreamHandlerId():
                if trail.is_failing:  # a job call would make that failure final
                    return await body()
                call_id = getattr(getattr(params.event, "part", None), "tool_call_id", None)
                identity, name = (
                    (*identity, params.event.event_kind, call_id),
                    f"event: {params.event.event_kind}",
                )
        return await trail.step(
            name, trail.key(*identity), body, "llm" if _is_model_call(operation_id) else "tool"
        )


def _is_model_call(operation_id: DurableOperationId) -> bool:
    return isinstance(operation_id, ModelRequestId | ModelCompactMessagesId)


def _model_error(error: StepError, model: str) -> ModelAPIError | None:
    """A replayed failure as the framework's own kind, so that a fallback takes over as it did before."""
    kind, message = getattr(exceptions, error.error.code, None), error.error.message
    if kind is ModelHTTPError:
        status = re.match(r"status_code: (\d+)", message)
        return status and ModelHTTPError(int(status[1]), model)
    return kind(model, message) if isinstance(kind, type) and issubclass(kind, ModelAPIError) else None
