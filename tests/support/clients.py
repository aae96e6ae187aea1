"""Fixtures for the tests of faults. Load them with `pytest_plugins`."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import timedelta

import pytest
from sqlalchemy import create_engine, event, make_url
from sqlalchemy.ext.asyncio import create_async_engine
from sqlalchemy.util import greenlet_spawn

import chamvi_store_db
from chamvi_store_db import asyncio as aio
from chamvi_store_db.models import metadata
from chamvi_store_db.testing import ManualClock
from chamvi_store_db.testing.contract.samples import START
from tests.support.faces import Blocking, loop_thread
from tests.support.operators import wait_until
from tests.support.proxy import Proxy

# A listener on the engine has each statement pass through SQLAlchemy's `Connection`.
PATHS = ["sync", "sync observed", "async", "async observed"]


class Client:
    """An application with an engine and a store, whose calls block even if they are async underneath."""

    def __init__(self, stack, path, url, *, schema=None, plain=False, timeout=None, **options):
        self.clock, self.schema, self.is_async = ManualClock(START), schema, path.startswith("async")
        self.face = aio if self.is_async else chamvi_store_db
        self.wait = stack.enter_context(loop_thread()) if self.is_async else lambda result: result
        create = create_async_engine if self.is_async else create_engine
        self.given = (create if plain else self.face.create_store_engine)(url, **options)
        self.engine = self.given.sync_engine if self.is_async else self.given
        stack.callback(self.call, self.engine.dispose)
        if path.endswith("observed"):
            event.listen(self.engine, "before_cursor_execute", lambda *arguments: None)
        limit = {} if timeout is None else {"timeout": timedelta(seconds=timeout)}
        self.native = self.face.create_database_store(self.given, clock=self.clock, schema=schema, **limit)
        self.store = Blocking(self.native, self.wait) if self.is_async else self.native

    def call(self, function):
        """Runs code that uses `engine`."""
        return self.wait(greenlet_spawn(function)) if self.is_async else function()

    def migrate(self):
        return self.wait(self.face.migrate_store(self.given, schema=self.schema))

    def own(self, work):
        """Runs the application's own `work(connection)`."""

        def run():
            with self.engine.connect() as connection:
                return work(connection)

        return self.call(run)

    def fill_pool(self, size=3):
        def run():
            for connection in [self.engine.connect() for _ in range(size)]:
                connection.close()

        self.call(run)


class Admin:
    """A superuser's view of one database, from outside the store."""

    def __init__(self, connection):
        self.connection, self.execute = connection, connection.execute

    def value(self, query):
        return self.execute(query).fetchone()[0]

    def sessions(self, where="true", select="*"):
        """How many other clients of this database match."""
        others = "datname = current_database() AND pid <> pg_backend_pid() AND backend_type ~ '^client'"
        return self.value(f"SELECT count({select}) FROM pg_stat_activity WHERE {others} AND {where}")

    def await_waiter(self):
        wait_until(lambda: self.sessions("wait_event_type = 'Lock'"))

    def terminate(self):
        self.sessions(select="pg_terminate_backend(pid)")
        wait_until(lambda: not self.sessions())

    def rows(self):
        """Every row of the store as text, after its table's name."""
        tables = (f"SELECT '{table} ' || t::text FROM {table} t" for table in metadata.tables)
        return sorted(row for (row,) in self.execute(" UNION ALL ".join(tables)))


@pytest.fixture(params=PATHS)
def path(request):
    return request.param


@pytest.fixture
def connect(path, database_url):
    """Makes a `Client`, on each path in turn."""
    with ExitStack() as stack:
        yield lambda url=database_url, **options: Client(stack, path, url, **options)


@pytest.fixture
def admin(postgres, database_url):
    with postgres.connect(make_url(database_url).database) as connection:
        connection.prepare_threshold = None
        yield Admin(connection)


@pytest.fixture
def proxy(postgres):
    with Proxy(postgres) as proxy:
        yield proxy


@pytest.fixture
def proxied(connect, proxy, database_url):
    return connect(proxy.url(database_url))


@pytest.fixture
def background():
    """Starts a call in a thread, and gives its future."""
    with ThreadPoolExecutor(8) as pool:
        yield pool.submit
