from contextlib import ExitStack

import pytest

import chamvi_store_db as db
from chamvi_store_db import asyncio as aio
from tests.conftest import clone
from tests.support.faces import empty, loop_thread
from tests.worker.rig import Rig


@pytest.fixture(scope="module")
def on_loop():
    with loop_thread() as wait:
        yield wait


@pytest.fixture(scope="module")
def engines(postgres, on_loop):
    """A sync and an async engine on one database, which the module's tests empty and share."""
    with clone(postgres, "migrated") as url, ExitStack() as stack:
        engine, async_engine = db.create_store_engine(url), aio.create_store_engine(url)
        stack.callback(engine.dispose)
        stack.callback(lambda: on_loop(async_engine.dispose()))
        yield engine, async_engine


@pytest.fixture(params=["sync", "async"])
def face(request):
    return request.param


@pytest.fixture(params=["memory", "database"])
def new_rig(request, face, on_loop):
    """Makes a rig on an empty store. With no clock, that keeps real time."""
    api, wait = (aio, on_loop) if face == "async" else (db, None)

    def make(**options):
        if request.param == "memory":
            return Rig(api.create_memory_store(**options), wait)
        engine, async_engine = request.getfixturevalue("engines")
        empty(engine)
        return Rig(api.create_database_store(async_engine if wait else engine, **options), wait)

    return make


@pytest.fixture
def rig(new_rig, clock):
    return new_rig(clock=clock)
