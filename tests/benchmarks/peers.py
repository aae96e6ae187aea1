"""Whole runs and single calls against LangGraph, DBOS, a plain ORM port and bare psycopg."""

import asyncio
import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from datetime import UTC, datetime
from functools import partial
from typing import NamedTuple

import psycopg
from dbos import DBOS, SetWorkflowID
from langgraph.store.postgres import AsyncPostgresStore, PostgresStore
from sqlalchemy import create_engine
from sqlalchemy.dialects.postgresql import insert
from sqlalchemy.orm import Session

import chamvi_store_db.asyncio as aio
from chamvi_store_db import Step, create_database_store, create_store_engine
from chamvi_store_db.models import StateModel
from tests.benchmarks import langgraph_peer as langgraph
from tests.benchmarks.harness import (
    duration,
    libpq,
    medians,
    new_database,
    new_store,
    table,
    unique,
    wal_bytes,
)
from tests.benchmarks.workload import agent_run, flat, start, transcript

DELTAS = "LangGraph delta channel"
SMALL = {"plan": "pro", "seats": 3, "tags": ["early", "eu"]}


class Result(NamedTuple):
    work: str
    against: str
    ours: float
    theirs: float
    target: float | None = None
    unit: object = duration

    def cells(self):
        ratio = self.theirs / self.ours
        target = "" if self.target is None else f"{self.target}x{'' if ratio >= self.target else ' MISSED'}"
        return self.work, self.against, self.unit(self.ours), self.unit(self.theirs), f"{ratio:.2f}x", target


def megabytes(size):
    return f"{size / 1e6:.3g} MB"


