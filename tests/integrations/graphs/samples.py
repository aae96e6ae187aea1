"""Small graphs, with fake models."""

import operator
from typing import Annotated, TypedDict

from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langgraph.channels.delta import DeltaChannel
from langgraph.graph import START, StateGraph


class Log(TypedDict):
    log: Annotated[list, operator.add]


def extend(state, writes):
    return [*state, *(item for write in writes for item in write)]


class DeltaLog(TypedDict):
    log: Annotated[list, DeltaChannel(extend, snapshot_frequency=7)]


def thread(id="t", **more):
    return {"configurable": {"thread_id": id, **more}}


def says(word):
    return lambda state: {"log": [word]}


def line(state=Log, **nodes):
    """The nodes, one after the other."""
    return StateGraph(state).add_sequence(list(nodes.items())).add_edge(START, next(iter(nodes)))


def fan(state=Log, **nodes):
    """The nodes, all at once."""
    graph = StateGraph(state)
    for name, node in nodes.items():
        graph.add_node(name, node).add_edge(START, name)
    return graph


def ask_model(content="hello", **fields):
    """A reply that costs 10 tokens in and 3 out."""
    usage = {"input_tokens": 10, "output_tokens": 3, "total_tokens": 13}
    return GenericFakeChatModel(messages=iter([AIMessage(content, usage_metadata=usage, **fields)])).invoke(
        "hi"
    )
