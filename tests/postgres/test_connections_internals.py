"""Each private name of psycopg's and SQLAlchemy's in `internals.py`, by what the store needs it to do."""

import ast
import pickle
from pathlib import Path

import psycopg
import pytest
from psycopg.pq import DiagnosticField
from sqlalchemy import QueuePool, event

from chamvi_store_db import create_store_engine
from chamvi_store_db.database.execution import internals


@pytest.fixture
def driver(engine):
    with engine.connect() as connection:
        yield connection.connection.driver_connection


def test_no_other_module_of_the_execution_uses_a_private_name_of_a_library():
    folder = Path(internals.__file__).parent
    nodes = [
        node
        for file in folder.glob("*.py")
        if file.name != "internals.py"
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Attribute) and node.attr.startswith("_") and not node.attr.startswith("__")
    ]
    ours = {node.attr for node in nodes if ast.unparse(node.value) == "self"}
    assert {node.attr for node in nodes} - ours == {"_replace", "_getframe"}  # Python's own


def test_drive_resumes_the_steps_after_a_quiet_interval_and_for_input(driver):
    def steps():
        yield internals.READABLE
        yield internals.READABLE_OR_WRITABLE
        pgconn.send_query(b"SELECT 1")
        while pgconn.is_busy():
            if (yield internals.READABLE):
                pgconn.consume_input()

    pgconn = driver.pgconn
    internals.drive(steps(), pgconn.socket, 0.01, False)
    assert [result.get_value(0, 0) for result in iter(pgconn.get_result, None)] == [b"1"]


def test_error_of_gives_the_class_of_the_sqlstate_and_its_diagnostics_can_be_replaced(driver):
    error = internals.error_of(driver.pgconn.exec_(b"SELECT 1 / 0"))
    assert isinstance(error, psycopg.errors.DivisionByZero)
    internals.replace_diagnostics(error, {DiagnosticField.MESSAGE_PRIMARY: b"other"})
    assert pickle.loads(pickle.dumps(error)).diag.message_primary == error.diag.message_primary == "other"


def test_intercept_waits_sees_what_psycopg_sends(driver):
    seen = []
    internals.intercept_waits(driver, lambda steps: seen.append(steps) or steps)
    assert driver.execute("SELECT 1").fetchone() == (1,)
    assert seen


def test_deallocate_by_name_spares_statements_that_are_not_psycopgs(driver):
    internals.deallocate_by_name(driver)
    driver.pgconn.prepare(b"ours", b"SELECT")
    driver.execute("SELECT 1", prepare=True)
    driver.rollback()
    assert driver.execute("SELECT name FROM pg_prepared_statements").fetchall() == [("ours",)]


@pytest.mark.parametrize("name", ["before_cursor_execute", "handle_error"])
def test_is_observed_notices_a_listener(engine, name):
    assert not internals.is_observed(engine)
    event.listen(engine, name, lambda *arguments: None)
    assert internals.is_observed(engine)


def test_is_observed_notices_a_listener_on_one_connection(engine):
    with engine.connect() as connection:
        assert not internals.is_observed(connection)
        event.listen(connection, "before_cursor_execute", lambda *arguments: None)
        assert internals.is_observed(connection)


@pytest.mark.parametrize(("size", "overflow", "capacity"), [(5, 10, 15), (5, -1, None), (0, 0, None)])
def test_capacity_counts_the_overflow(size, overflow, capacity):
    assert internals.capacity(QueuePool(object, pool_size=size, max_overflow=overflow)) == capacity


def test_await_return_leaves_the_connection_in_the_pool(database_url):
    engine = create_store_engine(database_url, pool_size=1)
    with engine.connect():
        assert internals.is_exhausted(engine.pool)
        assert not internals.await_return(engine.pool, 0.01)
    assert internals.await_return(engine.pool, 0.01)
    assert not internals.is_exhausted(engine.pool)
    engine.dispose()


def test_renew_has_connections_opened_again_through_intercept_connects(engine):
    opened = []
    internals.intercept_connects(engine.pool, lambda connect: opened.append(1) or connect())
    first, second = engine.raw_connection(), engine.raw_connection()
    second.close()
    internals.renew(engine.pool, first)
    engine.connect().close()
    assert len(opened) == 3
    first.close()


def test_repeat_checkout_event_reaches_the_listeners_and_return_idle_checks_in(engine):
    seen = []
    event.listen(engine, "checkout", lambda *arguments: seen.append(arguments))
    pooled = engine.raw_connection()
    internals.repeat_checkout_event(engine.pool, pooled)
    assert seen == seen[:1] * 2
    internals.return_idle(pooled)
    assert engine.pool.checkedout() == 0
