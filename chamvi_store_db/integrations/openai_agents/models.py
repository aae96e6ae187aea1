"""A model's responses as steps."""

from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, cast

from agents import Model, ModelProvider, ModelResponse, ModelSettings
from agents.items import TResponseOutputItem
from agents.usage import deserialize_usage, serialize_usage
from openai._models import construct_type

from chamvi_store_db.errors import FatalError
from chamvi_store_db.integrations.openai_agents.tools import report_usage, require_journaled
from chamvi_store_db.integrations.trail import Trail

_PLAIN_FIELDS = ("response_id", "request_id", "raw_usage", "checkpoint_reason", "end_turn")


class Requests:
    """The model calls of one run, keyed by their turn and their try.

    The SDK may try a turn again, after an error or a timeout. An effect notes that, so that a replay goes
    straight to the try that counted.
    """

    def __init__(self, trail: Trail, agent: str) -> None:
        self.agent = agent
        """The name of the agent whose turn it is."""
        self._trail = trail
        self._note = f"openai-agents:{trail.id}"
        self._retries: dict[str, int] = {}
        self._turn = 0
        self._is_retry = False

    async def load(self) -> None:
        if self._trail.is_replay and (note := await self._trail.job.store.effects.find_one(self._note)):
            self._retries = note.result

    async def make(self, model: str, request: Callable[[], Awaitable[ModelResponse]]) -> ModelResponse:
        trail, job, turn = self._trail, self._trail.job, str(self._turn)

        async def perform() -> dict[str, Any]:
            response = await request()
            report_usage(job, response.usage)
            return _stored(response)

        if self._is_retry:
            self._retries[turn] = self._retries.get(turn, 0) + 1
            await job.store.effects.save(self._note, self._retries, run_id=job.run.id)
        self._is_retry = True
        key = trail.key("model", turn, self._retries.get(turn, 0))
        stored = await trail.step(f"{self.agent} ({model})", key, perform, "llm")
        self._turn, self._is_retry = self._turn + 1, False
        return _response(stored)


def _stored(response: ModelResponse) -> dict[str, Any]:
    output = [
        item.model_dump(mode="json", exclude_unset=True, by_alias=True, warnings=False)
        if hasattr(item, "model_dump")
        else item
        for item in response._ordered_output()
    ]
    plain = {name: getattr(response, name) for name in _PLAIN_FIELDS}
    return {"output": output, "usage": serialize_usage(response.usage), **plain}


def _response(stored: dict[str, Any]) -> ModelResponse:
    """Items are built as the OpenAI client builds them, which lets unknown fields and values through."""
    return ModelResponse._from_provider_output(
        output=[
            cast(Any, construct_type(value=item, type_=TResponseOutputItem)) for item in stored["output"]
        ],
        usage=deserialize_usage(stored["usage"]),
        **{name: stored[name] for name in _PLAIN_FIELDS},
    )


class JournaledModel(Model):
    def __init__(self, model: Model, requests: Requests) -> None:
        self._model, self._requests = model, requests

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    async def get_response(self, *args: Any, **options: Any) -> ModelResponse:
        require_journaled(options["tools"])
        name = getattr(self._model, "model", type(self._model).__name__)
        return await self._requests.make(str(name), lambda: self._model.get_response(*args, **options))

    def stream_response(self, *args: Any, **options: Any) -> AsyncIterator[Any]:
        raise FatalError("run_agent does not stream")

    def get_default_model_settings(self) -> ModelSettings | None:
        return self._model.get_default_model_settings()

    def get_retry_advice(self, request: Any) -> Any:
        return self._model.get_retry_advice(request)

    def _get_request_settings(self, *args: Any, **options: Any) -> ModelSettings:
        return self._model._get_request_settings(*args, **options)

    async def _cleanup_on_run_end(self, owner: object) -> None:
        await self._model._cleanup_on_run_end(owner)


class JournaledProvider(ModelProvider):
    def __init__(self, provider: ModelProvider, requests: Requests) -> None:
        self._provider, self._requests = provider, requests

    def get_model(self, model_name: str | None) -> Model:
        return JournaledModel(self._provider.get_model(model_name), self._requests)
