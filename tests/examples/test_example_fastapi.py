"""docs/examples/fastapi_service.py, as a process under uvicorn, against PostgreSQL."""

import asyncio
import importlib
import json
import os
import re
import signal
import socket
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from itertools import islice

import httpx
import pytest
import uvicorn

from chamvi_store_db import create_database_store, current_job
from chamvi_store_db.testing.contract.samples import make_run
from tests.support.operators import ROOT, engine_for, sql, wait_until
from tests.support.processes import context

PATH = ROOT / "docs/examples/fastapi_service.py"
SESSIONS = "FROM pg_stat_activity WHERE application_name = 'service' AND datname = current_database()"
STEPS = ["triage", "research", "research", "Send this reply?"]


def serve(url, listener, calls, stalls_on):
    """The example as it is, with a model that lists its calls in a file, and never answers some."""
    os.environ["DATABASE_URL"] = f"{url}&application_name=service"
    sys.path.insert(0, str(PATH.parent))
    service = importlib.import_module(PATH.stem)
    answer = service.model

    async def model(prompt):
        with calls.open("a") as file:
            print(current_job().run.priority, prompt, file=file)
        while stalls_on and re.match(stalls_on, prompt) and not calls.with_suffix(".go").exists():
            await asyncio.sleep(0.3)
        return await answer(prompt)

    service.model = model
    uvicorn.Server(uvicorn.Config(service.app, log_level="error", timeout_keep_alive=600)).run([listener])


class Desk:
    def __init__(self, stack, url, folder):
        self.stack, self.url, self.calls = stack, url, folder / "calls"
        self.calls.touch()
        self.store = create_database_store(engine_for(url))

    def start(self, stalls_on=None):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.process = context.Process(target=serve, args=(self.url, listener, self.calls, stalls_on))
            self.process.start()
            self.stack.callback(self.process.join)
            self.stack.callback(self.process.kill)
            address = f"http://127.0.0.1:{listener.getsockname()[1]}"
        self.http = self.stack.enter_context(httpx.Client(base_url=address, timeout=120, trust_env=False))
        assert self.http.get("/runs/unknown").status_code == 404

    def deliver(self, id, **more):
        response = self.http.post("/webhook", json={"id": id, "text": f"ticket {id}", **more})
        assert response.status_code == 202
        return response.json()

    def read(self, run_id, wait=0):
        return self.http.get(f"/runs/{run_id}", params={"wait": wait}).json()

    def answer(self, run_id, answer):
        wait_until(lambda: self.read(run_id)["question"])
        body = {"approval_id": self.read(run_id)["question"]["approval_id"], "answer": answer}
        return self.http.post(f"/runs/{run_id}/answer", json=body).status_code

    def events(self, run_id, headers=None):
        """Each event's id and step."""
        with self.http.stream("GET", f"/runs/{run_id}/events", headers=headers) as response:
            assert response.headers["content-type"].startswith("text/event-stream")
            fields = {}
            for line in response.iter_lines():
                name, _, value = line.partition(": ")
                fields[name] = value
                if not line and "data" in fields:
                    yield int(fields["id"]), json.loads(fields.pop("data"))["step"]

    def prompts(self):
        return self.calls.read_text().splitlines()


@pytest.fixture
def desk(empty_url, tmp_path):
    """Its database is not migrated: the service does that."""
    with ExitStack() as stack:
        yield Desk(stack, empty_url, tmp_path)


def reply(id):
    return f"<Reply on <Topic of ticket {id}>>"


def test_the_service_is_under_80_lines():
    assert len(PATH.read_text().splitlines()) < 80


