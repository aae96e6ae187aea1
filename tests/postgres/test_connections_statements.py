"""Statements that go together, the settings that they run under, and keeping them prepared."""

import pytest
from sqlalchemy import Integer, Text, bindparam, func, insert, literal, select, text
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session

from chamvi_store_db import SchemaError, create_database_store, create_store_engine
from chamvi_store_db.database.execution import wire
from chamvi_store_db.database.execution.statements import read, variants, write
from chamvi_store_db.database.planner import PLANNER_SETTINGS
from chamvi_store_db.database.sql import LOCKS, NOW, param
from chamvi_store_db.testing.contract.samples import AGENT, START, TTL

pytest_plugins = ["tests.support.clients"]

ADD = write(lambda: insert(LOCKS).values(key=param(LOCKS.c.key), owner="me", expires_at=NOW))
COUNT = read(lambda: select(func.count()).select_from(LOCKS))
WAIT = read(lambda: select(func.pg_advisory_xact_lock(literal(1)).is_(None)))
SETTING = read(lambda: select(func.current_setting(bindparam("name", type_=Text))))
SERIALIZABLE = {"connect_args": {"options": "-c default_transaction_isolation=serializable"}}


def add(key):
    return ADD, {"key": key, "now": START}


def executor_of(client):
    return (client.native._sync if client.is_async else client.native)._executor


def prepared(engine):
    with engine.connect() as connection:
        query = "SELECT name, prepare_time FROM pg_prepared_statements WHERE name ~ '^chamvi'"
        return set(connection.connection.execute(query, prepare=False))


def test_statements_go_together_in_one_round_trip_and_each_has_a_new_snapshot(
    connect, proxy, database_url, store, admin, background
):
    client = connect(proxy.url(database_url), **SERIALIZABLE)
    client.fill_pool(1)
    admin.execute("SELECT pg_advisory_lock(1)")
    before, calls = proxy.round_trips, [(COUNT, {}), (WAIT, {}), add("mine"), (COUNT, {})]
    together = background(client.call, lambda: executor_of(client).run_together(*calls))
    admin.await_waiter()
    store.locks.acquire("theirs", "owner", TTL)
    admin.execute("SELECT pg_advisory_unlock(1)")
    assert together.result() == [[(0,)], [(False,)], [], [(2,)]]
    assert proxy.round_trips - before == 1


@pytest.mark.parametrize("padding", [0, 100_000], ids=["small", "large"])
def test_statements_that_go_together_are_stored_whole_or_not_at_all(connect, admin, padding):
    client = connect()
    executor = executor_of(client)
    pad = read(lambda: select(func.length(bindparam("text", type_=Text)))), {"text": "x" * padding}

    def work():
        with pytest.raises(IntegrityError):
            executor.run_together(add("a"), pad, add("a"))
        assert executor.run_together(add("a"), pad, add("a"), unless_duplicate=True) is None
        with executor.transaction() as inside:
            inside.run(*add("kept"))
            assert inside.run_together(add("b"), pad, add("kept"), unless_duplicate=True) is None
            assert inside.run_together(add("c"), (COUNT, {}), unless_duplicate=True) == [[], [(2,)]]
        assert executor.run_together(add("d"), pad) == [[], [(padding,)]]

    client.call(work)
    assert admin.value("SELECT array_agg(key ORDER BY key) FROM chamvi_locks") == ["c", "d", "kept"]


def test_statements_run_under_the_planners_settings_and_a_callers_transaction_keeps_its_own(store, engine):
    def seen_by(executor):
        return {name: executor.value(SETTING, {"name": name}) for name in PLANNER_SETTINGS}

    assert seen_by(store._executor) == store._executor.transact(seen_by) == PLANNER_SETTINGS
    with store.transaction() as view:
        with pytest.raises(KeyError), view.transaction():
            raise KeyError
        assert seen_by(view._executor) == PLANNER_SETTINGS
    with engine.connect() as connection:
        everything = text("SELECT name, setting FROM pg_settings")
        outside = connection.execute(everything).all()
        connection.execute(
            text("SET LOCAL plan_cache_mode = force_custom_plan; SET LOCAL lock_timeout = '1h'")
        )
        inside = connection.execute(everything).all()
        assert seen_by(store.using(connection)._executor) == PLANNER_SETTINGS
        assert connection.execute(everything).all() == inside
        connection.commit()
        assert connection.execute(everything).all() == outside


