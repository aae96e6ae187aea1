"""No error and no log line holds stored content or a password."""

import logging
import traceback

import pytest
from sqlalchemy import make_url
from sqlalchemy.exc import DBAPIError, OperationalError

from chamvi_store_db import ChamviError, SchemaError
from chamvi_store_db.models import metadata
from chamvi_store_db.testing.contract import samples
from chamvi_store_db.testing.contract.samples import AGENT, TTL, make_run
from tests.support.tour import SECRET, TEXT, VALUE, tour

pytest_plugins = ["tests.support.clients"]

FORMS = SECRET, SECRET.encode().hex()
# SQL for each table, which makes the server refuse writes with a message that quotes the row.
REFUSALS = {
    "a constraint": "ALTER TABLE {} ADD CONSTRAINT refusal CHECK (NOT refusing())",
    "a trigger": "CREATE TRIGGER refusal AFTER INSERT OR UPDATE ON {} FOR EACH ROW EXECUTE FUNCTION refuse()",
    "a trigger at commit": "CREATE CONSTRAINT TRIGGER refusal AFTER INSERT OR UPDATE ON {} INITIALLY DEFERRED"
    " FOR EACH ROW EXECUTE FUNCTION refuse()",
}
FUNCTIONS = """
CREATE TABLE switch AS SELECT false AS refusing;
CREATE FUNCTION refusing() RETURNS boolean RETURN (SELECT refusing FROM switch);
CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN IF refusing() THEN RAISE 'refused %', NEW; END IF; RETURN NULL; END $$
"""


def shown(error):
    """All that a log or an error tracker prints for the error, and for those chained to it in any way."""
    if error is None:
        return ""
    links = {error.__cause__, error.__context__, getattr(error, "orig", None)}
    own = [str(error), repr(error), repr(error.args), repr(getattr(error, "params", None))]
    return "\n".join([*own, *traceback.format_exception(error), *map(shown, links)])


def assert_clean(text, forms=FORMS):
    assert [line[:300] for line in text.splitlines() if any(form in line for form in forms)] == []


@pytest.fixture
def logs(caplog, capsys):
    """Turns on every logger, and gives a function that returns all that was logged or printed."""
    for name in (None, "sqlalchemy", "psycopg", "alembic", "chamvi_store_db"):
        caplog.set_level(logging.DEBUG, name)
    echo = logging.getLogger("sqlalchemy.engine.Engine")
    handlers = echo.handlers[:]
    yield lambda: caplog.text + "".join(capsys.readouterr())
    echo.handlers[:] = handlers


@pytest.mark.parametrize("refusal", REFUSALS.values(), ids=REFUSALS)
def test_a_write_that_the_server_refuses_shows_no_content(connect, admin, refusal):
    admin.execute(FUNCTIONS)
    for table in metadata.tables:
        admin.execute(refusal.format(table))
    errors = {}

    def refused_first(name, call):
        admin.execute("UPDATE switch SET refusing = true")
        try:
            return call()
        except DBAPIError as error:
            errors[name] = error
        finally:
            admin.execute("UPDATE switch SET refusing = false")
        return call()

    tour(connect(plain=True).store, refused_first)  # `create_engine` does not hide parameters
    assert {"state.set", "queue.record_progress", "conversations.apply_note"} < errors.keys()
    assert_clean("\n".join(map(shown, errors.values())))


def test_a_lost_connection_shows_no_content(connect, proxy, database_url, logs):
    client = connect(proxy.url(database_url), plain=True)
    client.fill_pool(1)
    proxy.lose("reply")
    with pytest.raises(OperationalError) as caught:
        client.store.state.set(AGENT, TEXT, VALUE)
    assert_clean(shown(caught.value) + logs())


def test_an_unmigrated_database_shows_no_content(connect, empty_url):
    with pytest.raises(SchemaError) as caught:
        connect(empty_url, plain=True).store.state.set(AGENT, TEXT, VALUE)
    assert_clean(shown(caught.value))


