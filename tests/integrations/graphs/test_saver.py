"""`ChamviSaver` by itself, with no worker."""

import asyncio
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib import metadata
from unittest.mock import Mock

import pytest
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.checkpoint.conformance import checkpointer_test, validate
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.graph import MessagesState
from langgraph.types import Command, Overwrite, interrupt

from chamvi_store_db import ChamviError, ValidationError, create_memory_store
from chamvi_store_db import asyncio as aio
from chamvi_store_db.integrations import require_framework
from chamvi_store_db.integrations.langgraph import ChamviSaver, recent, rides
from tests.integrations.graphs.samples import DeltaLog, Log, fan, line, says, thread
from tests.worker.rig import eventually, only_async, only_sync

LONG = "x" * 1000


def chat(saver, node=lambda state: {"messages": [AIMessage(LONG)]}):
    return line(MessagesState, model=node).compile(saver)


def stored(store, id="t", **options):
    return store.streams.find(f"langgraph/{id}", **options)


def test_it_passes_the_whole_conformance_suite(rig, on_loop):
    @checkpointer_test(name="ChamviSaver")
    async def saver():
        yield ChamviSaver(rig.real_store)

    results = on_loop(validate(saver)).results
    assert {name: result.failures for name, result in results.items() if not result.passed} == {}
    assert sum(result.tests_passed for result in results.values()) >= 81


def test_a_list_is_stored_once_however_many_savers_add_to_it(any_store):
    for _ in range(4):
        graph = chat(ChamviSaver(any_store))
        for _ in range(3):
            graph.invoke({"messages": [HumanMessage("hi")]}, thread())
    assert sum(entry.data.count(LONG.encode()) for entry in stored(any_store, prefix="v/")) == 12
    assert len(graph.get_state(thread()).values["messages"]) == 24


def test_a_look_at_a_running_thread_does_not_make_it_store_its_list_again():
    def look(state):
        graph.get_state(thread())
        return {"log": [LONG]}

    store = create_memory_store()
    graph = line(a=look, b=look, c=look).compile(ChamviSaver(store))
    graph.invoke({"log": []}, thread(), durability="sync")
    assert sum(entry.data.count(LONG.encode()) for entry in stored(store, prefix="v/")) == 3


def test_an_edit_that_is_made_while_a_checkpoint_is_serialised_reaches_the_next():
    message = {"text": "first", "tags": {"a"}}

    class Meddling(JsonPlusSerializer):
        def dumps_typed(self, value):
            typed = super().dumps_typed(value)
            if type(value) is list and value == [{"text": "first", "tags": {"a"}}]:
                message["text"] = "edited"
            return typed

    saver = ChamviSaver(create_memory_store(), serde=Meddling())
    config = thread()
    for version, items in enumerate([[message], [message, "more"]]):
        checkpoint = {
            "id": f"z{version}",
            "channel_values": {"log": items},
            "channel_versions": {"log": version},
        }
        config = saver.put(config, checkpoint, {}, {"log": version})
    values = saver.get_tuple(config).checkpoint["channel_values"]
    assert values == {"log": [{"text": "edited", "tags": {"a"}}, "more"]}


@pytest.mark.parametrize("strategy", ["delete", "keep_latest"])
def test_a_graph_outlives_the_deletion_of_what_it_builds_on(any_store, strategy):
    def meddle(state):
        other = ChamviSaver(any_store)
        line(a=says("")).compile(other).update_state(thread(), {"log": Overwrite(["other"])}, as_node="a")
        other.prune(["t"], strategy=strategy)
        return {"log": ["b"]}

    graph = line(a=says(LONG), b=meddle, c=says("c")).compile(ChamviSaver(any_store))
    graph.invoke({"log": []}, thread(), durability="sync")
    assert line(a=says("")).compile(ChamviSaver(any_store)).get_state(thread()).values == {
        "log": [LONG, "b", "c"]
    }


