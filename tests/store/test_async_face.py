"""The async face has all that the sync one has, under the same names, and uses no thread."""

import asyncio
import inspect
import subprocess
import sys
import threading
import typing

import pytest
from sqlalchemy.util import await_only, greenlet_spawn

import chamvi_store_db as db
from chamvi_store_db import asyncio as aio
from chamvi_store_db.testing import ManualClock
from chamvi_store_db.testing.contract.samples import START
from tests.support import tour
from tests.support.faces import Blocking
from tests.support.operators import ROOT

ENTRY_POINTS = [name for name in db.__all__ if name.endswith(("_store", "_engine", "_migrations"))]
NOT_AWAITED = {
    "create_database_store",
    "create_memory_store",
    "create_store_engine",
    "using",
    "transaction",
    "steps.follow",
}
OWN_TYPES = {"engine", "connection_or_session", "is_settled"}
"""The parameters whose types are meant to differ."""


def methods(target, prefix=""):
    for name, part in inspect.getmembers(target):
        if not name.startswith("_") and name != "clock":
            yield from [(prefix + name, part)] if callable(part) else methods(part, f"{name}.")


def shape(name, function):
    types = typing.get_type_hints(function)
    if name in NOT_AWAITED:
        del types["return"]
    parameters = inspect.signature(function).parameters.values()
    return (
        [(each.name, each.kind, each.default) for each in parameters],
        {key: kind for key, kind in types.items() if key not in OWN_TYPES},
    )


def assert_alike(sync, awaitable):
    assert awaitable.keys() == sync.keys()
    for name, function in awaitable.items():
        assert shape(name, function) == shape(name, sync[name]), name
        assert inspect.iscoroutinefunction(function) == (name not in NOT_AWAITED), name


def test_the_checked_in_face_is_what_the_generator_writes():
    done = subprocess.run(
        [sys.executable, "-m", "tests.support.generate_async", "--check"], cwd=ROOT, capture_output=True
    )
    assert done.returncode == 0, done.stderr.decode()


def test_the_five_entry_points_are_alike():
    assert len(ENTRY_POINTS) == 5
    assert set(ENTRY_POINTS) <= set(aio.__all__)
    assert_alike(*({name: getattr(api, name) for name in ENTRY_POINTS} for api in (db, aio)))


def test_the_memory_stores_are_alike():
    assert_alike(*(dict(methods(api.create_memory_store())) for api in (db, aio)))


def test_the_database_stores_are_alike(postgres):
    stores = [api.create_database_store(api.create_store_engine(postgres.url())) for api in (db, aio)]
    sync, awaitable = (dict(methods(store)) for store in stores)
    assert sync.keys() == tour.public_methods() | tour.BLOCKING | {"using", "transaction"}
    assert_alike(sync, awaitable)


@pytest.mark.parametrize("route", ["memory", "database", "transaction"])
def test_no_call_uses_a_thread(empty_url, monkeypatch, route):
    def visit(store):
        return greenlet_spawn(tour.tour, Blocking(store, await_only))

    async def main():
        engine, clock = aio.create_store_engine(empty_url), ManualClock(START)
        try:
            assert await aio.pending_migrations(engine) == await aio.migrate_store(engine)
            store = aio.create_database_store(engine, clock=clock)
            if route == "transaction":
                async with store.transaction() as view:
                    return await visit(view)
            return await visit(store if route == "database" else aio.create_memory_store(clock=clock))
        finally:
            await engine.dispose()

    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", lambda thread: pytest.fail(f"{thread} was started"))
        results = asyncio.run(main())
    assert {name for name, _ in results} == tour.public_methods()
    assert repr(results) == tour.expected()