@pytest.mark.parametrize("path", ["sync"])
def test_a_failure_in_the_callers_transaction_shows_no_content(connect, admin):
    admin.execute("ALTER TABLE chamvi_kv ADD CHECK (false)")
    client = connect(plain=True)
    with client.engine.connect() as connection:
        for _ in ("refused", "in a transaction that has failed"):
            with pytest.raises(DBAPIError) as caught:
                client.store.using(connection).state.set(AGENT, TEXT, VALUE)
            assert_clean(shown(caught.value))


@pytest.mark.parametrize("path", ["sync", "async"])
@pytest.mark.parametrize("echo", [False, True, "debug"])
def test_logs_show_statements_without_content_or_the_password(postgres, connect, database_url, logs, echo):
    url = postgres.url(make_url(database_url).database, tcp=True)
    client = connect(url, plain=True, echo=echo, echo_pool=echo)
    client.migrate()
    tour(client.store)
    text = logs() + repr(client.native)
    assert "INSERT INTO chamvi_kv" in text
    assert_clean(text, [*FORMS, postgres.password])


@pytest.mark.parametrize("plain", [False, True])
def test_a_failure_to_connect_shows_no_password(postgres, connect, logs, plain):
    good = make_url(postgres.url(tcp=True))
    for url in (good.set(password=SECRET), good.set(database="missing"), good.set(query={"sslmode": "odd"})):
        client = connect(url, plain=plain)
        for call in (client.migrate, client.store.runs.find):
            with pytest.raises(DBAPIError) as caught:
                call()
            assert_clean(shown(caught.value) + logs(), [SECRET, postgres.password])


def test_the_stores_own_refusals_show_no_content(any_store):
    store, identity = any_store, samples.make_identity(TEXT)
    chats, scope = store.conversations, store.conversations.resolve(identity)
    store.runs.insert(make_run(output=VALUE, concurrency_key=TEXT))
    (run,) = store.queue.claim_next("worker", TTL)
    store.queue.pause(run, samples.make_wait(body=TEXT))
    chats.begin_turn(scope, "run", TEXT)
    chats.prepare_emit(scope, item_id="reply", run_id="run", text=TEXT)
    for call in (
        lambda: store.state.set(AGENT, "key", [TEXT, TEXT.encode(), iter(TEXT)]),
        lambda: store.state.set(AGENT, "key", {"text": TEXT, "function": TEXT.upper}),
        lambda: store.state.set(AGENT, "key", [TEXT + "\ud83d", object()]),
        lambda: store.state.set(AGENT, TEXT * 99, 1),
        lambda: store.state.set(AGENT, TEXT + "\ud83d", 1),
        lambda: store.state.find_one_or_fail(AGENT, TEXT),
        lambda: store.effects.find_one_or_fail(TEXT),
        lambda: store.artifacts.insert(samples.make_artifact(), TEXT),
        lambda: store.checkpoints.save(samples.make_checkpoint(messages=TEXT)),
        lambda: store.runs.insert(VALUE),
        lambda: store.runs.update("run", status=TEXT),
        lambda: store.runs.update("run", expect_status="queued", output=VALUE),
        lambda: store.queue.finish(run, "completed", output=VALUE),
        lambda: store.queue.resume("run", "other", VALUE),
        lambda: store.retention.erase_conversation(identity),
        lambda: chats.begin_turn(scope, "run", TEXT + "\ud83d"),
        lambda: chats.prepare_emit(scope, item_id="reply", run_id="run", text=TEXT * 2),
        lambda: chats.apply_note(scope, samples.make_set_note(TEXT + "\n", TEXT)),
        lambda: chats.find_one_or_fail(samples.make_identity(TEXT * 2)),
        lambda: chats.reset(identity, keep_notes=True),
    ):
        with pytest.raises(ChamviError) as caught:
            call()
        assert_clean(shown(caught.value))
