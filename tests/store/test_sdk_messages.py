"""Real message objects of the model SDKs: a transcript that is read back makes the same request."""

import asyncio
import json

import anthropic
import httpx2
import openai
import pytest
from pydantic import BaseModel
from pydantic_ai import Agent
from pydantic_ai.messages import ModelMessagesTypeAdapter
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from chamvi_store_db.testing.contract.samples import make_checkpoint, make_run

ARGUMENTS = {"zeta": 1.0, "city": "Zürich\0", "unit": None}
CALL = {
    "id": "call_1",
    "type": "function",
    "function": {"name": "weather", "arguments": json.dumps(ARGUMENTS)},
}
COMPLETION = {
    "id": "chat_1",
    "object": "chat.completion",
    "created": 1,
    "model": "model",
    "usage": {"prompt_tokens": 1, "completion_tokens": 2, "total_tokens": 3},
}
RESPONSE = {
    "id": "resp_1",
    "object": "response",
    "output": [
        {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "opaque"},
        {"type": "function_call", "id": "fc_1", "call_id": "call_1", **CALL["function"]},
        {
            "type": "message",
            "id": "msg_1",
            "role": "assistant",
            "status": "completed",
            "content": [{"type": "output_text", "text": '{"city": "Bern"}', "annotations": []}],
        },
    ],
}
MESSAGE = {
    "id": "msg_1",
    "type": "message",
    "role": "assistant",
    "usage": {"input_tokens": 1, "output_tokens": 2},
    "content": [
        {"type": "thinking", "thinking": "Hm.", "signature": "opaque"},
        {"type": "text", "text": '{"city": "Bern"}', "citations": None},
        {"type": "tool_use", "id": "tool_1", "name": "weather", "input": ARGUMENTS, "new_in_the_api": [1]},
    ],
}


class Place(BaseModel):
    city: str


def completion(**message):
    choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", **message}}
    return COMPLETION | {"choices": [choice]}


class Provider:
    """Stands in for the network: keeps the body of each request, and answers with `reply(body)`."""

    def __init__(self, reply):
        self.requests, self.reply = [], reply

    def client(self, sdk, http=httpx2.Client):
        return sdk(api_key="unused", http_client=http(transport=httpx2.MockTransport(self._handle)))

    def _handle(self, request):
        self.requests.append(json.loads(request.content))
        return httpx2.Response(200, json=self.reply(self.requests[-1]))


def openai_chat(provider, messages):
    reply = provider.client(openai.OpenAI).chat.completions.create(model="model", messages=messages)
    return [reply.choices[0].message, {"role": "tool", "tool_call_id": "call_1", "content": "sunny"}]


def openai_responses(provider, messages):
    return provider.client(openai.OpenAI).responses.create(model="model", input=messages).output


def openai_parsed(provider, messages):
    client = provider.client(openai.OpenAI)
    return client.responses.parse(model="model", input=messages, text_format=Place).output


def anthropic_messages(provider, messages):
    reply = provider.client(anthropic.Anthropic).messages.create(
        model="model", max_tokens=9, messages=messages
    )
    return [{"role": "assistant", "content": reply.content}]


def anthropic_parsed(provider, messages):
    client = provider.client(anthropic.Anthropic)
    reply = client.messages.parse(model="model", max_tokens=9, messages=messages, output_format=Place)
    return [{"role": "assistant", "content": reply.content}]


def saved(store, step_index, messages):
    store.runs.insert(make_run())
    store.checkpoints.save(make_checkpoint(step_index=step_index, messages=messages))
    return store.checkpoints.find_one("run").messages


@pytest.mark.parametrize(
    ("ask", "reply"),
    [
        (openai_chat, completion(content=None, tool_calls=[CALL])),
        (openai_responses, RESPONSE),
        (openai_parsed, RESPONSE),
        (anthropic_messages, MESSAGE),
        (anthropic_parsed, MESSAGE),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_transcript_of_sdk_objects_makes_the_same_request_when_read_back(any_store, ask, reply):
    provider, messages = Provider(lambda request: reply), [{"role": "user", "content": "Weather?"}]
    for turn in range(4):
        ask(provider, saved(any_store, turn, messages))
        messages += ask(provider, messages)
        read_back, original = provider.requests[-2:]
        assert json.dumps(read_back) == json.dumps(original)


def test_an_edit_of_a_saved_sdk_object_is_saved(any_store):
    messages = openai_chat(Provider(lambda request: completion(tool_calls=[CALL])), [])
    assert "content" not in saved(any_store, 0, messages)[0]
    messages[0].content = None
    assert saved(any_store, 1, messages)[0]["content"] is None
    messages[0].tool_calls[0].function.name = "renamed"
    assert saved(any_store, 2, messages)[0]["tool_calls"][0]["function"]["name"] == "renamed"


def test_a_pydantic_ai_history_makes_the_same_request_when_read_back(any_store):
    def reply(request):
        has_result = request["messages"][-1]["role"] == "tool"
        return completion(content="Sunny.") if has_result else completion(tool_calls=[CALL])

    def weather(zeta: float, city: str, unit: str | None) -> dict:
        return {"zeta": zeta, "city": city, "unit": unit}

    provider, history = Provider(reply), []
    client = provider.client(openai.AsyncOpenAI, httpx2.AsyncClient)
    model = OpenAIChatModel("model", provider=OpenAIProvider(openai_client=client))
    agent = Agent(model, system_prompt="Be brief.", tools=[weather])
    for turn in range(3):
        restored = ModelMessagesTypeAdapter.validate_python(saved(any_store, turn, history))
        assert [message.parts for message in restored] == [message.parts for message in history]
        asyncio.run(agent.run("Weather?", message_history=restored))
        history = asyncio.run(agent.run("Weather?", message_history=history)).all_messages()
        assert json.dumps(provider.requests[-4:-2]) == json.dumps(provider.requests[-2:])