@pytest.mark.parametrize("state", [Log, DeltaLog])
def test_pruning_beside_a_running_graph_loses_nothing(store, state):
    graph, done = line(state, a=says("a"), b=says("b")).compile(ChamviSaver(store)), threading.Event()

    def prune():
        while not done.wait(0.002):
            ChamviSaver(store).prune(["t"])

    with ThreadPoolExecutor() as pool:
        pruning = pool.submit(prune)
        try:
            for number in range(1, 16):
                assert graph.invoke({"log": ["in"]}, thread())["log"] == ["in", "a", "b"] * number
        finally:
            done.set()
        pruning.result()
    graph.update_state(thread(), {"log": ["edit"]})
    graph.checkpointer.prune(["t"])
    assert graph.get_state(thread()).values["log"] == [*["in", "a", "b"] * 15, "edit"]
    assert len(stored(store, prefix="c/")) <= (1 if state is Log else 12)


def in_an_invoke(config):
    return {"configurable": config["configurable"] | {"__pregel_runtime": None}}


@pytest.mark.parametrize("fails", [False, True])
def test_writes_share_the_commit_of_the_next_checkpoint_or_else_go_alone(any_store, monkeypatch, fails):
    monkeypatch.setattr(rides, "_PATIENCE", 60)
    saver, commits = ChamviSaver(any_store), []

    def put(id, config):
        return saver.put(config, {"id": id, "channel_values": {}, "channel_versions": {}}, {}, {})

    def write(*args, real=any_store.streams.write, **options):
        commits.append(args)
        return 1 / 0 if fails and len(commits) == 1 else real(*args, **options)

    first = in_an_invoke(put("1", thread()))
    monkeypatch.setattr(any_store.streams, "write", write)
    with ThreadPoolExecutor() as pool:
        writing = [pool.submit(saver.put_writes, first, [("log", task)], task) for task in "ab"]
        eventually(lambda: len(saver._rides._waiting.get(("t", None), ())) == 2)
        assert not any(each.done() for each in writing)
        assert isinstance(pool.submit(put, "2", first).exception(), ZeroDivisionError) == fails
    assert [each.result() for each in writing] == [None, None]
    assert saver.get_tuple(first).pending_writes == [("a", "log", "a"), ("b", "log", "b")]
    assert (len(commits), saver._rides._waiting) == (3 if fails else 1, {})


@pytest.mark.parametrize("ending", ["a checkpoint", "none", "cancellation"])
def test_writes_on_a_busy_loop_wait_longer_for_a_checkpoint_and_hold_no_thread(
    any_store, monkeypatch, ending
):
    monkeypatch.setattr(rides, "_TURNS", 1 if ending == "none" else 10_000)
    monkeypatch.setattr(rides, "_MOST_PATIENCE", 60)
    saver, tasks = ChamviSaver(any_store), [f"{n:02}" for n in range(40)]

    def put(id, config):
        return saver.aput(config, {"id": id, "channel_values": {}, "channel_versions": {}}, {}, {})

    async def play():
        first = in_an_invoke(await put("1", thread()))
        writing = asyncio.gather(*(saver.aput_writes(first, [("log", task)], task) for task in tasks))
        for _ in range(3):
            await asyncio.sleep(0)
            time.sleep(0.007)
        if ending != "none":
            assert len(saver._rides._waiting["t", None]) == len(tasks)
        if ending == "a checkpoint":
            await put("2", first)
        elif ending == "cancellation":
            writing.cancel()
        with suppress(asyncio.CancelledError):
            await writing
        return [task for task, _, _ in saver.get_tuple(first).pending_writes]

    assert asyncio.run(play()) == ([] if ending == "cancellation" else tasks)
    assert saver._rides._waiting == {}


def test_an_invoke_commits_once_for_each_round_and_an_update_waits_for_no_checkpoint(monkeypatch):
    monkeypatch.setattr(rides, "_PATIENCE", 60)
    store = aio.create_memory_store()
    graph = line(Log, a=says("a"), b=says("b")).compile(ChamviSaver(store))
    write = Mock(wraps=store._sync.streams.write)
    monkeypatch.setattr(store._sync.streams, "write", write)

    async def play():
        await graph.ainvoke({"log": []}, thread(), durability="sync")
        assert write.call_count == 4
        await asyncio.wait_for(graph.aupdate_state(thread(), {"log": ["edit"]}), 30)
        assert write.call_count == 6

    asyncio.run(play())


