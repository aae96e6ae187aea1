"""A throwaway PostgreSQL for each test process, and a fresh database for each test."""

import itertools
from contextlib import contextmanager

import pytest
from pytest_postgresql.janitor import DatabaseJanitor

import chamvi_store_db
from chamvi_store_db.engine import create_store_engine
from chamvi_store_db.migrations import migrate_store
from chamvi_store_db.testing import ManualClock
from chamvi_store_db.testing.postgres import Postgres

# Before any test imports a part of them.
pytest_plugins = ["chamvi_store_db.testing.contract.suite", "tests.support.clients"]

FAST = {"fsync": "off", "full_page_writes": "off", "max_connections": 200}
numbers = itertools.count()


def human_locale(connection):
    """The options for a database that does not sort by code point, so that a missing COLLATE "C" shows."""
    collations = {name for (name,) in connection.execute("SELECT collname FROM pg_collation")}
    if "en-US-x-icu" in collations and connection.info.server_version >= 150000:
        return "LOCALE_PROVIDER icu ICU_LOCALE 'en-US'"
    # PostgreSQL 14 has no ICU databases, and the embedded server has no ICU.
    names = [name for name in ("en_US.utf8", "en_US.UTF-8", "C.utf8", "C.UTF-8") if name in collations]
    return f"LOCALE '{names[0]}'" if names else ""


@pytest.fixture(scope="session")
def postgres():
    """The server, with the template databases `empty` and `migrated`. It also listens on loopback."""
    with Postgres(FAST, tcp=True) as server:
        with server.connect() as connection:
            server.create_database("empty", f"TEMPLATE template0 {human_locale(connection)}")
        engine = create_store_engine(server.create_database("migrated", "TEMPLATE empty"))
        migrate_store(engine)
        engine.dispose()
        yield server


@contextmanager
def clone(server, template):
    """The URL of a copy of a template database, which is dropped afterwards."""
    name = f"test_{next(numbers)}"
    with DatabaseJanitor(
        user=server.user, host=str(server.folder), port=server.port, dbname=name, template_dbname=template
    ):
        yield server.url(name)


@pytest.fixture
def empty_url(postgres):
    with clone(postgres, "empty") as url:
        yield url


@pytest.fixture
def database_url(postgres):
    with clone(postgres, "migrated") as url:
        yield url


@pytest.fixture
def engine(database_url):
    engine = create_store_engine(database_url)
    yield engine
    engine.dispose()


@pytest.fixture
def clock():
    return ManualClock()


@pytest.fixture
def store(engine, clock):
    return chamvi_store_db.create_database_store(engine, clock=clock)


@pytest.fixture(params=["memory", "database"])
def any_store(request, clock):
    if request.param == "memory":
        return chamvi_store_db.create_memory_store(clock=clock)
    return request.getfixturevalue("store")