def whole_runs(server, store, url):
    plain_url, lz4_url = new_database(server), new_database(server)
    with psycopg.connect(libpq(lz4_url), autocommit=True) as connection:
        connection.execute(f"ALTER DATABASE {connection.info.dbname} SET default_toast_compression = lz4")
    with langgraph.saver(plain_url) as plain, langgraph.saver(lz4_url) as lz4:
        for count, target, rounds in ((25, 2, 41), (200, 5, 9)):
            turns = transcript(count, seed=count)
            peers = {
                "LangGraph": langgraph.Peer(plain, turns),
                "LangGraph, server set to lz4": langgraph.Peer(lz4, turns),
                DELTAS: langgraph.Peer(plain, turns, langgraph.Deltas),
            }
            ours = {
                "ours": partial(agent_run, store, turns),
                "appending": partial(agent_run, store, turns, True),
            }
            sides = ours | {name: peer.run for name, peer in peers.items()}
            times = medians(sides, rounds=rounds, warm=200 // count)
            ids = {name: side() for name, side in sides.items()}
            for name in ours:
                assert store.checkpoints.find_one(ids[name]).messages == flat(turns)
                assert [step.output for step in store.steps.find(ids[name])] == flat(turns)
            work = f"{count}-turn run"
            for name, peer in peers.items():
                assert peer.messages(ids[name]) == flat(turns)
                yield Result(work, name, times["ours"], times[name], target if name == "LangGraph" else None)
            yield Result(f"{work}, `CheckpointAppend`", DELTAS, times["appending"], times[DELTAS])
            if count == 200:
                wal = {name: wal_bytes(server, side) for name, side in sides.items()}
                for name, least in (("LangGraph", 15), (DELTAS, None)):
                    yield Result("WAL of the 200-turn run", name, wal["ours"], wal[name], least, megabytes)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                times = process.submit(load_elsewhere, url, plain_url, ids, flat(turns)).result()
            work = f"Load {len(json.dumps(flat(turns))) // 1000} KB in a new process"
            yield Result(work, "LangGraph", times["ours"], times["snapshot"], 1.5 if count == 25 else None)
            yield Result(work, DELTAS, times["ours"], times["deltas"])


def load_elsewhere(url, peer_url, ids, expected):
    store = create_database_store(create_store_engine(url))
    with langgraph.saver(peer_url) as saver:
        sides = {
            "ours": lambda: store.checkpoints.find_one(ids["ours"]).messages,
            "snapshot": partial(langgraph.load_snapshot, saver, ids["LangGraph"]),
            "deltas": partial(langgraph.load_deltas, saver, ids[DELTAS]),
        }
        assert all(side() == expected for side in sides.values())
        return medians(sides, calls=20)


def workflows(server, store):
    outputs = flat(transcript(5, seed=10))
    DBOS(config={"name": "bench", "system_database_url": libpq(new_database(server)), "log_level": "ERROR"})

    @DBOS.step()
    def step(index):
        return outputs[index]

    @DBOS.workflow()
    def workflow():
        for index in range(len(outputs)):
            step(index)
        return "done"

    def theirs():
        # Called directly, its fastest form: through its queue it would also wait for a poll.
        with SetWorkflowID(id := unique("workflow")):
            workflow()
        return id

    def ours():
        run = start(store)
        for index, output in enumerate(outputs):
            now = datetime.now(UTC)
            done = Step(
                run_id=run.id, index=index, kind="tool", started_at=now, finished_at=now, output=output
            )
            store.queue.record_progress(run, steps=[done])
        return store.queue.finish(run, "completed", output="done").id

    DBOS.launch()
    try:
        times = medians({"ours": ours, "theirs": theirs}, rounds=41, calls=3)
        assert [done["output"] for done in DBOS.list_workflow_steps(theirs())] == outputs
        assert [done.output for done in store.steps.find(ours())] == outputs
    finally:
        DBOS.destroy()
    yield Result("10-step run, enqueue to completed", "DBOS", times["ours"], times["theirs"], 2)


def small_calls(server, store, url):
    engine = create_engine(url)

    def orm_write():
        with Session(engine) as session, session.begin():
            statement = insert(StateModel).values(agent="a", key="orm", value=SMALL)
            replaced = {"value": statement.excluded.value}
            session.execute(statement.on_conflict_do_update(index_elements=["agent", "key"], set_=replaced))

    def orm_read():
        with Session(engine) as session:
            return session.get(StateModel, ("a", "orm")).value

    upsert = "INSERT INTO chamvi_kv VALUES (%s, %s, %s) "
    upsert += "ON CONFLICT (agent, key) DO UPDATE SET value = excluded.value"
    select = "SELECT value FROM chamvi_kv WHERE agent = %s AND key = %s"
    peer_url = libpq(new_database(server))
    with (
        psycopg.connect(libpq(url), autocommit=True) as bare,
        PostgresStore.from_conn_string(peer_url) as peer,
    ):
        peer.setup()
        peer.put(("a",), "key", SMALL)
        writes = {
            "ours": lambda: store.state.set("a", "key", SMALL),
            "a plain ORM port": orm_write,
            "bare psycopg": lambda: bare.execute(upsert, ["a", "bare", json.dumps(SMALL)]),
        }
        reads = {
            "ours": lambda: store.state.find_one("a", "key"),
            "LangGraph's store": lambda: peer.get(("a",), "key").value,
            "a plain ORM port": orm_read,
            "bare psycopg": lambda: bare.execute(select, ["a", "bare"]).fetchone()[0],
        }
        for work, sides, targets in (
            ("`state.set`", writes, (2.5, 0.8)),
            ("`state.find_one`", reads, (2, 3, 0.55)),
        ):
            times = medians(sides, rounds=41, calls=50)
            for name, target in zip(list(sides)[1:], targets, strict=True):
                yield Result(work, name, times["ours"], times[name], target)
        assert all(side() == SMALL for side in reads.values())
    engine.dispose()
    yield async_reads(url, peer_url)


def async_reads(url, peer_url):
    calls, engine = 50, aio.create_store_engine(url)
    store, opening = aio.create_database_store(engine), AsyncPostgresStore.from_conn_string(peer_url)

    async def ours():
        for _ in range(calls):
            assert await store.state.find_one("a", "key") == SMALL

    async def theirs():
        for _ in range(calls):
            assert (await peer.aget(("a",), "key")).value == SMALL

    with asyncio.Runner() as runner:
        peer = runner.run(opening.__aenter__())
        times = medians(
            {"ours": lambda: runner.run(ours()), "theirs": lambda: runner.run(theirs())}, rounds=41
        )
        runner.run(opening.__aexit__(None, None, None))
        runner.run(engine.dispose())
    return Result(
        "`state.find_one`, async", "LangGraph's store", times["ours"] / calls, times["theirs"] / calls, 1.5
    )


def main(server):
    results = []

    def measure():
        with new_store(server) as (store, engine):
            url = engine.url.render_as_string(hide_password=False)
            for part in (
                whole_runs(server, store, url),
                workflows(server, store),
                small_calls(server, store, url),
            ):
                for result in part:
                    results.append(result)
                    yield result.cells()

    table("Against peers", ("Work", "Against", "Ours", "Theirs", "Ratio", "Target"), measure())
    return results