def test_a_callers_transaction_that_the_store_begins_has_the_callers_characteristics(store, engine):
    options = {"isolation_level": "SERIALIZABLE", "postgresql_readonly": True, "postgresql_deferrable": True}
    with engine.execution_options(**options).connect() as connection:
        store.using(connection).runs.find_one("run")
        names = "isolation", "read_only", "deferrable"
        assert [connection.scalar(text(f"SHOW transaction_{name}")) for name in names] == [
            "serializable",
            "on",
            "on",
        ]


def test_statements_stay_prepared_when_the_application_rolls_back(store, engine):
    for _ in range(2):
        store.state.set(AGENT, "key", 1)
    before = prepared(engine)
    with Session(engine) as session:
        for _ in range(8):  # until psycopg has prepared it
            session.execute(text("SELECT 1"))
    assert prepared(engine) == before != set()
    with engine.connect() as connection:
        assert connection.scalar(text("SELECT count(*) FROM pg_prepared_statements")) == len(before)


@pytest.mark.parametrize("where", ["alone", "transaction", "using"])
def test_no_call_fails_after_the_application_has_dropped_every_statement(connect, admin, where):
    client = connect(pool_size=1)
    store = client.native._sync if client.is_async else client.store

    def work(n):
        with client.engine.begin() as connection:
            if where == "using":
                store.using(connection).state.set(AGENT, f"before {n}", n)
            connection.execute(text("DEALLOCATE ALL"))
            if where == "using":
                return store.using(connection).state.set(AGENT, "key", n)
        if where == "alone":
            return store.state.set(AGENT, "key", n)
        with store.transaction() as view:
            return view.state.set(AGENT, "key", n)

    for n in range(4):
        client.call(lambda n=n: work(n))
        assert admin.value("SELECT value FROM chamvi_kv WHERE key = 'key'") == n
    assert admin.value("SELECT count(*) FROM chamvi_kv") == (5 if where == "using" else 1)
    assert admin.sessions() == 1


def test_a_connection_keeps_a_bounded_number_of_statements_and_the_busiest_of_them(store, engine):
    numbered = variants(reads=True)(lambda n: select(literal(n, Integer)))
    for _ in range(2):
        store.state.find_one(AGENT, "key")
    busiest = prepared(engine)
    for n in range(wire.MOST_PREPARED + 150):
        assert store._executor.value(numbered(n), {}) == n
        if n % 100 == 0:
            store.state.find_one(AGENT, "key")
    assert busiest < prepared(engine)
    assert wire.MOST_PREPARED * 0.9 <= len(prepared(engine)) <= wire.MOST_PREPARED


def test_a_statement_that_could_not_be_prepared_is_prepared_later(store, admin):
    store.state.find_one(AGENT, "key")
    admin.execute("ALTER TABLE chamvi_locks RENAME TO elsewhere")
    with pytest.raises(SchemaError):
        store.locks.acquire("key", "owner", TTL)
    admin.execute("ALTER TABLE elsewhere RENAME TO chamvi_locks")
    with store.transaction() as view:
        assert view.locks.acquire("key", "owner", TTL)


def test_an_engine_that_prepares_nothing_is_obeyed(database_url):
    engine = create_store_engine(database_url, connect_args={"prepare_threshold": None})
    for _ in range(3):
        create_database_store(engine).state.set(AGENT, "key", 1)
    assert prepared(engine) == set()
    engine.dispose()
