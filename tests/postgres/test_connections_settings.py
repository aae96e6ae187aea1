"""The application's settings change nothing for the store, and the store changes none of them."""

import json
import time
from contextlib import suppress
from functools import partial

import psycopg
import pytest
from psycopg.adapt import Loader
from psycopg.types.json import JsonbDumper, set_json_loads
from sqlalchemy import JSON, NullPool, StaticPool, event, literal, select
from sqlalchemy.exc import DBAPIError

from chamvi_store_db import ChamviError, SchemaError, TurnReady, ValidationError
from chamvi_store_db.testing.contract import races, samples
from chamvi_store_db.testing.contract.samples import AGENT, START, TICK, TTL, make_run
from tests.support.tour import expected, public_methods, tour

pytest_plugins = ["tests.support.clients"]

IDENTITY = samples.make_identity()


def session(*settings):
    return {"connect_args": {"options": " ".join(f"-c {setting}" for setting in settings)}}


ISOLATIONS = {
    "serializable engine": {"isolation_level": "SERIALIZABLE"},
    "serializable server": session("default_transaction_isolation=serializable"),
    "autocommit engine": {"isolation_level": "AUTOCOMMIT"},
    "autocommit option": {"execution_options": {"isolation_level": "AUTOCOMMIT"}},
}
ENGINES = {
    "plain create_engine": {"plain": True},
    "pool of one": {"pool_size": 1, "pool_timeout": 5, "pool_pre_ping": True},
    "no pool": {"poolclass": NullPool},
    "one connection, never reset": {"poolclass": StaticPool, "pool_reset_on_return": None},
    "output formats": session(
        "DateStyle=German,DMY",
        "IntervalStyle=sql_standard",
        "bytea_output=escape",
        "extra_float_digits=-15",
        "standard_conforming_strings=off",
        "timezone=Asia/Tokyo",
    ),
    "prepares at once": {"connect_args": {"prepare_threshold": 0}},
    "client-side binding": {"connect_args": {"cursor_factory": psycopg.ClientCursor}},
    "another paramstyle": {"paramstyle": "format"},
    "schema_translate_map": {"execution_options": {"schema_translate_map": {None: "elsewhere"}}},
    "streamed results": {"execution_options": {"stream_results": True}},
}
each_isolation = pytest.mark.parametrize("options", ISOLATIONS.values(), ids=ISOLATIONS)


@pytest.mark.parametrize("options", ENGINES.values(), ids=ENGINES)
def test_every_call_gives_the_same_result_on_any_engine(connect, path, options):
    if path.startswith("async") and "cursor_factory" in options.get("connect_args", ()):
        options = {"connect_args": {"cursor_factory": psycopg.AsyncClientCursor}}
    assert repr(tour(connect(**options).store)) == expected()


def test_a_client_encoding_other_than_utf8_is_refused_and_the_setting_named(connect):
    client = connect(plain=True, connect_args={"client_encoding": "LATIN1"})
    with pytest.raises(ValidationError, match="client_encoding"):
        client.store.state.set(AGENT, "🐈", 1)
    assert client.engine.pool.checkedout() == 0


def test_expiry_is_exact_with_the_process_in_los_angeles_and_the_session_in_tokyo(connect):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "America/Los_Angeles")
        time.tzset()
        try:
            client = connect(**session("timezone=Asia/Tokyo"))
            assert repr(tour(client.store)) == expected()
            assert client.store.locks.acquire("key", "first", TTL)
            client.clock.advance(TTL - TICK)
            assert not client.store.locks.acquire("key", "second", TTL)
            client.clock.advance(TICK)
            assert client.store.locks.acquire("key", "second", TTL)
        finally:
            patch.undo()
            time.tzset()


def test_the_applications_json_serializer_and_loaders_touch_only_its_own_values(connect):
    class Shouting(Loader):
        def load(self, data):
            return bytes(data).upper()

    client = connect(json_serializer=lambda value: json.dumps([value]), json_deserializer=lambda text: text)

    def customise(connection):
        driver = connection.connection.driver_connection
        set_json_loads(lambda text: {"loaded": json.loads(text)}, driver)
        for name in ("timestamptz", "timestamp", "bytea"):
            driver.adapters.register_loader(name, Shouting)
        driver.adapters.register_dumper(list, JsonbDumper)

    def own_values(connection):
        return connection.scalar(select(literal(1, JSON))), connection.scalar(select(literal(START)))

    client.own(customise)
    before = client.own(own_values)
    assert before[0] == {"loaded": [1]}
    assert repr(tour(client.store)) == expected()
    assert client.own(own_values) == before