def test_a_saver_sees_what_another_has_added_to_its_thread(any_store):
    one, other = (line(a=says("a")).compile(ChamviSaver(any_store)) for _ in range(2))
    for number, graph in enumerate([one, other, other, one], 1):
        assert graph.invoke({"log": []}, thread()) == {"log": ["a"] * number}
    other.checkpointer.delete_thread("t")
    assert one.get_state(thread()).values == {}


def test_pruning_frees_the_values_that_no_checkpoint_needs(any_store):
    class Note(Log):
        note: str

    graph = line(Note, a=lambda state: {"note": "old" * 999}, b=lambda state: {"note": "new"})
    graph.compile(saver := ChamviSaver(any_store)).invoke({"log": []}, thread())
    saver.prune(["t"])
    assert not any(b"old" in entry.data for entry in stored(any_store))


def test_a_second_copy_leaves_the_targets_own_branch_whole(any_store):
    graph = line(a=says("a")).compile(saver := ChamviSaver(any_store))
    graph.invoke({"log": ["1"]}, thread())
    saver.copy_thread("t", "copy")
    graph.invoke({"log": ["own"]}, thread("copy"))
    own = graph.get_state(thread("copy"))
    graph.invoke({"log": ["2"]}, thread())
    saver.copy_thread("t", "copy")
    assert graph.get_state(own.config).values == {"log": ["1", "a", "own", "a"]}
    assert graph.get_state(thread("copy")).values == {"log": ["1", "a", "2", "a"]}


def test_a_long_history_is_listed_in_pages_and_filtered(any_store):
    graph = line(a=says("a")).compile(saver := ChamviSaver(any_store))
    for _ in range(40):
        graph.invoke({"log": []}, thread())
    graph.invoke({"log": []}, thread("other"))
    for config in (thread(), thread(checkpoint_ns="")):
        assert [each.metadata["step"] for each in saver.list(config)] == list(range(118, -2, -1))
        found = saver.list(config, filter={"source": "input"}, limit=30)
        assert [each.metadata["step"] for each in found] == list(range(116, 26, -3))
    assert len(list(saver.list(None))) == 123


def test_names_with_separators_are_kept_apart(any_store):
    saver, names = ChamviSaver(any_store), ["a", "a/b", "a|b:c", "a/", "é" * 300]
    for name in names:
        checkpoint = {"id": "1/2", "channel_values": {"x/y": name}, "channel_versions": {"x/y": 1}}
        config = saver.put(thread("t/1", checkpoint_ns=name), checkpoint, {}, {"x/y": 1})
        saver.put_writes(config, [("x/y", name)], name * 9)
    for name in names:
        (found,) = saver.list(thread("t/1", checkpoint_ns=name))
        assert found.checkpoint["channel_values"] == {"x/y": name}
        assert found.pending_writes == [(name * 9, "x/y", name)]
    assert saver.get_tuple(thread("t")) is None


def test_with_a_cipher_nothing_of_the_state_is_stored_in_the_clear(any_store):
    class Flip:
        def encrypt(self, data):
            return "flip", bytes(byte ^ 0xFF for byte in data)

        def decrypt(self, name, data):
            return self.encrypt(data)[1]

    graph = line(a=says("secret"), b=says("secret")).compile(
        ChamviSaver(any_store, serde=EncryptedSerializer(Flip()))
    )
    graph.invoke({"log": ["secret"]}, thread(user="secret"))
    assert "secret" not in repr(stored(any_store))
    assert graph.get_state(thread()).values == {"log": ["secret"] * 3}


@only_async
def test_a_sync_node_can_invoke_a_subgraph_on_an_async_store(rig):
    inner = line(ask=lambda state: {"log": [interrupt("?")]}).compile()
    graph = line(outer=lambda state: inner.invoke({"log": []})).compile(ChamviSaver(rig.real_store))
    rig.wait(graph.ainvoke({"log": []}, thread()))
    assert rig.wait(graph.ainvoke(Command(resume="yes"), thread())) == {"log": ["yes"]}

    async def blocks_the_loop():
        graph.get_state(thread())

    with pytest.raises(ValidationError, match="await the graph's async methods"):
        rig.wait(blocks_the_loop())


