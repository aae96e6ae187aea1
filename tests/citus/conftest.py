"""Puts a distributed schema in place of the fixtures' database, so that other folders' tests run on it."""

import os
from contextlib import ExitStack

import psycopg
import pytest
from sqlalchemy import make_url

import chamvi_store_db as db
from chamvi_store_db import asyncio as aio
from tests.citus.cluster import distributed
from tests.support.clients import Admin
from tests.support.faces import empty
from tests.support.operators import wait_until
from tests.worker.conftest import face, on_loop, rig  # noqa: F401
from tests.worker.rig import Rig

CITUS_URL = os.environ.get("CITUS_URL")
collect_ignore_glob = [] if CITUS_URL else ["test_*.py"]


@pytest.fixture(scope="session")
def coordinator():
    engine = db.create_store_engine(CITUS_URL)
    yield engine
    engine.dispose()


@pytest.fixture(scope="session")
def tenant(coordinator):
    with distributed(coordinator) as schema:
        yield schema


@pytest.fixture(scope="session")
def tenant_url(tenant):
    url = make_url(CITUS_URL).update_query_dict({"options": f"-csearch_path={tenant}"})
    return url.render_as_string(hide_password=False)


@pytest.fixture
def database_url(coordinator, tenant, tenant_url):
    empty(coordinator, tenant)
    return tenant_url


class ClusterAdmin(Admin):
    def await_waiter(self):
        """A call waits for its lock on the node that has the tenant."""
        wait_until(lambda: self.value("SELECT count(*) FROM citus_lock_waits"))


@pytest.fixture
def admin(database_url):
    url = make_url(database_url).set(drivername="postgresql").render_as_string(hide_password=False)
    with psycopg.connect(url, autocommit=True, prepare_threshold=None) as connection:
        yield ClusterAdmin(connection)


@pytest.fixture(scope="module")
def engines(tenant_url, on_loop):  # noqa: F811
    with ExitStack() as stack:
        engine, async_engine = db.create_store_engine(tenant_url), aio.create_store_engine(tenant_url)
        stack.callback(engine.dispose)
        stack.callback(lambda: on_loop(async_engine.dispose()))
        yield engine, async_engine


@pytest.fixture
def new_rig(request, face, on_loop, engines, tenant):  # noqa: F811
    if getattr(request, "param", None) == "memory":
        pytest.skip("a case for the memory store")

    def make(**options):
        empty(engines[0], tenant)
        if face == "async":
            return Rig(aio.create_database_store(engines[1], **options), on_loop)
        return Rig(db.create_database_store(engines[0], **options))

    return make
