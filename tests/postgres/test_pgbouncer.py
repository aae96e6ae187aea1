"""The store behind PgBouncer in transaction mode, with no support for prepared statements."""

from typing import ClassVar

import pytest
from sqlalchemy.exc import DBAPIError

from chamvi_store_db import create_store_engine, migrate_store
from chamvi_store_db.migrations.runner import history
from chamvi_store_db.testing import StoreContract
from chamvi_store_db.testing.contract import races
from chamvi_store_db.testing.contract.samples import AGENT
from tests.conftest import clone
from tests.store import test_contract
from tests.support.pgbouncer import PROGRAM, pgbouncer
from tests.support.tour import expected, tour

pytest_plugins = ["tests.support.clients"]
pytestmark = pytest.mark.skipif(not PROGRAM, reason="pgbouncer is not installed")

UNPREPARED = {"connect_args": {"prepare_threshold": None}}


class TestThroughPgBouncer(test_contract.OnDatabase, StoreContract):
    engine_options: ClassVar = UNPREPARED

    @pytest.fixture(scope="class")
    @classmethod
    def url(cls, postgres):
        with clone(postgres, "empty") as direct, pgbouncer(postgres, direct) as url:
            yield url


def test_every_call_works_with_the_setting(postgres, connect, empty_url):
    with pgbouncer(postgres, empty_url) as url:
        client = connect(url, schema="tenant", **UNPREPARED)
        client.migrate()
        client.fill_pool()
        assert repr(tour(client.store)) == expected()


def test_replicas_migrate_at_once_without_the_setting_and_leave_nothing_in_the_sessions(postgres, empty_url):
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


def test_without_the_setting_the_error_names_it_and_no_client_runs_anothers_statement(
    postgres, connect, database_url, store
):
    """Each client prepares its first statement in one session, and is then given the other."""
    store.state.set(AGENT, "kept", 1)
    with pgbouncer(postgres, database_url, size=2) as url:
        reader, deleter, other = (
            connect(url).store,
            connect(url).store,
            create_store_engine(url, **UNPREPARED),
        )

        def warm(call):
            for _ in range(7):
                call(AGENT, "absent")

        with other.connect() as first, other.connect() as second:
            first.exec_driver_sql("SELECT 1")
            warm(reader.state.find_one)
            second.exec_driver_sql("SELECT 1")
            first.rollback()
            warm(deleter.state.delete)
            with pytest.raises(DBAPIError, match='"prepare_threshold": None'):
                reader.state.find_one(AGENT, "kept")
        other.dispose()
    assert store.state.find_one(AGENT, "kept") == 1
