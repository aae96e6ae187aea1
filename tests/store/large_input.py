"""Feeds a store large input, and prints a report as JSON: `python tests/store/large_input.py JOB URL`.

JOB is `refusals`, `value`, `checkpoint`, `artifact` or `async-artifact`.
URL is a migrated database, or `memory`.
"""

import asyncio
import json
import resource
import sys
import time
from collections import deque
from dataclasses import make_dataclass
from pathlib import Path
from random import Random
from typing import Any

import numpy
from pydantic import BaseModel

import chamvi_store_db.asyncio as aio
from chamvi_store_db import (
    RunError,
    create_database_store,
    create_memory_store,
    create_store_engine,
)
from chamvi_store_db.testing.contract.samples import (
    TTL,
    make_artifact,
    make_checkpoint,
    make_identity,
    make_run,
    make_step,
    make_trigger,
    make_wait,
)

MIB = 2**20
HEADROOM = 384 * MIB
"""What a refusal may add to the address space, its input of up to 256 MiB included."""

Pair = make_dataclass("Pair", ["left", "right"])


class Model(BaseModel):
    left: Any = None
    right: Any = None


def bomb(pair=lambda inner: [inner, inner], leaf="x"):
    """Sixty small objects that expand to 2**60 leaves."""
    for _ in range(60):
        leaf = pair(leaf)
    return leaf


def deep(wrap):
    value = None
    for _ in range(5_000):
        value = wrap(value)
    return value


def effect(make):
    return lambda store: store.effects.save("key", make())


def in_saved_prefix(wrap):
    """Plants a bomb in a message that is already saved, and saves again."""

    def write(store):
        inner = []
        messages = [wrap(inner), "second"]
        store.checkpoints.save(make_checkpoint(messages=messages))
        inner.append(bomb())
        store.checkpoints.save(make_checkpoint(messages=[*messages, "third"]))

    return write


def run_with(**makers):
    return lambda store: store.runs.insert(make_run("new", **{name: make() for name, make in makers.items()}))


OVERSIZED = {
    "long text": ("64 MiB", effect(lambda: "x" * (64 * MIB))),
    "text that grows when escaped": ("64 MiB", effect(lambda: "\0" * (60 * MIB))),
    "lone surrogates": ("64 MiB", effect(lambda: "\ud83d" * (20 * MIB))),
    "long key": ("64 MiB", effect(lambda: {"x" * (65 * MIB): 1})),
    "shared text": ("64 MiB", effect(lambda: ["x" * MIB] * 100_000)),
    "shared key": ("64 MiB", effect(lambda: [{key: 1} for key in ["x" * MIB] * 100_000])),
    "shared integer": ("64 MiB", effect(lambda: [10**4000] * 1_000_000)),
    "shared rows": ("64 MiB", effect(lambda: [[0.1] * 100_000] * 100_000)),
    "list bomb": ("64 MiB", effect(bomb)),
    "empty bomb": ("64 MiB", effect(lambda: bomb(leaf=[]))),
    "dict bomb": ("64 MiB", effect(lambda: bomb(lambda inner: {1: inner, 2: inner}))),
    "tuple bomb": ("64 MiB", effect(lambda: bomb(lambda inner: (inner, inner)))),
    "dataclass bomb": ("64 MiB", effect(lambda: bomb(lambda inner: Pair(inner, inner)))),
    "bomb of models": ("64 MiB", effect(lambda: bomb(lambda inner: Model(left=inner, right=inner)))),
    "bomb in a model": ("64 MiB", effect(lambda: Model(left=bomb()))),
    "shared bytes in a model": ("64 MiB", effect(lambda: Model(left=[b"x" * MIB] * 100_000))),
    "bomb in a deque in a model": ("64 MiB", effect(lambda: Model(left=deque([bomb()])))),
    "bomb in a saved message": ("64 MiB", in_saved_prefix(lambda inner: {"content": inner})),
    "bomb in a saved model": ("64 MiB", in_saved_prefix(lambda inner: Model(left=inner))),
    "bomb in a payload": ("64 MiB", run_with(trigger=lambda: make_trigger(payload=bomb()))),
    "bomb in a step": ("64 MiB", lambda store: store.steps.insert(make_step(input=bomb()))),
    "bomb in a document": (
        "64 MiB",
        lambda store: store.state.upsert_document("a", "c", "id", {"k": bomb()}),
    ),
    "bomb in a filter": ("64 MiB", lambda store: store.state.find_documents("a", "c", where={"k": bomb()})),
    "shared text in a wait": ("64 MiB", run_with(waiting=lambda: make_wait(artifacts=["x" * MIB] * 100_000))),
    "long error": ("64 MiB", run_with(error=lambda: RunError("code", "x" * (64 * MIB)))),
    "bytes that grow as base64": ("64 MiB", effect(lambda: bytes(48 * MIB))),
    "long memoryview": ("64 MiB", effect(lambda: memoryview(bytearray(200 * MIB)))),
    "shared bytes": ("64 MiB", effect(lambda: [bytearray(MIB)] * 100_000)),
    "shared NaN": ("64 MiB", effect(lambda: [[float("nan")] * 10_000] * 500)),
    "deque bomb": ("64 MiB", effect(lambda: bomb(lambda inner: deque([inner, inner])))),
    "set bomb": ("64 MiB", effect(lambda: bomb(lambda inner: frozenset([inner, frozenset([inner])])))),
    "broadcast array": ("64 MiB", effect(lambda: numpy.broadcast_to(0, (10**6, 10**6)))),
    "array of empty rows": ("64 MiB", effect(lambda: numpy.empty((10**9, 0)))),
    "array of long numbers": ("64 MiB", effect(lambda: numpy.broadcast_to(1 / 3, 20_000_000))),
    "array of long texts": ("64 MiB", effect(lambda: numpy.broadcast_to("x" * MIB, 100_000))),
    "array in a model": ("64 MiB", effect(lambda: Model(left=numpy.broadcast_to(0, (10**6, 10**6))))),
    "deep deques": ("200", effect(lambda: deep(lambda inner: deque([inner])))),
    "deep lists": ("200", effect(lambda: deep(lambda inner: [inner]))),
    "deep models": ("200", effect(lambda: deep(lambda inner: Model(left=inner)))),
    "long integer": ("4,300", effect(lambda: 1 << (80 * MIB))),
    "long integer key": ("4,300", effect(lambda: {1 << (80 * MIB): 1})),
    "artifact": ("256 MiB", lambda store: store.artifacts.insert(make_artifact(), bytes(256 * MIB + 1))),
    "identifier": ("512", lambda store: store.locks.acquire("é" * (200 * MIB), "worker", TTL)),
    "identity": ("255", lambda store: store.conversations.resolve(make_identity("é" * (200 * MIB)))),
    "input of a turn": (
        "65,536",
        lambda store: store.conversations.begin_turn(
            store.conversations.resolve(make_identity()), "run", "é" * (200 * MIB)
        ),
    ),
}