@only_sync
def test_an_async_graph_runs_on_a_sync_store(rig):
    graph = line(a=says("a")).compile(ChamviSaver(rig.real_store))
    asyncio.run(graph.ainvoke({"log": []}, thread()))
    assert graph.get_state(thread()).values == {"log": ["a"]}


@pytest.mark.parametrize("state", [Log, DeltaLog])
def test_a_thread_is_brought_over_with_its_history_and_its_questions(rig, on_loop, state):
    calls = []
    inner = line(
        first=lambda _: {"log": [calls.append("first") or "first"]}, ask=lambda _: {"log": [interrupt("?")]}
    )
    inner = inner.compile()
    builder = fan(
        state, b=lambda _: {"log": [calls.append("b") or LONG]}, a=lambda _: inner.invoke({"log": []})
    )
    theirs, ours = (
        builder.compile(source := InMemorySaver()),
        builder.compile(saver := ChamviSaver(rig.real_store)),
    )
    for given in [{"log": ["in"]}, Command(resume="yes")] * 3 + [{"log": ["last"]}]:
        theirs.invoke(given, thread())
    count = len(list(source.list(thread())))
    assert on_loop(saver.aimport_thread(source, "t")) == count
    assert saver.import_thread(source, "t") == 0
    assert list(ours.get_state_history(thread())) == list(theirs.get_state_history(thread()))
    assert sum(entry.data.count(LONG.encode()) for entry in stored(rig.store, prefix="v/")) <= 3
    calls.clear()
    ended = ours.invoke(Command(resume="no"), thread())
    assert calls == []
    assert ended == ours.get_state(thread()).values == theirs.invoke(Command(resume="no"), thread())


def test_a_thread_with_numbers_for_versions_goes_on_after_its_import():
    class Counting(InMemorySaver):
        def get_next_version(self, current, channel):
            return (current or 0) + 1

    builder, source, saver = line(a=says("a")), Counting(), ChamviSaver(create_memory_store())
    builder.compile(source).invoke({"log": []}, thread())
    saver.import_thread(source, "t")
    assert builder.compile(saver).invoke({"log": []}, thread()) == {"log": ["a", "a"]}


def test_what_a_saver_remembers_is_bounded_by_bytes(monkeypatch):
    monkeypatch.setattr(recent, "_MOST_BYTES", 50_000)
    graph = line(a=says(LONG)).compile(saver := ChamviSaver(create_memory_store()))
    for id in range(30):
        graph.invoke({"log": [LONG * (99 if id == 7 else 9)]}, thread(id))
    assert 0 < len(saver._recent._heads) <= 5
    assert graph.invoke({"log": []}, thread(7))["log"] == [LONG * 99, LONG, LONG]


def test_bad_input_and_a_damaged_stream_are_named():
    store = create_memory_store()
    graph = line(a=says("a")).compile(saver := ChamviSaver(store))
    for call, match in [
        (lambda: ChamviSaver("postgresql://"), "store must be"),
        (lambda: saver.get_tuple({"configurable": {}}), "must name a thread"),
        (lambda: graph.invoke({"log": []}, thread("t" * 375)), "thread_id is longer"),
        (lambda: saver.prune("t"), "must be a collection"),
        (lambda: saver.prune(["t"], strategy="oldest"), "strategy must be"),
    ]:
        with pytest.raises(ValidationError, match=match):
            call()
    graph.invoke({"log": ["in"]}, thread())
    store.streams.write("langgraph/t", delete=[stored(store, prefix="v/")[0].key])
    with pytest.raises(ChamviError, match="has lost a part"):
        graph.get_state(thread())


def test_a_missing_or_untested_framework_says_what_to_install(monkeypatch):
    with pytest.raises(ModuleNotFoundError, match=r'needs absent: run `pip install "\.\[extra\]"`'):
        require_framework("extra", "absent", major=1)
    monkeypatch.setattr(metadata, "version", lambda name: "10.1")
    with pytest.raises(ImportError, match=r"tested on langgraph 1\.x, not on 10\.1: run `pip install"):
        require_framework("langgraph", "langgraph", major=1)


def test_importing_the_package_imports_no_framework():
    check = "import sys, chamvi_store_db.integrations; assert 'langgraph' not in sys.modules"
    subprocess.run([sys.executable, "-c", check], check=True)
