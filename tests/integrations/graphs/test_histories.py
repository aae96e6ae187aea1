"""Seeded histories give the same checkpoints as LangGraph's `InMemorySaver`, one for one."""

import copy
import random
from typing import Annotated, TypedDict

import pytest
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage
from langgraph.channels.delta import DeltaChannel
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph, add_messages
from langgraph.types import Command, Send, interrupt

from chamvi_store_db.integrations.langgraph import ChamviSaver
from tests.integrations.graphs.samples import extend, line, says, thread


class State(TypedDict, total=False):
    messages: Annotated[list, add_messages]
    log: Annotated[list, DeltaChannel(extend, snapshot_frequency=5)]
    plain: list
    note: object
    seed: int


class Both(ChamviSaver):
    """The graph runs on ours, and the reference is given each write too."""

    def __init__(self, store, reference):
        super().__init__(store)
        self.reference = reference

    def put(self, *args):
        self.reference.put(*args)
        return super().put(*args)

    def put_writes(self, config, writes, task_id, task_path=""):
        self.reference.put_writes(config, writes, task_id, task_path)
        super().put_writes(config, writes, task_id, task_path)


def act(state):
    rng, messages = random.Random(f"{state['seed']} {len(state['messages'])}"), state["messages"]
    new = AIMessage("é" * rng.choice([1, 500]), id=f"ai-{rng.random()}", additional_kwargs={"n": [1]})
    update, old = {"messages": [new]}, rng.choice(messages)
    match rng.randrange(9):
        case 0:
            old.content += " edited in place"
        case 1:
            old.additional_kwargs.setdefault("n", [1])[0] = rng.choice([True, 1.0, 1])
        case 2:
            update["messages"].append(RemoveMessage(old.id))
        case 3:
            update["messages"].append(AIMessage("replaced", id=old.id))
        case 4:
            update["plain"] = [
                *state.get("plain", []),
                rng.choice([{1, 2}, b"\0", {"a": None}, Send("x", 1)]),
            ]
        case 5:
            update["plain"] = copy.deepcopy(state.get("plain", []))[:-1]
        case 6:
            update["note"] = rng.choice([None, "n" * 999, ["list"], (), 0])
    return update | ({"log": [new.id]} if rng.random() < 0.6 else {})


def maybe_ask(state):
    return {"log": [interrupt("?")]} if state["seed"] % 4 == 0 else {}


def build(saver):
    inner = line(State, one=lambda state: {"plain": [*state.get("plain", []), 1]}, two=maybe_ask).compile()
    graph = StateGraph(State).add_sequence([("a", act), ("b", act)]).add_edge(START, "a")
    graph.add_node("sub", lambda state: {"log": inner.invoke({"seed": state["seed"]})["log"]})
    return graph.add_node("side", says("side")).add_edge("b", "sub").add_edge("b", "side").compile(saver)


def view(found):
    """As text, which tells 1 from `True`."""
    values = sorted(found.checkpoint["channel_values"].items())
    return found.config, {**found.checkpoint, "channel_values": repr(values)}, *found[2:]


@pytest.mark.parametrize("seed", range(4))
def test_a_seeded_history_equals_that_of_the_reference(any_store, seed):
    rng, reference = random.Random(seed), InMemorySaver()
    graph = build(Both(any_store, reference))
    for number in range(14):
        if rng.random() < 0.25:
            graph = build(Both(any_store, reference))  # with nothing remembered
        past = [state for state in graph.get_state_history(thread()) if state.values.get("messages")]
        config = rng.choice(past).config if past and rng.random() < 0.3 else thread()
        given = {
            "messages": [HumanMessage("hi", id=f"human-{number}")],
            "seed": rng.randrange(999),
            "log": ["in"],
        }
        if past and rng.random() < 0.2:
            config, given = graph.update_state(config, {"log": ["edit"], "plain": [0]}, as_node="a"), None
        # With "async", a node's edit would race the two savers' reading of the same checkpoint.
        durability = rng.choice(["sync", "sync", "exit"])
        if "__interrupt__" in graph.invoke(given, config, durability=durability) and rng.random() < 0.8:
            graph.invoke(Command(resume="yes"), thread(), durability=durability)
    ours = ChamviSaver(any_store)
    theirs = sorted(reference.list(thread()), key=lambda found: found.checkpoint["id"], reverse=True)
    assert len(theirs) > 50
    assert list(map(view, ours.list(thread()))) == list(map(view, theirs))
    for found in theirs[::3]:
        assert view(ours.get_tuple(found.config)) == view(found)
        asked = {"config": found.config, "channels": ["log", "plain"]}
        assert ours.get_delta_channel_history(**asked) == reference.get_delta_channel_history(**asked)
    before = graph.get_state(thread()).values
    ours.prune(["t"])
    assert build(ours).get_state(thread()).values == before