@each_isolation
def test_races_have_one_winner_and_no_serialization_error(connect, options):
    store = connect(**options).store
    for id in races.RACERS:
        store.runs.insert(make_run(id))
    for key in races.RACERS:
        scope = store.conversations.resolve(samples.make_identity(key))
        turns = races.everyone(partial(store.conversations.begin_turn, scope, text="hello"))
        assert sum(isinstance(turn, TurnReady) for turn in turns) == 1
        assert sum(races.everyone(partial(store.runs.claim, key, ttl=TTL))) == 1
        assert sum(races.everyone(partial(store.locks.acquire, key, ttl=TTL))) == 1
        assert (
            sum(claim.created for claim in races.everyone(partial(store.idempotency.claim, "", key, ttl=TTL)))
            == 1
        )


def test_a_write_that_waited_for_a_row_gets_no_serialization_error(connect, store, admin, background):
    client = connect(**ISOLATIONS["serializable server"])
    store.runs.insert(make_run())
    with store.transaction() as other:
        other.runs.update("run", attempts=1)
        update = background(client.store.runs.update, "run", output="mine")
        admin.await_waiter()
    assert (update.result().attempts, update.result().output) == (1, "mine")


@each_isolation
def test_a_call_of_several_statements_stays_atomic(connect, admin, options):
    admin.execute("ALTER TABLE chamvi_conversations ADD CHECK (generation = 0)")
    with pytest.raises(DBAPIError):  # after it has inserted the chat
        connect(**options).store.conversations.reset(IDENTITY, keep_notes=True)
    assert admin.rows() == []


@each_isolation
def test_the_connection_goes_back_as_it_came_after_every_outcome(connect, admin, options):
    client = connect(pool_size=1, **options)
    store = client.store
    admin.execute("ALTER TABLE chamvi_conversations ADD CHECK (generation < 2)")
    admin.execute("ALTER TABLE chamvi_runs ADD CHECK (attempts = 0)")
    admin.execute("ALTER TABLE chamvi_locks RENAME TO elsewhere")

    def settings(connection):
        driver = connection.connection.driver_connection
        state = driver.autocommit, driver.isolation_level, driver.prepare_threshold, driver.info.backend_pid
        return state, connection.exec_driver_sql("SELECT name, setting FROM pg_settings").all()

    def abandoned_transaction():
        with (client.native._sync if client.is_async else store).transaction() as view:
            view.runs.find_one_or_fail("unknown")

    before = client.own(settings)
    for outcome in (
        lambda: store.runs.insert(make_run()),
        lambda: store.runs.update("run", attempts=1),
        lambda: store.runs.update("unknown"),
        lambda: store.locks.release("key", "owner"),
        *[lambda: store.conversations.reset(IDENTITY, keep_notes=True)] * 2,
        lambda: store.retention.delete_run("run"),
        lambda: client.call(abandoned_transaction),
    ):
        with suppress(ChamviError, DBAPIError):
            outcome()
        assert admin.sessions("state <> 'idle'") == 0
        assert client.own(settings) == before


@pytest.mark.parametrize("path", ["sync", "async"])
def test_a_listener_that_is_added_later_sees_the_stores_statements(connect):
    client, seen = connect(), []
    client.store.runs.find_one("run")
    event.listen(
        client.engine, "before_cursor_execute", lambda _, __, statement, *rest: seen.append(statement)
    )
    client.store.runs.find_one("run")
    assert ["chamvi_runs" in statement for statement in seen] == [True]


@pytest.mark.parametrize("schema", ["100% \"odd\" 'é'; %(id)s $1 :x \\"])
def test_any_schema_name_works(connect, empty_url, schema):
    client = connect(empty_url, schema=schema, pool_size=1)
    assert client.migrate()
    assert repr(tour(client.store)) == expected()


def test_stores_on_one_engine_keep_to_their_schemas_whatever_the_search_path(connect, path):
    tenant = connect(schema="Tenant-A", pool_size=1, **session("search_path=b"))
    tenant.migrate()
    tenant.wait(tenant.face.migrate_store(tenant.given, schema="b"))
    stores = {
        schema: tenant.face.create_database_store(tenant.given, schema=schema)
        for schema in ("Tenant-A", "b", "public")
    }
    for _ in range(7):  # until the statements are prepared
        for schema, store in stores.items():
            tenant.wait(store.state.set(AGENT, "key", schema))
        assert [tenant.wait(store.state.find_one(AGENT, "key")) for store in stores.values()] == list(stores)


@pytest.mark.parametrize("schema", [None, "missing"])
def test_every_call_on_an_unmigrated_database_names_the_command(connect, empty_url, store, schema):
    unmigrated, refused = connect(empty_url, schema=schema).store, set()

    def also_there(name, call):
        role, _, method = name.rpartition(".")
        with pytest.raises(SchemaError, match="alembic upgrade head"):
            getattr(getattr(unmigrated, role) if role else unmigrated, method)(*call.args, **call.keywords)
        refused.add(name)
        return call()

    tour(store, also_there)
    assert refused == public_methods()
