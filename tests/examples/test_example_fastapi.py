"""docs/examples/fastapi_service.py, against PostgreSQL."""

import asyncio
import runpy
import threading
from datetime import timedelta
from functools import partial

import pytest
from fastapi.testclient import TestClient

from chamvi_store_db.testing.contract.samples import TTL, make_run
from tests.support.operators import ROOT, sql, wait_until

create_app = runpy.run_path(ROOT / "docs/examples/fastapi_service.py")["create_app"]
SOON = timedelta(milliseconds=2)
SESSIONS = "FROM pg_stat_activity WHERE application_name = 'service' AND datname = current_database()"


@pytest.fixture
def database_url(empty_url, monkeypatch):
    """Not migrated: the service does that."""
    monkeypatch.setenv("DATABASE_URL", f"{empty_url}&application_name=service")
    return empty_url


@pytest.fixture
def service(database_url):
    return lambda **options: TestClient(create_app(poll=SOON, **options))


def deliver(client, id="event"):
    response = client.post("/webhook", json={"id": id, "text": "hello"})
    assert response.status_code == 202
    return response.json()


def outcome(client, delivery):
    read = partial(client.get, f"/runs/{delivery['run_id']}")
    wait_until(lambda: read().json()["status"] in ("completed", "failed"))
    return read().json()


def test_a_webhook_that_is_delivered_twice_is_answered_once(service, store):
    with service() as client:
        first, second = deliver(client), deliver(client)
        assert (first["duplicate"], second) == (False, {"run_id": first["run_id"], "duplicate": True})
        assert outcome(client, first) == {"status": "completed", "output": "You said: hello"}
    assert store.runs.find().total == 1


def test_bad_requests_are_the_clients_errors(service):
    with service() as client:
        assert client.post("/webhook", json={"id": "x" * 513, "text": ""}).status_code == 422
        assert client.get("/runs/%00").status_code == 404


@pytest.mark.parametrize(("failures", "status"), [(4, "completed"), (5, "failed")])
def test_a_model_that_fails_gets_five_attempts(service, failures, status):
    calls = []

    async def model(text):
        calls.append(text)
        if len(calls) <= failures:
            raise OSError

    with service(model=model) as client:
        assert outcome(client, deliver(client))["status"] == status
    assert len(calls) == 5


def test_the_purge_comes_round_again(service, store, clock, database_url):
    """The fixture's clock is decades behind, so what it writes has expired."""
    with service(purge_every=SOON):
        for id in ("first", "second"):
            store.locks.acquire(id, "owner", TTL)
            store.runs.insert(make_run(id, status="completed", finished_at=clock.now()))
            wait_until(
                lambda: not sql(database_url, "SELECT FROM chamvi_locks UNION ALL SELECT FROM chamvi_runs")
            )


def test_the_worker_goes_on_after_its_connections_are_cut(service, database_url, store):
    with service():
        sql(database_url, f"SELECT pg_terminate_backend(pid, 10000) {SESSIONS}")
        store.queue.enqueue(make_run())
        wait_until(lambda: store.runs.find_one("run").status == "completed")


def test_shutdown_finishes_the_run_in_hand_takes_no_other_and_closes_its_connections(
    service, store, database_url
):
    thinking, leaving = threading.Event(), threading.Event()

    async def model(text):
        thinking.set()
        await asyncio.to_thread(leaving.wait)
        await asyncio.sleep(0.5)  # in which the shutdown begins

    with service(model=model) as client:
        deliver(client, "first"), deliver(client, "second")
        assert thinking.wait(60)
        assert sql(database_url, f"SELECT {SESSIONS}")
        leaving.set()
    assert [run.status for run in store.runs.find().data] == ["completed", "queued"]
    wait_until(lambda: not sql(database_url, f"SELECT {SESSIONS}"))
