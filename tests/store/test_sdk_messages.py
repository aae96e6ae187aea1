"""Real message objects of the model SDKs: a transcript that is read back makes the same request."""

import asyncio
import json
from math import nan

import anthropic
import httpx
import httpx2
import openai
import pytest
from google import genai
from langchain_anthropic import ChatAnthropic
from langchain_core.messages import BaseMessage, HumanMessage, SystemMessage, ToolMessage, convert_to_messages
from langchain_openai import ChatOpenAI
from pydantic import BaseModel
from pydantic_ai import Agent, BinaryContent
from pydantic_ai.messages import (
    ModelMessagesTypeAdapter,
    ModelRequest,
    StructuredContent,
    ToolReturnPart,
    UserPromptPart,
)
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


class Town(Place):
    people: int = 5


class Forecast(BaseModel):
    place: Place = Town(city="Bern")
    unset: str | None = None
    cleared: str | None = "x"


class Chat(BaseModel):
    messages: list[BaseMessage]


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


@pytest.mark.parametrize(
    "result",
    [
        ARGUMENTS,
        Forecast(cleared=None),
        {"rows": [Forecast(), {"empty": nan, "data": b"\xff\xfe"}]},
        {"members": set(range(1000, 0, -37)) - {963, 926}},
        ["A map:", BinaryContent(b"\x89PNG\xff", media_type="image/png")],
    ],
    ids=["plain", "model", "nested", "set", "file"],
)
def test_a_pydantic_ai_history_makes_the_same_request_when_read_back(any_store, result):
    def reply(request):
        has_result = request["messages"][-1]["content"] != "Weather?"
        return completion(content="Sunny.") if has_result else completion(tool_calls=[CALL])

    def weather(zeta: float, city: str, unit: str | None):
        return result

    provider, history = Provider(reply), []
    client = provider.client(openai.AsyncOpenAI, httpx2.AsyncClient)
    model = OpenAIChatModel("model", provider=OpenAIProvider(openai_client=client))
    agent = Agent(model, system_prompt="Be brief.", tools=[weather])
    for turn in range(3):
        restored = ModelMessagesTypeAdapter.validate_python(saved(any_store, turn, history))
        if result is ARGUMENTS:
            assert [message.parts for message in restored] == [message.parts for message in history]
        asyncio.run(agent.run("Weather?", message_history=restored))
        history = asyncio.run(agent.run("Weather?", message_history=history)).all_messages()
        assert json.dumps(provider.requests[-4:-2]) == json.dumps(provider.requests[-2:])


def test_pydantic_ai_finds_every_field_of_a_structured_prompt_and_of_its_metadata(any_store):
    prompt = UserPromptPart([StructuredContent(Forecast())])
    result = ToolReturnPart("weather", "sunny", metadata=Forecast())
    prompt, result = saved(any_store, 0, [ModelRequest([prompt, result])])[0]["parts"]
    assert prompt["content"][0]["value"]["unset"] is None
    assert result["metadata"]["place"] == {"city": "Bern", "people": 5}


@pytest.mark.parametrize(
    "result", [{"sky": "clear", "wind": None}, Forecast(cleared=None)], ids=["dict", "model"]
)
def test_a_google_genai_history_makes_the_same_request_when_read_back(any_store, result):
    call = {"functionCall": {"name": "weather", "args": ARGUMENTS}, "thoughtSignature": "__4AgA=="}
    requests = []

    def handle(request):
        requests.append(json.loads(request.content))
        return httpx.Response(200, json={"candidates": [{"content": {"role": "model", "parts": [call]}}]})

    options = genai.types.HttpOptions(httpx_client=httpx.Client(transport=httpx.MockTransport(handle)))
    client, part = genai.Client(api_key="unused", vertexai=False, http_options=options), genai.types.Part
    history = [
        genai.types.UserContent(["Weather?", part.from_bytes(data=b"\x89PNG\xff", mime_type="image/png")]),
        {"role": "model", "parts": [{"text": "Hm.", "thought_signature": b"\xff\x00"}]},
    ]
    for turn in range(3):
        client.models.generate_content(model="model", contents=saved(any_store, turn, history))
        reply = client.models.generate_content(model="model", contents=history).candidates[0].content
        assert json.dumps(requests[-2]) == json.dumps(requests[-1])
        answer = part.from_function_response(name="weather", response={"result": result})
        history += [reply, genai.types.Content(role="user", parts=[answer])]


def test_a_google_genai_response_keeps_its_parsed_model(any_store):
    response = genai.types.GenerateContentResponse(parsed=Forecast(cleared=None))
    parsed = {"place": {"city": "Bern", "people": 5}, "cleared": None}
    assert saved(any_store, 0, [response]) == [{"parsed": parsed}]


def langchain_openai(provider):
    client = provider.client(openai.OpenAI)
    return ChatOpenAI(model="model", api_key="unused", root_client=client, client=client.chat.completions)


def langchain_anthropic(provider):
    model = ChatAnthropic(model="model", api_key="unused", max_tokens=9)
    vars(model)["_client"] = provider.client(anthropic.Anthropic)
    return model


@pytest.mark.parametrize("in_a_model", [False, True], ids=["a list", "a field declared as the base class"])
@pytest.mark.parametrize(
    ("connect", "reply"),
    [(langchain_openai, completion(content=None, tool_calls=[CALL])), (langchain_anthropic, MESSAGE)],
    ids=["openai", "anthropic"],
)
def test_a_langchain_history_makes_the_same_request_when_read_back(any_store, connect, reply, in_a_model):
    provider, history = (
        Provider(lambda request: reply),
        [SystemMessage("Be brief."), HumanMessage("Weather?")],
    )
    model = connect(provider)
    for turn in range(3):
        stored = saved(any_store, turn, [Chat(messages=history)] if in_a_model else history)
        model.invoke(convert_to_messages(stored[0]["messages"] if in_a_model else stored))
        answer = model.invoke(history)
        assert json.dumps(provider.requests[-2]) == json.dumps(provider.requests[-1])
        history += [answer, ToolMessage("sunny", tool_call_id=answer.tool_calls[0]["id"], artifact=b"\xff")]
    assert (
        stored[0]["messages"][-1]["artifact"] == b"\xff" if in_a_model else stored[-1]["artifact"] == b"\xff"
    )


def test_a_bedrock_history_comes_back_exactly(any_store):
    history = []
    for turn in range(3):
        history += [
            {"role": "user", "content": [{"image": {"format": "png", "source": {"bytes": b"\x89PNG"}}}]},
            {"role": "assistant", "content": [{"reasoningContent": {"redactedContent": b"text"}}]},
        ]
        assert repr(saved(any_store, turn, history)) == repr(history)
