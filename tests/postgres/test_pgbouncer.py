"""The store behind PgBouncer in transaction mode, where it does not keep prepared statements."""

from functools import partial

import pytest

from chamvi_store_db import create_store_engine, migrate_store
from chamvi_store_db.migrations.runner import history
from chamvi_store_db.testing import StoreContract
from chamvi_store_db.testing.contract import races
from chamvi_store_db.testing.contract.samples import AGENT, make_identity
from tests.conftest import clone
from tests.store import test_contract
from tests.support.faces import empty
from tests.support.operators import connect as connect_to
from tests.support.operators import engine_for
from tests.support.pgbouncer import PROGRAM, pgbouncer
from tests.support.tour import expected, tour

pytest_plugins = ["tests.support.clients"]
pytestmark = pytest.mark.skipif(not PROGRAM, reason="pgbouncer is not installed")


class TestThroughPgBouncer(test_contract.OnDatabase, StoreContract):
    @pytest.fixture(scope="class")
    @classmethod
    def url(cls, postgres):
        with clone(postgres, "empty") as direct, pgbouncer(postgres, direct) as url:
            yield url

    @pytest.fixture
    def engine(self, shared_engine, url):
        empty(engine_for(url), "public")  # the test's own SQL, which psycopg would prepare on a pool
        yield shared_engine
        assert shared_engine.pool.checkedout() == 0


def test_every_call_works(postgres, connect, empty_url):
    with pgbouncer(postgres, empty_url) as url:
        client = connect(url, schema="tenant")
        client.migrate()
        client.fill_pool()
        assert repr(tour(client.store)) == expected()


def test_replicas_migrate_at_once_and_leave_nothing_in_the_sessions(postgres, empty_url):
    with pgbouncer(postgres, empty_url) as url, postgres.connect() as direct:
        engines = [create_store_engine(url) for _ in range(4)]
        applied = races.race(
            *(lambda engine=engine: migrate_store(engine, schema="tenant") for engine in engines)
        )
        assert sorted(applied) == [[], [], [], list(history())]
        assert direct.execute("SELECT * FROM pg_locks WHERE locktype = 'advisory'").fetchall() == []
        for engine in engines:
            with engine.connect() as connection:
                assert "tenant" not in connection.exec_driver_sql("SHOW search_path").scalar()
            engine.dispose()


def prepared(url):
    """How many statements the pooler's next session has."""
    with connect_to(url.render_as_string()) as connection:
        return connection.execute("SELECT count(*) FROM pg_prepared_statements").fetchone()[0]


def test_eight_callers_on_three_sessions_fail_no_call(postgres, connect, database_url):
    with pgbouncer(postgres, database_url) as url:
        store = connect(url).store

        def rounds(name):
            scope = store.conversations.resolve(make_identity(name))
            for n in range(10):
                store.state.set(AGENT, name, n)
                assert store.state.find_one(AGENT, name) == n
                store.conversations.reset(make_identity(name), keep_notes=True)
            return store.conversations.find_one(make_identity(name)).generation - scope.generation

        assert races.race(*(partial(rounds, str(n)) for n in range(8))) == [10] * 8


@pytest.mark.parametrize("path", ["sync"])
def test_no_statement_is_lost_under_a_callers_transaction(postgres, connect, database_url):
    """One caller keeps one session, so it prepares. Then each of its transactions gets another."""
    with pgbouncer(postgres, database_url) as url:
        client = connect(url, pool_size=1)
        for _ in range(3):
            client.store.state.set(AGENT, "key", 0)
        assert prepared(url)
        with connect_to(url.render_as_string()) as other, other.transaction():
            for n in range(7):
                with client.engine.begin() as connection:
                    client.store.using(connection).state.set(AGENT, "key", n)
                with client.store.transaction() as outer, outer.transaction() as inner:
                    assert inner.state.find_one(AGENT, "key") == n


@pytest.mark.parametrize("path", ["sync"])
def test_clients_that_come_and_go_do_not_fill_a_session_with_statements(postgres, connect, database_url):
    with pgbouncer(postgres, database_url, size=1) as url:
        counts = []
        for n in range(4):
            store = connect(url).store
            for _ in range(3):
                store.state.set(AGENT, "key", n)
            counts.append(prepared(url))
        assert counts == counts[:1] * 4