def test_killed_with_200_runs_in_flight_it_finishes_each_and_repeats_no_stored_step(desk):
    store = desk.store
    desk.start(stalls_on=r"Reply on .* \d")
    asked = desk.deliver("asked")["run_id"]
    wait_until(lambda: desk.read(asked)["question"])
    runs = {id: desk.deliver(id)["run_id"] for id in range(200)}
    wait_until(lambda: len(desk.prompts()) == 2 + 2 * 200)
    assert store.runs.find(agent="research", status="running", limit=0).total == 200
    assert list(islice(desk.events(runs[0]), 2)) == list(enumerate(STEPS[:2], 1))
    runs |= {id: desk.deliver(id, urgent=id == "urgent")["run_id"] for id in ("plain", "urgent")}
    assert desk.read(runs["urgent"], wait=0.05)["status"] == "queued"  # the worker has no room
    desk.process.kill()
    desk.process.join()
    assert desk.process.exitcode == -signal.SIGKILL

    # While it is down, its leases run out and two nights pass.
    sql(desk.url, "UPDATE chamvi_runs SET claim_expires_at = now() WHERE status = 'running'")
    now = datetime.now(UTC)
    store.state.set(
        "chamvi.cron", "nightly", {"schedule": "30 2 * * * UTC", "since": now - timedelta(days=2)}
    )
    store.runs.insert(make_run("old", status="completed", finished_at=now - timedelta(days=32)))
    before = len(desk.prompts())
    desk.start()

    assert desk.deliver(7) == {"run_id": runs[7], "duplicate": True}
    with ThreadPoolExecutor() as threads:
        events = threads.submit(list, desk.events(runs[0], {"Last-Event-ID": "2"}))
        waited = threads.submit(desk.read, runs[0], wait=100)
        assert {desk.answer(run_id, "yes") for run_id in runs.values()} == {204}
    assert events.result() == [(3, STEPS[2]), (4, STEPS[3])]
    assert waited.result() == {"status": "completed", "question": None, "output": reply(0), "error": None}
    assert {id: desk.read(run_id, 100)["output"] for id, run_id in runs.items()} == {
        id: reply(id) for id in runs
    }
    assert desk.answer(asked, "no") == 204
    assert (desk.read(asked, 100)["status"], desk.read(asked)["output"]) == ("completed", None)

    # Only the calls that the kill cut short were made again, and the urgent ticket was not kept behind.
    repeated = {prompt: count for prompt, count in Counter(desk.prompts()).items() if count > 1}
    assert repeated == {f"0 Reply on <Topic of ticket {id}>": 2 for id in range(200)}
    later = desk.prompts()[before:]
    urgent, plain = (store.runs.find_one(runs[id]) for id in ("urgent", "plain"))
    assert plain.created_at < urgent.created_at < urgent.started_at <= plain.started_at
    assert {"10 Topic of ticket urgent", "10 Reply on <Topic of ticket urgent>"} <= set(later)
    assert [store.runs.find(agent=name, limit=0).total for name in ("support", "research")] == [203, 203]

    wait_until(lambda: not store.runs.find_one("old"))
    assert store.runs.find(agent="nightly").total == 1


def test_bad_requests_are_the_clients_errors(desk):
    desk.start()
    http, run_id = desk.http, desk.deliver("event")["run_id"]
    assert http.post("/webhook", json={"id": "x" * 513, "text": ""}).status_code == 422
    assert [http.get(path).status_code for path in ("/runs/%00", "/runs/unknown/events")] == [404, 404]
    assert http.get(f"/runs/{run_id}/events", headers={"Last-Event-ID": "-1"}).status_code == 422
    assert http.get(f"/runs/{run_id}?wait=1e99").status_code == 422
    assert desk.answer(run_id, "maybe") == 422
    assert http.post(f"/runs/{run_id}/answer", json={"approval_id": "x", "answer": "no"}).status_code == 409


def test_it_outlives_cut_connections_and_at_shutdown_stores_the_step_in_hand(desk):
    desk.start(stalls_on="Topic of")
    sql(desk.url, f"SELECT pg_terminate_backend(pid, 10000) {SESSIONS}")
    run_id = desk.store.queue.submit("support", "a ticket").run_id
    wait_until(desk.prompts)
    desk.process.terminate()
    desk.process.join(1)
    assert desk.process.is_alive()
    desk.calls.with_suffix(".go").touch()
    desk.process.join(60)
    assert desk.process.exitcode in (0, -signal.SIGTERM)  # uvicorn raises the signal again
    assert desk.store.steps.find(run_id)[0].output == "<Topic of a ticket>"
    assert desk.store.runs.find(status="running").total == 0
