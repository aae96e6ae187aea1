"""What an application's listeners set applies to the store's calls, and they see no stored content."""

import pytest
from psycopg import errors
from sqlalchemy import event, make_url
from sqlalchemy.exc import DBAPIError

from chamvi_store_db.testing.contract.samples import AGENT, make_identity
from tests.support.operators import role_url
from tests.support.tour import SECRET, expected, tour

pytest_plugins = ["tests.support.clients"]

LOCAL = "SET LOCAL app.tenant = 'acme'"
SELECTED = "SELECT set_config('app.tenant', 'acme', true)"


def on_the_driver(sql):
    return lambda connection, *rest: connection.cursor().execute(sql)


HOOKS = {
    "begin": ("begin", lambda connection: connection.exec_driver_sql(LOCAL)),
    "checkout": ("checkout", on_the_driver(SELECTED)),
    "connect": ("connect", on_the_driver("SELECT set_config('app.tenant', 'acme', false)")),
    "each statement": ("before_cursor_execute", lambda _, cursor, *rest: cursor.execute(LOCAL)),
}


@pytest.fixture
def guarded_url(postgres, database_url, store):
    """A role that sees only the state of the agent that `app.tenant` names."""
    for agent in ("acme", "other"):
        store.state.set(agent, "key", agent)
    url = role_url(
        postgres,
        database_url,
        "GRANT ALL ON ALL TABLES IN SCHEMA public TO {}",
        "ALTER TABLE chamvi_kv ENABLE ROW LEVEL SECURITY",
        "CREATE POLICY own ON chamvi_kv USING (agent = current_setting('app.tenant', true))",
    )
    return make_url(url)


@pytest.mark.parametrize("path", ["sync", "async"])
@pytest.mark.parametrize("level", ["READ COMMITTED", "SERIALIZABLE"])
@pytest.mark.parametrize("hook", HOOKS.values(), ids=HOOKS)
def test_a_listener_sets_the_tenant_for_row_level_security(connect, guarded_url, admin, hook, level):
    client = connect(guarded_url, isolation_level=level)
    event.listen(client.engine, *hook)
    for n in range(3):
        assert [entry.value for entry in client.store.state.find_many("other", ["key"]).values()] == []
        client.store.state.set("acme", "key", n)
        assert client.store.state.find_one("acme", "key") == n
    with pytest.raises(DBAPIError, match="row-level security"):
        client.store.state.set("other", "key", 1)

    def in_a_transaction():
        with (client.native._sync if client.is_async else client.store).transaction() as view:
            return view.state.find_one("acme", "key")

    assert (
        client.call(in_a_transaction) == admin.value("SELECT value FROM chamvi_kv WHERE agent = 'acme'") == 2
    )
    assert admin.sessions("state <> 'idle'") == 0
    assert client.own(lambda connection: connection.get_isolation_level()) == level


@pytest.mark.parametrize("path", ["sync", "async"])
@pytest.mark.parametrize("hook", HOOKS.values(), ids=HOOKS)
def test_a_call_is_read_committed_whichever_listener_began_its_transaction(connect, admin, hook):
    admin.execute(
        "ALTER TABLE chamvi_conversations ADD CHECK (current_setting('transaction_isolation') ~ 'comm')"
    )
    client = connect(isolation_level="SERIALIZABLE")
    event.listen(client.engine, *hook)
    assert client.store.conversations.reset(make_identity(), keep_notes=True)


@pytest.mark.parametrize("path", ["sync", "async"])
def test_a_commit_listener_runs_before_the_commit_and_can_stop_it(connect, admin):
    def refuse(connection):
        raise PermissionError

    client = connect()
    event.listen(client.engine, "commit", refuse)
    with pytest.raises(PermissionError):
        client.store.state.set(AGENT, "key", 1)
    assert (admin.rows(), client.engine.pool.checkedout()) == ([], 0)


@pytest.mark.parametrize("path", ["sync", "async"])
def test_a_read_only_engine_reads_and_refuses_writes(connect, admin, store):
    store.state.set(AGENT, "key", 1)
    before, client = admin.rows(), connect()
    reader = client.face.create_database_store(client.given.execution_options(postgresql_readonly=True))
    assert client.wait(reader.state.find_one(AGENT, "key")) == 1
    for write in (
        lambda: reader.state.delete(AGENT, "key"),
        lambda: reader.conversations.delete(make_identity()),
    ):
        with pytest.raises(DBAPIError) as caught:
            client.wait(write())
        assert isinstance(caught.value.orig, errors.ReadOnlySqlTransaction)
    assert admin.rows() == before
    client.store.state.set(AGENT, "key", 2)


@pytest.mark.parametrize("path", ["sync", "async"])
def test_a_listener_sees_each_statement_with_its_call_and_no_value(connect):
    client, seen, calls = connect(plain=True), [], set()
    event.listen(client.engine, "before_cursor_execute", lambda *arguments: seen.append(arguments))

    def watched(name, call):
        before = len(seen)
        result = call()
        calls.update((name, arguments[2].split()[2]) for arguments in seen[before:])
        return result

    assert repr(tour(client.store, watched)) == expected()
    assert {(name, label) for name, label in calls if label not in (name, name.removesuffix("_or_fail"))} == {
        ("purge_expired", "store.purge_expired"),
        ("idempotency.purge_expired", "expiry.purge_expired"),
        ("locks.purge_expired", "expiry.purge_expired"),
    }
    assert SECRET not in repr([(*arguments, arguments[4].parameters) for arguments in seen])


@pytest.mark.parametrize("path", ["sync", "async"])
def test_a_comment_that_a_listener_adds_reaches_the_server(connect, admin):
    client = connect()
    admin.execute("ALTER TABLE chamvi_kv ADD CHECK (current_query() ~ 'trace-42')")
    event.listen(
        client.engine,
        "before_cursor_execute",
        lambda _, __, statement, parameters, *rest: (f"{statement} /* trace-42 */", parameters),
        retval=True,
    )
    client.store.state.set(AGENT, "key", 1)
    assert client.store.state.find_one(AGENT, "key") == 1