def refusals(store):
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + HEADROOM, mapped + HEADROOM))
    report = {}
    for name, (_, write) in OVERSIZED.items():
        start, outcome = time.process_time(), "accepted"
        try:
            write(store)
        except BaseException as error:  # out of memory, pydantic panics
            outcome = repr(error)
        report[name] = {"error": outcome, "seconds": round(time.process_time() - start, 2)}
    return report


def peak_mib():
    # `ru_maxrss` would include the peak of the process that started this one.
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) // 1024


def round_trip(pieces, write, read):
    """`pieces` makes the input, which counts towards the write's peak as the result does to the read's."""
    idle = peak_mib()
    write(pieces(Random(0)))
    written = peak_mib()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak to what the process holds now
    result = read()
    peaks = {"idle_mib": idle, "write_peak_mib": written, "read_peak_mib": peak_mib()}
    return {"intact": result == pieces(Random(0)), **peaks}


def artifact(store, wait=lambda result: result):
    return round_trip(
        lambda random: random.randbytes(MIB - 1) * 250,
        lambda data: wait(store.artifacts.insert(make_artifact(), data)),
        lambda: wait(store.artifacts.read("file")),
    )


def async_artifact(_):
    url = sys.argv[2]
    store = (
        aio.create_memory_store()
        if url == "memory"
        else aio.create_database_store(aio.create_store_engine(url))
    )
    return artifact(store, asyncio.new_event_loop().run_until_complete)


def sixty_texts(random):
    return [random.randbytes(MIB // 2).hex() for _ in range(60)]


JOBS = {
    "refusals": refusals,
    "value": lambda store: round_trip(
        sixty_texts,
        lambda data: store.effects.save("key", data),
        lambda: store.effects.find_one("key").result,
    ),
    "checkpoint": lambda store: round_trip(
        sixty_texts,
        lambda data: store.checkpoints.save(make_checkpoint(messages=data)),
        lambda: store.checkpoints.find_one("run").messages,
    ),
    "artifact": artifact,
    "async-artifact": async_artifact,
}

if __name__ == "__main__":
    job, url = sys.argv[1:]
    store = create_memory_store() if url == "memory" else create_database_store(create_store_engine(url))
    store.runs.insert(make_run())
    print(json.dumps(JOBS[job](store), indent=1))
